import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detbench
from detbench.models.registry import Registry
from detbench_plugins.runtimes import openvino
from helpers import vendors
from helpers.full_disk import file_size_limit
from helpers.graphs import write_graph
from helpers.scenes import COLOURS

FIRST_FORMAT = Path(__file__).with_name("bundle-1")
NO_TORCH = """
import sys
class Refuser:
    def find_spec(self, name, *_):
        if name in ("torch", "onnx", "cv2", "nncf", "transformers"):
            raise ImportError(name)
sys.meta_path.insert(0, Refuser())
"""


@pytest.fixture
def finder(painted):
    """Rows of an ONNX file that finds the rectangles."""

    def run(**settings):
        write_graph("model.onnx")
        Path("classes.txt").write_text("\n".join(COLOURS))
        return detbench.run(detector="model.onnx", data=painted, out="run", **settings)

    return run


def label_with_its_own_boxes(detector):
    images, annotations = [], []
    for number in range(12):
        image = np.roll(vendors.IMAGES[number % 3], 17 * number, 1)
        Image.fromarray(image).save(f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
        best = detector.predict([image])[0][:5]
        for box, label in zip(
            detbench.boxes.xyxy_to_xywh(best.xyxy).tolist(), best.labels.tolist(), strict=True
        ):
            annotations.append({"image_id": number, "category_id": label, "bbox": box})
    names = [{"id": label, "name": name} for label, name in enumerate(vendors.NAMES)]
    content = {"images": images, "annotations": annotations, "categories": names}
    Path("own.json").write_text(json.dumps(content))


def test_from_a_torch_row_to_a_moved_bundle_that_needs_no_torch(cli, tmp_path, monkeypatch):
    vendors.save_ultralytics("yolov3-tiny", "best.pt")
    label_with_its_own_boxes(detbench.load_detector("best.pt"))
    common = "--data", "own.json", "--group", "none", "--map", "cat=cat,dog"
    cli("run", "--detector", "best.pt", *common, "--nms", "merge:0.6", "--out", "run")
    assert "detbench export run:1" in cli("pick", "run").text
    refused = cli("export", "run", "--out", "shipped", "--budget", "p50<=0.001ms")
    assert (refused.code, Path("shipped").exists()) == (1, False)
    [swept] = detbench.sweep("run", method="merge", iou=0.6, goal="recall>=0.5")
    outcome = cli("export", "run", "--out", "shipped")
    assert (outcome.code, "AGPL-3.0" in outcome.text) == (0, True)
    assert "chosen for recall of at least 0.5" in outcome.text
    assert detbench.pick("run").threshold.score == pytest.approx(swept.threshold.score, abs=0.01)
    assert (cli("export", "run", "--out", "twice").code, detbench.pick("run").row.number) == (0, 2)
    on_torch, row = detbench.open_run("run").rows
    assert row.memory.peak_mb < on_torch.memory.peak_mb - 200  # torch alone is more
    assert row.execution.gflops == on_torch.execution.gflops > 0.5
    files = [file for file in Path("shipped").rglob("*") if file.is_file()]
    private = str(tmp_path).encode(), sys.prefix.encode(), b"best.pt"
    assert [f.name for f in files if any(text in f.read_bytes() for text in private)] == []

    shutil.move("shipped", "moved")
    Path("best.pt").unlink()
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(NO_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    assert cli("run", "--detector", "moved", *common, "--out", "again").code == 0
    [again] = detbench.open_run("again").rows
    assert again.accuracy.ap == row.accuracy.ap
    assert (again.plan.licence, again.execution.recipe.method) == ("AGPL-3.0", "merge")
    command = [sys.executable, "-m", "detbench", "predict", "moved", "0.png", "--out", "seen"]
    subprocess.run(command, check=True, capture_output=True)
    threshold = json.loads(Path("moved/bundle.json").read_text())["threshold"]["score"]
    scores = [
        r["score"] for r in json.loads(Path("seen/predictions.json").read_text())["annotations"]
    ]
    assert threshold <= min(scores) + 1e-5


def test_it_overwrites_nothing_and_keeps_the_rows_recipe_and_goal(cli, finder):
    finder(nms="native,deploy", no_timing=True)
    assert "not an empty folder" in cli("export", "run:1", "--out", "run").text
    cli("sweep", "run:2", "--goal", "recall>=0.5", "--method", "greedy")
    bundle = json.loads((detbench.export("run:2", out="shipped") / "bundle.json").read_text())
    assert bundle["threshold"]["goal"] == "recall of at least 0.5"
    assert detbench.load_detector("shipped").recipe.score_floor == 0.25


def test_the_nearest_row_of_several_runs_still_has_to_meet_the_budget(finder):
    finder()
    shutil.copytree("run", "other")
    for folder in "run", "other":
        Path(folder, "budget.json").write_text('{"budget": ["memory<=1MB"]}')
    with pytest.raises(detbench.DetbenchError, match="Nothing fits"):
        detbench.export(["run", "other"], out="shipped")


def test_merged_classes_with_different_floors_are_not_shipped_under_one_of_them(cli, finder):
    first, second = list(COLOURS)[:2]
    Path("floors.toml").write_text(f"[class_floors]\n{first} = 0.2\n{second} = 0.4\n")
    finder(nms="floors.toml", map={"either": [first, second]}, no_timing=True)
    assert "merged into either" in cli("export", "run", "--out", "shipped").text


def test_a_bundle_that_gives_other_boxes_is_not_written(cli, finder):
    [row] = finder(no_timing=True).rows
    stored = row.stored.predictions()
    stored.xywh[:, 0] += 2
    row.stored.save_predictions(stored)
    outcome = cli("export", "run", "--out", "shipped")
    assert (outcome.code, "does not give row 1's boxes" in outcome.text) == (1, True)
    assert not Path("shipped").exists()
    write_graph("model.onnx", "yolov5")
    assert "no longer at" in cli("export", "run", "--out", "shipped").text


def test_a_plugin_without_a_card_is_told_what_it_lacks(cli, copy):
    outcome = cli("export", f"{copy}:1", "--out", "shipped")
    assert (outcome.code, "has no model card" in outcome.text) == (2, True)


@pytest.mark.parametrize("runtime", [None, "openvino"])
def test_a_bundle_of_format_1_opens_and_passes_its_own_test(runtime):
    detector = detbench.load_detector(FIRST_FORMAT, runtime=runtime)
    image = detbench.read_image(FIRST_FORMAT / "test/image.png")
    [outputs] = detector.forward(detector.preprocess([image]))
    for name, expected in np.load(FIRST_FORMAT / "test/outputs.npz").items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-3)
    expected = json.loads((FIRST_FORMAT / "test/boxes.json").read_text())
    np.testing.assert_allclose(detector.predict([image])[0].scores, expected["scores"], atol=1e-3)


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("bundle.json", b'"format": 1', b'"format": 99', "Upgrade"),
        ("card.json", b'"file": "heads.onnx"', b'"file": "../heads.onnx"', "outside its folder"),
        ("card.json", b'"scores": "logits"', b'"scores": "logit"', "nothing gives the tensor"),
        ("heads.onnx", b"states", b"stated", "heads.onnx: is missing or damaged"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(file, old, new, words):
    path = Path(shutil.copytree(FIRST_FORMAT, "copy"), file)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(detbench.DetbenchError, match=words):
        detbench.load_detector("copy")


def test_a_precision_that_the_hardware_lacks_is_said(monkeypatch):
    path = Path(shutil.copytree(FIRST_FORMAT, "copy"), "bundle.json")
    changes = {"runtime": "openvino", "precision": "bf16"}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    monkeypatch.setattr(openvino.ov.Core, "get_property", lambda *_: ["FP32", "INT8"])
    with pytest.raises(detbench.Unsupported, match=r"no bf16.*precision fp32"):
        detbench.load_detector("copy")
    assert detbench.load_detector("copy", precision="fp32").predict([vendors.IMAGES[0]])


def test_out_may_be_a_link_or_a_mount_point_and_have_any_name(cli, finder):
    finder(no_timing=True)
    Path("disk/lost+found").mkdir(parents=True)
    inode = Path("disk").stat().st_ino
    Path("bundle").symlink_to("disk")
    Path("detr-r50").symlink_to("not/yet")
    for out in "bundle", "detr-r50":
        printed = cli("export", "run", "--out", out).out.splitlines()[-1]
        assert cli(*shlex.split(printed)[1:]).code == 0
    assert (Path("disk").stat().st_ino, Path("not/yet/bundle.json").exists()) == (inode, True)
    assert not list(Path("disk").glob(".*"))

    with file_size_limit(100):
        outcome = cli("export", "run", "--out", "new/full")
    assert (outcome.code, Path("new").exists()) == (2, False)
    assert "Error: new/full/model.onnx: File too large" in outcome.err


@pytest.mark.parametrize("out", ["file/below", "loop", "x" * 300])
def test_an_out_that_cannot_be_written_is_refused_before_the_run_is_opened(cli, out):
    Path("file").touch()
    Path("loop").symlink_to("loop")
    outcome = cli("export", "absent", "--out", out)
    assert (outcome.code, f"{out}: cannot be written" in outcome.err) == (2, True)


@pytest.mark.parametrize("name", ["bundle", "onnx", "predictions", "bundle=2"])
def test_a_bundle_may_have_a_name_that_is_no_detector_by_itself(name):
    path = Path(shutil.copytree(FIRST_FORMAT, name)).absolute()
    assert Registry().read_entry(name) == ("bundle", str(path))


def test_a_folder_does_not_change_what_a_detectors_name_means(caplog):
    Path("detr-r50").mkdir()
    assert (Registry().read_entry("detr-r50"), caplog.text) == (("detr-r50", ""), "")
    shutil.copytree(FIRST_FORMAT, "detr-r50", dirs_exist_ok=True)
    assert Registry().read_entry("detr-r50") == ("detr-r50", "")
    assert "write ./detr-r50" in caplog.text
    for entry in "./detr-r50", Path("detr-r50"):
        assert Registry().read_entry(entry)[0] == "bundle"
