import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from detbench.commands.main import main
from detbench.runs import runner
from helpers.graded import paint_graded
from helpers.scenes import COLOUR_PLUGIN, paint_dataset

# Tests share the cores. This comes before any test module imports torch.
os.environ |= {"OMP_NUM_THREADS": "1", "GOMP_SPINCOUNT": "1000"}
FULL_TIMING = {"CALL_TARGETS": runner.CALL_TARGETS, "RETIMINGS": runner.RETIMINGS}


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test contacts a host or touches the user's cache."""
    import detbench

    settings = {
        "DETBENCH_OFFLINE": "1",
        "DETBENCH_CACHE": str(tmp_path_factory.mktemp("cache")),
        "COLUMNS": "100",
    }
    # Tests share the machine, and most have no use for a tail latency.
    brief = mock.patch.multiple(runner, CALL_TARGETS=(), RETIMINGS=0)
    one_thread = mock.patch("detbench.models.resolving.default_threads", return_value=1)
    with mock.patch.dict(os.environ, settings), brief, one_thread:
        detbench.opt_out()
        yield


@pytest.fixture
def full_timing(monkeypatch):
    """Time extra calls and time disturbed rows again, as outside the tests."""
    for name, value in FULL_TIMING.items():
        monkeypatch.setattr(runner, name, value)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def on_one_thread():
    """Unless a test asks for more: threads that share a core wait for each other."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def test_data():
    if "DETBENCH_TEST_DATA" not in os.environ:
        pytest.skip("DETBENCH_TEST_DATA is not set")
    return Path(os.environ["DETBENCH_TEST_DATA"])


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def text(self):
        """Both streams, whatever their line breaks."""
        return " ".join(f"{self.out} {self.err}".split())


def call(*arguments):
    command = ["detbench", *map(str, arguments)]
    with mock.patch.object(sys, "argv", command), pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        return Outcome(call(*arguments), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def painted(tmp_path_factory):
    return paint_dataset(tmp_path_factory.mktemp("painted"), 40)


@pytest.fixture
def run_cli(cli, painted):
    """`detbench run` on the painted images with the test plugin, into ./run unless told."""
    common = "--plugin", COLOUR_PLUGIN, "--data", painted, "--out", "run"
    return lambda *arguments: cli("run", *common, *arguments)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, painted):
    """Rows 1 and 2 are `colours`, 3 and 4 the looser `blurry`; each native, then without NMS."""
    out = tmp_path_factory.mktemp("finished") / "run"
    common = "--plugin", COLOUR_PLUGIN, "--data", painted, "--out", out
    assert call("run", *common, "--detector", "colours,blurry", "--nms", "native,none") == 0
    return out


@pytest.fixture
def copy(finished_run):
    """A copy of `finished_run` that a test may change."""
    return Path(shutil.copytree(finished_run, "copy"))


@pytest.fixture(scope="session")
def graded(tmp_path_factory):
    """The flags for a set on which the score threshold matters."""
    folder = paint_graded(tmp_path_factory.mktemp("graded"), 80)
    return {"data": folder, "group": "none", "device": "cpu", "runtime": "onnxruntime"}
