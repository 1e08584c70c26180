"""Checkpoints as people really save them."""

import argparse
import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel
from torchvision import models

import detbench
from detbench.models.registry import Registry
from detbench_plugins.detectors.torchvision_models import restore
from helpers import vendors
from helpers.vendors import NAMES

SSDLITE = "ssdlite320_mobilenet_v3_large"
BIAS = "head.classification_head.module_list.0.1.bias"


class Hostile:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.mark.parametrize("name", ["fcos-r50", "yolov8n"])
def test_a_checkpoint_runs_no_code_and_a_cut_one_is_named(name):
    torch.save({"model": Hostile()}, "hostile.pt")
    Path("cut.pt").write_bytes(Path("hostile.pt").read_bytes()[:300])
    Path("empty.safetensors").touch()
    for file in ("hostile.pt", "cut.pt", "empty.safetensors"):
        with pytest.raises(detbench.DetbenchError, match=file):
            detbench.load_detector(name, file)
    assert not Path("ran").exists()


def test_a_bare_checkpoint_needs_its_class_names():
    state = vendors.torchvision_model("ssdlite320_mobilenet_v3_large").state_dict()
    torch.save({f"module.{name}": tensor for name, tensor in state.items()}, "bare.pth")
    with pytest.raises(detbench.DetbenchError, match=r"6 class slots.*bare\.toml"):
        detbench.load_detector("ssdlite320", "bare.pth")
    Path("bare.toml").write_text(f"class_names = {json.dumps(NAMES)}")
    assert detbench.load_detector("ssdlite320", "bare.pth").class_names == ["", *NAMES]
    with pytest.raises(detbench.DetbenchError, match="its kind is ssdlite320, not fcos-r50"):
        detbench.load_detector("fcos-r50", "bare.pth")


class AttributeDict(dict):
    pass


def marked(mark, prefix=""):
    """A state dict that can be told from others by one bias."""
    model = models.get_model(SSDLITE, weights_backbone=None, num_classes=91)
    model.get_parameter(BIAS).data.fill_(mark)
    state = AveragedModel(model).state_dict() if prefix == "averaged" else model.state_dict()
    return OrderedDict((prefix.replace("averaged", "") + name, t) for name, t in state.items())


def mark_of(**options):
    detector = detbench.load_detector("ssdlite320", "saved.pth", options=options)
    return int(detector.model.get_parameter(BIAS)[0]), bool(detector.notes)


EXTRAS = {
    "best": np.float64(0.4),
    "history": np.zeros(3),
    "folder": Path("runs"),
    "hyper_parameters": AttributeDict(rate=0.1),
    "args": argparse.Namespace(rate=np.float32(0.1)),
}


@pytest.mark.parametrize("prefix", ["_orig_mod.module.", "detector.", "averaged"])
def test_prefixes_and_other_objects_do_not_matter(prefix):
    torch.save({"net": marked(1, prefix) | {"loss.weight": torch.ones(1)}, **EXTRAS}, "saved.pth")
    assert mark_of() == (1, False)


@pytest.mark.parametrize(
    "saved",
    [
        lambda: {"model": marked(1), "ema": {"module": marked(2), "updates": 9}},
        lambda: {"model": marked(1), "model_ema": marked(2, "averaged")},
        lambda: {"state_dict": marked(1) | marked(2, "ema.")},
    ],
)
def test_the_averaged_weights_are_taken_unless_an_option_says(saved):
    torch.save(saved(), "saved.pth")
    assert [mark_of(), mark_of(weights="model")] == [(2, True), (1, False)]


def test_two_plain_copies_must_be_chosen_between():
    torch.save({"teacher": marked(1), "student": marked(2)}, "saved.pth")
    with pytest.raises(detbench.DetbenchError, match="teacher and student"):
        mark_of()
    assert mark_of(weights="student") == (2, False)


def test_ssdlite_with_imagenets_full_tail(monkeypatch):
    build = models.mobilenet_v3_large
    full = lambda **settings: build(**settings | {"reduced_tail": False})  # noqa: E731
    with monkeypatch.context() as patch:
        patch.setattr(models.detection.ssdlite, "mobilenet_v3_large", full)
        vendor = vendors.save_torchvision(SSDLITE, "saved.pth")
    vendors.assert_matches(detbench.load_detector("saved.pth"), vendors.torchvision_predict(vendor))


