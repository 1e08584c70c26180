import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import detbench
from detbench import Detections, boxes
from detbench.plugin import check
from helpers.colour_plugin import NAMES, rectangles
from helpers.scenes import COLOUR_PLUGIN, DETBENCH

REPOSITORY = Path(__file__).parents[2]
PIP = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "--quiet",
    "--no-deps",
    "--no-index",
    "--no-build-isolation",
]


def reboxed(change):
    def find(image, batch):
        found = rectangles(image)
        return Detections(
            change(found.xyxy, np.array(image.shape[1::-1] * 2)), found.scores, found.labels
        )

    return find


def changed(scores=lambda scores, batch: scores, labels=lambda labels: labels):
    def find(image, batch):
        found = rectangles(image)
        return Detections(found.xyxy, scores(found.scores, batch), labels(found.labels))

    return find


def letterboxed(xyxy, size):
    scale = 640 / size.max()
    return xyxy * scale + (640 - size * scale) / 2


LAYOUTS = {
    "normalised": reboxed(lambda xyxy, size: xyxy / size),
    "are xywh": reboxed(lambda xyxy, size: boxes.xyxy_to_xywh(xyxy)),
    "are centre boxes": reboxed(lambda xyxy, size: boxes.xyxy_to_cxcywh(xyxy)),
    "normalised.*centre": reboxed(lambda xyxy, size: boxes.xyxy_to_cxcywh(xyxy) / size),
    "axes are swapped": reboxed(lambda xyxy, size: xyxy[:, [1, 0, 3, 2]]),
    "resized image": reboxed(lambda xyxy, size: xyxy / size * 320),
    "left in the resized": reboxed(letterboxed),
}
MISTAKES = LAYOUTS | {
    "out of range": changed(labels=lambda labels: labels + 1),
    "NaN": changed(scores=lambda scores, batch: scores * np.nan),
    "batch neighbours": changed(scores=lambda scores, batch: scores / len(batch)),
    "empty scene": changed(scores=lambda scores, batch: scores / scores.max()),
    "BGR": lambda image, batch: rectangles(image[..., ::-1]),
    "off by one": changed(labels=lambda labels: np.minimum(labels + 1, 2)),
    "one detbench.Detections per image": lambda image, batch: {"boxes": []},
}


def faults_of(find, dataset, monkeypatch):
    class Suspect(detbench.Detector):
        class_names = NAMES

        def predict(self, images):
            return [find(image, images) for image in images]

    monkeypatch.setattr(check, "load_detector", lambda *_, **__: Suspect())
    return detbench.check_plugin("suspect", dataset).faults


@pytest.mark.parametrize("diagnosis", MISTAKES)
def test_each_mistake_gets_its_own_diagnosis(diagnosis, painted, monkeypatch):
    [fault] = faults_of(MISTAKES[diagnosis], painted, monkeypatch)
    assert re.search(diagnosis, fault)


@pytest.mark.parametrize("diagnosis", LAYOUTS)
def test_box_layouts_are_told_apart_without_labels(diagnosis, painted, monkeypatch):
    from dataclasses import replace

    dataset = detbench.load_dataset(painted)
    [fault] = faults_of(
        LAYOUTS[diagnosis], replace(dataset, objects=dataset.objects.take([])), monkeypatch
    )
    assert re.search(diagnosis, fault)


@pytest.mark.parametrize("name", ["plain", "colours"])
def test_sound_detectors_pass(cli, name, painted):
    outcome = cli("plugin", "check", name, "--data", painted, "--plugin", COLOUR_PLUGIN)
    assert (outcome.code, "Note" in outcome.out) == (0, False)


def test_a_new_plugin_installs_passes_its_test_and_runs_beside_a_broken_one(cli, painted, tmp_path):
    for name in ("my-detector", "broken"):
        assert cli("plugin", "new", name).code == 0
    Path("broken/detbench_broken.py").write_text("import not_there")
    subprocess.run([*PIP, "--target", "site", "./my-detector", "./broken"], check=True)
    installed = {
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        "capture_output": True,
        "text": True,
    }
    subprocess.run([sys.executable, "-m", "pytest", "my-detector"], check=True, **installed)
    subprocess.run(
        [DETBENCH, "run", "--detector", "my-detector", "--data", painted, "--out", "run"],
        check=True,
        **installed,
    )
    assert detbench.read_results("run")["AP50"][0] > 0.1
    listing = subprocess.run([DETBENCH, "list"], check=True, **installed)
    assert "my-detector" in listing.stdout
    assert re.search("detbench_broken is broken.*not_there", listing.stderr)
    assert (
        Path("my-detector/detbench_my_detector.py").read_text()
        in (REPOSITORY / "docs/plugins.md").read_text()
    )


def test_a_name_offered_twice_is_refused(cli):
    Path("twin.py").write_text(COLOUR_PLUGIN.read_text())
    outcome = cli("plugin", "check", "plain", "--plugin", COLOUR_PLUGIN, "--plugin", "twin.py")
    assert (outcome.code, "both offer" in outcome.err) == (2, True)


def test_listing_imports_no_framework():
    script = "import sys, detbench.cli.catalogue as c; c.list_plugins(); print(*sys.modules)"
    imported = (
        subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    )
    assert {"torch", "transformers", "ultralytics", "openvino", "onnxruntime"}.isdisjoint(imported)


def test_the_wheel_runs_outside_the_checkout(painted, tmp_path):
    subprocess.run([*PIP, "--target", "site", REPOSITORY], check=True)
    script = "import detbench.cli.main as m; assert m.__file__.startswith(SITE); m.main()"
    script = script.replace("SITE", repr(str(tmp_path)))
    arguments = [
        "run",
        "--plugin",
        COLOUR_PLUGIN,
        "--detector",
        "colours",
        "--data",
        painted,
        "--out",
        "run",
    ]
    # With no compiled kernels in the fresh copy, plain Python is the quicker way through.
    settings = {"PYTHONPATH": str(tmp_path / "site"), "NUMBA_DISABLE_JIT": "1"}
    subprocess.run(
        [sys.executable, "-c", script, *arguments, "--limit", "2"],
        check=True,
        env=os.environ | settings,
    )
    shipped = {path.name for path in Path("site").rglob("*")}
    assert {"sample.json", "py.typed", "my_detector.py.in", "report.js"} <= shipped
