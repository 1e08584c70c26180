import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import detbench
from detbench.plugin.registry import Registry
from detbench_plugins.pytorch import training_loop as loop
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


def test_yolo_grid_learns_and_its_config_runs_as_it_is(cli, splits):
    assert (
        cli(
            "train",
            "--detector",
            "yolo-grid=scratch",
            *splits(48, 12),
            "--epochs",
            9,
            "--out",
            "out",
        ).code
        == 0
    )
    assert cli("run", "out/run.toml", "--out", "run").code == 0
    [row] = detbench.read_results("run").to_dict("records")
    assert row["split"] == "test"
    assert row["AP50"] > 0.6


@pytest.mark.parametrize(
    "name",
    ["faster-rcnn-mobilenet-320", "retinanet-r50", "fcos-r50", "yolov8n", "yolov10n", "detr-r50"],
)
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
    first, second = (list(each.model.parameters())[20].flatten() for each in (before, after))
    assert torch.cosine_similarity(first, second, dim=0) > 0.5
    assert record["val_ap"] is not None
    found_as = Registry().read_entry(f"out/{name}/{record['weights']}")[0]
    assert found_as == ("transformers" if name == "detr-r50" else name)


def test_a_stopped_job_resumes_to_the_same_weights(cli, splits, monkeypatch):
    command = "train", "--detector", "yolo-grid=scratch", *splits(8), "--epochs", 3
    cli(*command, "--out", "whole")
    real = loop._batch

    def until_the_third_epoch(job, epoch, step):
        if epoch == 2:
            raise KeyboardInterrupt
        return real(job, epoch, step)

    monkeypatch.setattr(loop, "_batch", until_the_third_epoch)
    assert cli(*command, "--out", "broken").code != 0
    monkeypatch.setattr(
        loop, "_batch", lambda job, epoch, step: real(job, epoch, step) if epoch == 2 else None
    )
    assert "another budget" in cli(*command, "--seed", 1, "--out", "broken").err
    assert cli(*command, "--out", "broken").code == 0
    torch.testing.assert_close(
        *(
            safetensors.torch.load_file(f"{o}/yolo-grid/best.safetensors")
            for o in ("whole", "broken")
        )
    )


def test_what_cannot_train_says_why(cli, splits):
    for name, words in (
        ("owlvit-b32", "cannot be trained"),
        ("fcos-r50", "=timm:"),
        ("yolo-grid=timm:nothing", "timm has no"),
    ):
        outcome = cli("train", "--detector", name, *splits(), "--out", "out")
        assert (outcome.code, words in outcome.err) == (2, True)