def test_batch_norm_eps_follows_where_training_began():
    builder = "retinanet_resnet50_fpn"
    state = models.get_model(builder, weights_backbone=None).state_dict()
    state = {name: tensor for name, tensor in state.items() if "num_batches" not in name}
    state["backbone.body.bn1.running_var"][0] = 1e-9

    def eps(**more):
        torch.save({"model": state, **more}, "saved.pth")
        return restore(builder, detbench.LoadOptions(weights=Path("saved.pth")))[1].batch_norm_eps

    assert [eps(), eps(args=argparse.Namespace(weights="COCO_V1"))] == [1e-5, 0]
    for name in state:
        if "layer_blocks" in name:
            state[name].normal_(0, 0.01)
    assert eps() == 0


def test_a_row_has_its_files_name_and_size(painted):
    vendors.save_ultralytics("yolov8n", "best.pt")
    run = detbench.run(
        detector="yolo11s=best.pt", data=painted, limit=2, map="red=cat", no_timing=True
    )
    [line] = run.table.to_dict("records")
    assert (line["detector"], line["family"], line["size"]) == ("yolov8n", "YOLOv8", vendors.SIZE)
    assert "given as yolo11s" in line["note"]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("fcos-r50=model.onnx", "its kind is ONNX file"),
        ("yolov8n=notes.txt", "not a whole file of weights"),
        ("detr-r50=notes.txt", "save_pretrained"),
        ("ssdlite320=whole.pt", "whole pickled model"),
        ("traced.pt", "TorchScript.*ONNX"),
        ("model.pt2", "ONNX"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_file_of_the_wrong_kind_is_refused_before_any_work(painted, entry, words):
    for name in ("model.onnx", "notes.txt", "model.pt2"):
        Path(name).write_text("x")
    torch.save(models.detection.anchor_utils.AnchorGenerator(), "whole.pt")
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("traced.pt")
    with pytest.raises(detbench.DetbenchError, match=words):
        detbench.run(detector=entry, data=painted, out="run")
    assert not Path("run").exists()


GUIDE = {
    "size": {"max_height": 128, "max_width": 128},
    "do_pad": True,
    "pad_size": {"height": 128, "width": 128},
}


@pytest.mark.parametrize("size", [None, 192])
def test_a_model_that_learnt_on_padded_squares_gives_its_labels_back(size):
    import transformers as hf

    vendors.save_transformers("detr", "model")
    processor, image = hf.DetrImageProcessor(**GUIDE), np.zeros((480, 640, 3), np.uint8)
    processor.save_pretrained("model")
    objects = [{"bbox": [200, 300, 100, 100], "category_id": 0, "area": 1}]
    made = processor(
        image, annotations={"image_id": 0, "annotations": objects}, return_tensors="pt"
    )
    detector = detbench.load_detector("model", size=size)
    detector.model.bbox_predictor.forward = lambda h: (
        made["labels"][0]["boxes"].logit().expand(1, 40, 4)
    )
    np.testing.assert_allclose(detector.predict([image])[0].xyxy[0], [200, 300, 300, 400], atol=0.1)
    assert detector.input_size == (size or 128)


def test_yolos_sees_a_batchs_padding_as_image():
    import transformers as hf

    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.YolosConfig(**small, intermediate_size=16, image_size=[64, 64], num_labels=2)
    model = hf.YolosForObjectDetection(config)
    model.bbox_predictor.layers[-1].weight.data.zero_()  # every box is the input's middle
    model.save_pretrained("model")
    hf.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}).save_pretrained("model")
    assert Registry().detector("detr-r50").identify(Path("model")) == "transformers"
    wide, square = np.zeros((64, 128, 3), np.uint8), np.zeros((64, 64, 3), np.uint8)
    detector = detbench.load_detector("model")
    alone, padded = detector.predict([square])[0], detector.predict([square, wide])[0]
    np.testing.assert_allclose(
        [alone.xyxy[0], padded.xyxy[0]], [[16, 16, 48, 48], [32, 16, 96, 48]]
    )
