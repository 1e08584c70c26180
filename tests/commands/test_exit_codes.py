import json
import os
import subprocess
import sys

import pytest

from helpers.scenes import DETBENCH


@pytest.mark.parametrize("form", [[], ["--markdown"], ["--json"]])
def test_a_gate_gives_its_verdict_whatever_the_encoding(finished_run, form):
    rows = f"{finished_run}:3", f"{finished_run}:1"
    done = subprocess.run(
        [DETBENCH, "compare", *rows, "--max-ap-drop", "1", *form],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
    )
    assert done.returncode == 0
    assert ("→" if form else "->") in done.stdout.decode()
    assert form != ["--json"] or json.loads(done.stdout)["verdict"] == "pass"


CRASHES = {
    "memory": "raise MemoryError",
    "a bug": "1 / 0",
    "a native exit": "import ctypes; ctypes.CDLL(None).exit(1)",
}


@pytest.mark.parametrize("crash", CRASHES)
def test_no_crash_has_a_verdicts_code(crash):
    script = (
        f"from detbench.commands import compare, entry\ndef crash(*_, **__): {CRASHES[crash]}\n"
    )
    script += "compare.compare = crash\nentry.main()"
    done = subprocess.run([sys.executable, "-c", script, "compare", "a", "b"], capture_output=True)
    assert done.returncode == 4


def test_nor_has_a_closed_pipe(finished_run):
    reader, writer = os.pipe()
    os.close(reader)
    command = [DETBENCH, "compare", finished_run, finished_run, "--max-ap-drop", "1"]
    assert subprocess.run(command, stdout=writer, stderr=subprocess.DEVNULL).returncode == 4
    os.close(writer)
