"""An axis is declared in one place."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import detbench
from helpers.scenes import COLOUR_PLUGIN

NEW_AXIS = '    zest: Annotated[int, Axis("How zesty it is.", Count, "zest {}")] = 1\n'
SESSION = """
import detbench
first = detbench.run("first.toml", out="first")
second = detbench.run("first.toml", zest="3,2", out="second")
assert first.table["zest"].tolist() == [2, 3]
assert [row.name for row in first.rows] == ["blurry zest 2", "blurry zest 3"]
assert len({row.plan.fingerprint.key for row in first.rows}) == 2
pairs = detbench.compare(first.rows, second.rows[:1]).pairs
assert [pair.after and pair.after.number for pair in pairs] == [None, 1]
assert "zest: How zesty it is." in detbench.run.__doc__
"""


def test_a_new_axis_reaches_the_flags_the_toml_the_fingerprint_the_table_and_the_pairing(painted):
    shutil.copytree(Path(detbench.__file__).parent, "source/detbench")
    file = Path("source", *detbench.Setting.__module__.split(".")).with_suffix(".py")
    file.write_text(file.read_text().replace("    batch: ", f"{NEW_AXIS}    batch: ", 1))
    Path("first.toml").write_text(
        f"plugin = '{COLOUR_PLUGIN}'\ndata = '{painted}'\ndetector = 'blurry'\n"
        "limit = 4\ntiming = false\nzest = [2, 3]"
    )

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(Path("source").absolute())}
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "How zesty it is." in python("-m", "detbench", "search", "--help").stdout
    assert "--zest: Expected `int` >= 1" in python("-m", "detbench", "run", "--zest", "0").stderr
    session = python("-c", SESSION)
    assert session.returncode == 0, session.stderr


def test_a_mistyped_axis_is_refused():
    with pytest.raises(TypeError, match="Did you mean 'size'"):
        detbench.run(sise=320)
    with pytest.raises(TypeError, match="'corrupt'"):
        detbench.load_detector("detr-r50", corrupt="noise")
