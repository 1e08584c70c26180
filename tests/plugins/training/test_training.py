import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import timm
import torch

import detbench
from detbench.models.registry import Registry
from detbench_plugins.detectors import selective_rcnn
from detbench_plugins.detectors.ultralytics_models import build
from detbench_plugins.pytorch import training_loop as loop
from detbench_plugins.pytorch.detector import seeded
from helpers import vendors
from helpers.scenes import COLOURS, paint_dataset


@pytest.fixture
def splits(tmp_path):
    def paint(train=4, others=2, names=("train", "val", "test")):
        for seed, name in enumerate(names):
            paint_dataset(
                tmp_path / "set", others if seed else train, seed=seed, file=f"{name}.json"
            )
        return "--data", "set", "--size", 96

    return paint


def test_a_model_learns_in_every_layer_and_its_config_runs_as_it_is(cli, splits):
    flags = "--detector", "yolov8n=scratch", *splits(48, 12), "--epochs", 14, "--out", "out"
    assert "detbench search out/run.toml --budget" in cli("train", *flags).out
    [row] = detbench.run("out/run.toml", no_timing=True, out="run").table.to_dict("records")
    assert (row["split"], row["AP50"] > 0.6) == ("test", True)
    with seeded(0):
        first = build("yolov8n", list(COLOURS)).state_dict()
    last = safetensors.torch.load_file("out/yolov8n/best.safetensors")
    backbone = [key for key in first if re.match(r"model\.\d\..*conv.weight", key)]
    moved = [(last[key] - first[key]).norm() / first[key].norm() for key in backbone]
    assert 0.05 < min(moved) < max(moved) < 1.2  # two random starts are 1.4 apart


@pytest.mark.parametrize(
    "name",
    [
        *("faster-rcnn-mobilenet-320", "retinanet-r50", "fcos-r50", "yolo26n", "yolox-s"),
        *("detr-r50", "d-fine-n", "rf-detr-n"),
    ],
)
@pytest.mark.usefixtures("small_torchvision")
def test_each_family_trains_on_from_a_checkpoint_with_other_classes(cli, splits, name):
    start = vendors.save_any(name)
    assert (
        cli("train", "--detector", f"{name}={start}", *splits(), "--epochs", 1, "--out", "out").code
        == 0
    )
    record = json.loads(Path("out", name, "training.json").read_text())
    before, after = (
        detbench.load_detector(name, each) for each in (start, Path("out", name, record["weights"]))
    )
    assert list(after.class_names)[-3:] == list(COLOURS)
    first, second = (
        [p for p in each.model.parameters() if p.ndim == 4][:8][-1].flatten()  # in the backbone
        for each in (before, after)
    )
    assert torch.cosine_similarity(first, second, dim=0) > 0.5
    assert not torch.equal(first, second)
    assert record["val_ap"] is not None
    found_as = Registry().read_entry(f"out/{name}/{record['weights']}")[0]
    assert found_as == (name if record["weights"].endswith("safetensors") else "transformers")


@pytest.mark.parametrize("name", ["r-cnn-r18", "fast-rcnn-r18"])
def test_the_first_r_cnns_train_and_export_with_their_proposals(splits, name, monkeypatch):
    monkeypatch.setattr(selective_rcnn, "PROPOSALS_PER_IMAGE", 20)
    splits()
    detbench.train(detector=f"{name}=scratch", data="set", size=96, epochs=1, out="out")
    trained = f"out/{name}/best.safetensors"
    assert Registry().read_entry(trained)[0] == name
    expected = detbench.load_detector(trained).predict(vendors.IMAGES[:1])
    exported = detbench.load_detector(trained, runtime="onnxruntime")
    vendors.assert_matches(exported, expected, vendors.IMAGES[:1])


def test_a_name_says_its_backbone_and_an_earlier_name_still_loads(splits, monkeypatch):
    # As timm's own download leaves its cache: weights, and no config.
    snapshot = Path("hub/models--timm--resnet10t.c3_in1k/snapshots/0").absolute()
    (snapshot.parents[1] / "refs").mkdir(parents=True)
    (snapshot.parents[1] / "refs/main").write_text("0")
    snapshot.mkdir(parents=True)
    safetensors.torch.save_model(timm.create_model("resnet10t"), snapshot / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(snapshot.parents[2]))
    splits()
    starts = ["fcos-r50=timm:resnet10t.c3_in1k", "fcos-r18=scratch"]
    trained = detbench.train(detector=starts, data="set", size=64, epochs=1, out="out")
    assert list(trained.records) == ["fcos-r18", "fcos@resnet10t"]
    entries = ["fcos-r50=out/fcos-r18/best.safetensors", "out/fcos@resnet10t/best.safetensors"]
    run = detbench.run(detector=entries, data="set", no_timing=True, out="run")
    assert [row.setting.detector for row in run.rows] == list(trained.records)
    assert all(row.status == "ok" and row.execution.parameters < 20e6 for row in run.rows)


@pytest.mark.parametrize("is_from_0_1", [False, True])
def test_a_stopped_job_resumes(cli, splits, monkeypatch, is_from_0_1):
    command = "train", "--detector", "yolov8n=scratch", *splits(8), "--epochs", 3
    real, steps = loop._step, []

    def until_the_fifth(*arguments):
        steps.append(None)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(loop, "_step", until_the_fifth)
    assert cli(*command, "--out", "broken").code != 0
    assert "another budget" in cli(*command, "--seed", 1, "--out", "broken").err
    if is_from_0_1:
        saved = torch.load(file := "broken/yolov8n/resume.pt")
        saved["progress"]["validations"] = 4
        torch.save({key: saved[key] for key in ("model", "optimizer", "progress")}, file)
    assert cli(*command, "--out", "broken").code == 0
    assert len(steps) == 5 + 2
    if not is_from_0_1:
        cli(*command, "--out", "whole")
        files = (f"{out}/yolov8n/best.safetensors" for out in ("whole", "broken"))
        torch.testing.assert_close(*map(safetensors.torch.load_file, files))


def test_what_cannot_train_says_why(cli, splits):
    for name, words in (
        ("owlvit-b32", "cannot be trained"),
        ("fcos-r50", "=timm:"),
        ("yolo-grid=timm:nothing", "timm has no"),
    ):
        outcome = cli("train", "--detector", name, *splits(), "--out", "out")
        assert (outcome.code, words in outcome.err) == (2, True)


def test_minutes_count_the_wait_for_a_gpu(splits, monkeypatch):
    clock, steps = SimpleNamespace(now=0), []

    def item():  # a step returns at once, and reading its loss waits
        clock.now += 10
        return 1.0

    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(loop, "_step", lambda *_: steps.append(None) or SimpleNamespace(item=item))
    splits()
    detbench.train(
        detector="yolov8n=scratch", data="set", size=64, minutes=0.5, epochs=9, out="out"
    )
    assert len(steps) == 3
