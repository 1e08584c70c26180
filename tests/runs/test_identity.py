"""What was measured under one fingerprint is never mixed with, or taken for, anything else."""

import os
import subprocess
from pathlib import Path

import pytest

import detbench
from detbench.models.fingerprint import Fingerprinter
from detbench.models.registry import Registry
from detbench.models.resolving import resolve
from detbench.models.setting import Task
from helpers.runs import chunk_files, write_plugin
from helpers.scenes import COLOUR_PLUGIN, DETBENCH

IMPORTS_A_HELPER = """
    import importlib

    class Mine(detbench.Detector):
        class_names = NAMES

        def __init__(self, options):
            self.classes = importlib.import_module("my_helper").CLASSES

        def predict(self, images):
            return [found[found.labels < self.classes] for found in map(rectangles, images)]
"""


def write_helper(classes, folder="."):
    Path(folder, "my_helper.py").write_text(f"CLASSES = {classes}" + "\n" * classes)


def test_resume_refuses_an_edited_import_and_add_to_measures_it_anew(cli, painted):
    write_helper(1)
    cli("run", "--plugin", write_plugin(IMPORTS_A_HELPER), "--detector", "mine", "--data", painted)
    run = Path("results/latest")
    chunk_files(run)[-1].unlink()
    write_helper(3)
    outcome = cli("run", "--resume", run)
    assert (outcome.code, "my_helper.py" in outcome.err) == (2, True)

    assert cli("run", "--add-to", run).code == 0
    assert detbench.read_results(run)["AP"].tolist() == pytest.approx([1 / 3, 1])
    assert [row.name for row in detbench.open_run(run).rows] == ["mine #1", "mine #2"]
    assert "my_helper" in cli("compare", f"{run}:1", f"{run}:2").text
    assert cli("run", "--resume", run).code == 0

    write_helper(1)
    assert "Plan: 1 row" in cli("run", "--add-to", run).err
    assert detbench.read_results(run)["AP"].tolist() == pytest.approx([1 / 3, 1])


def test_an_import_that_changes_between_repeats_fails_the_row(painted):
    write_helper(1)
    edits_itself = (
        IMPORTS_A_HELPER
        + """
        def count_flops(self, image):
            open("my_helper.py", "w").write("CLASSES = 3")
    """
    )
    plugin = write_plugin(edits_itself)
    [row] = detbench.run(detector="mine", plugin=plugin, data=painted, repeats=2, out="run").rows
    assert (row.status, "my_helper.py" in row.caveats[0].text) == ("failed", True)


def test_an_installed_plugin_is_known_by_its_code(painted):
    site = Path("site-packages").absolute()
    (site / "mine-1.0.dist-info").mkdir(parents=True)
    (site / "mine-1.0.dist-info/METADATA").write_text("Name: mine\nVersion: 1.0")
    (site / "mine-1.0.dist-info/entry_points.txt").write_text("[detbench]\nmine = mine.plugin")
    (site / "mine").mkdir()
    write_helper(1, site / "mine")
    write_plugin(IMPORTS_A_HELPER.replace("my_helper", "mine.my_helper"), site / "mine/plugin.py")

    def detbench_run(*arguments):
        installed = os.environ | {"PYTHONPATH": str(site)}
        command = [DETBENCH, "run", *arguments]
        return subprocess.run(command, env=installed, capture_output=True, text=True)

    assert not detbench_run("--detector", "mine", "--data", painted, "--out", "run").returncode
    write_helper(3, site / "mine")
    assert "Changed: the code of mine" in detbench_run("--resume", "run").stderr


def key_of(weights, detector="colours", **fields):
    registry = Registry([COLOUR_PLUGIN])
    setting = detbench.Setting(detector=detector, weights=weights, weights_path=weights, **fields)
    return Fingerprinter(registry, Task())(resolve(setting, registry, detbench.ModelFile())).key


@pytest.mark.parametrize(
    ("weights", "file", "counts"),
    [
        ("m/model.onnx", "m/model.onnx_data", True),
        ("m/model.onnx", "m/model.onnx.data", True),
        ("m/model.onnx", "m/model.toml", True),
        ("m/model.onnx", "m/preprocessor_config.json", True),
        ("m", "m/backbone/part.bin", True),
        ("m/model.onnx", "m/other.onnx", False),
        ("m/model.onnx", "m/model.log", False),
        ("m", "m/.git/index", False),
    ],
)
def test_every_file_of_the_weights_counts(weights, file, counts):
    keys = set()
    for content in ("one", "two"):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path("m/model.onnx").write_text("graph")
        Path(file).write_text(content)
        keys.add(key_of(weights))
    assert len(keys) == (2 if counts else 1)


def test_a_fingerprint_is_of_contents_not_paths():
    for folder, stem in ("a", "best"), ("b", "last"):
        Path(folder).mkdir()
        Path(folder, f"{stem}.pt").write_text("tensors")
        Path(folder, f"{stem}.toml").write_text("names")
        Path(folder, "nms.toml").write_text("iou = 0.6")
    first = key_of("a/best.pt", nms="a/nms.toml")
    assert key_of("b/last.pt", nms="b/nms.toml") == first
    Path("b/nms.toml").write_text("iou = 0.7")
    others = [
        key_of("b/last.pt", nms="b/nms.toml"),
        key_of("a/best.pt", nms="a/nms.toml", size=320),
        key_of("a/best.pt", nms="a/nms.toml", options={"layout": "b/nms.toml"}),
    ]
    Path("b/nms.toml").write_text("iou = 0.8")
    others.append(key_of("a/best.pt", nms="a/nms.toml", options={"layout": "b/nms.toml"}))
    assert len({first, *others}) == 5


def test_weights_that_change_while_a_run_waits_fail_their_row(painted):
    Path("names.txt").write_text("red\ngreen\nblue")
    plugin = write_plugin("""
        SPEC = {"runtime": "as-is"}

        class Mine(Colours):
            def __init__(self, options):
                super().__init__(1, options)
                options.weights.write_text("blue\\ngreen\\nred")
    """)
    settings = {"data": painted, "limit": 4, "batch": [1, 2], "out": "run"}
    first, second = detbench.run(detector="mine=names.txt", plugin=plugin, **settings).rows
    assert (first.status, second.status) == ("ok", "failed")
    assert "the weights of mine" in second.caveats[0].text
