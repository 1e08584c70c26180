"""Files from vendors' own exporters load with no card, and score as their sources do."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import detbench
from detbench import Detections
from detbench_plugins.detectors.catalogue import catalogue
from detbench_plugins.foreign.inference import examine
from detbench_plugins.hub import HubModel
from helpers import vendors
from helpers.vendors import IMAGES, NAMES, SIZE, assert_matches


@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        ({"format": "onnx"}, "fp32"),
        ({"format": "onnx", "nms": True, "conf": 0.01}, "fp32"),
        ({"format": "onnx", "half": True}, "fp16"),
        ({"format": "openvino", "nms": True, "conf": 0.01}, "fp32"),
        ({"format": "openvino", "int8": True, "data": "data.yaml"}, "int8"),
    ],
    ids=["plain", "nms", "half", "openvino", "int8"],
)
def test_ultralytics(settings, precision):
    vendors.save_ultralytics("yolov3-tiny", "best.pt")
    from ultralytics import YOLO

    Path("images").mkdir()
    for number, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"images/{number}.png")
    Path("data.yaml").write_text(f"path: {Path.cwd()}\ntrain: images\nval: images\nnames: {NAMES}")
    path = YOLO("best.pt").export(imgsz=SIZE, simplify=settings["format"] != "onnx", **settings)
    file = examine(Path(path), "", lambda: None)
    assert (file.precision, file.licence) == (precision, "AGPL-3.0")
    detector = detbench.load_detector(path)
    assert ("below 0.01" in " ".join(detector.notes)) == ("nms" in settings)
    source = YOLO(path if "nms" in settings else "best.pt")
    options = {"imgsz": SIZE, "rect": False, "conf": 0.002}
    results = [source.predict(image[..., ::-1].copy(), **options)[0].boxes for image in IMAGES]
    for image, theirs in zip(IMAGES, results, strict=True):
        [ours], best = (
            detector.predict([image]),
            Detections(theirs.xyxy, theirs.conf, theirs.cls)[:10],
        )
        overlap = detbench.boxes.iou(best.xyxy[:, None], ours.xyxy) * (
            best.labels[:, None] == ours.labels
        )
        assert len(best) >= 3
        least = {"fp32": 0.999, "fp16": 0.95, "int8": 0.6}[precision]
        if settings["format"] == "openvino":  # ultralytics lets it run in bf16
            least = min(least, 0.95)
        assert np.median(overlap.max(1)) > least


def test_an_unrolled_nms_is_given_no_more_images_than_it_was_exported_for():
    vendors.save_ultralytics("yolov3-tiny", "best.pt")
    from ultralytics import YOLO

    settings = {"dynamic": True, "nms": True, "batch": 2, "conf": 0.01, "simplify": False}
    detector = detbench.load_detector(YOLO("best.pt").export(format="onnx", imgsz=SIZE, **settings))
    [alone] = detector.predict([IMAGES[0]])
    assert len(alone) >= 3
    for found in detector.predict([IMAGES[0]] * 5):
        assert found.scores == pytest.approx(alone.scores, abs=1e-4)
    calls = detector.preprocess([IMAGES[0]] * 5).inputs
    assert [len(call.tensors["images"]) for call in calls] == [2, 2, 1]


def test_an_ultralytics_checkpoint_of_one_channel_is_given_luma():
    from detbench_plugins.detectors.ultralytics_models import tasks

    for channels in (1, 4):
        model = tasks.DetectionModel("yolov8n.yaml", ch=channels, nc=1, verbose=False)
        torch.save({"model": model, "train_args": {"imgsz": 64}}, f"{channels}.pt")
    detector = detbench.load_detector("1.pt")
    image = np.full((64, 64, 3), (250, 100, 10), np.uint8)
    [call] = detector.preprocess([image]).inputs
    luma = (0.299 * 250 + 0.587 * 100 + 0.114 * 10) / 255
    assert call.tensors["image"][0, :, 32, 32].tolist() == pytest.approx([luma])
    assert len(detector.predict([image])) == 1
    with pytest.raises(detbench.DetbenchError, match="4 channels"):
        detbench.load_detector("4.pt")


def test_torchvision():
    vendor = vendors.torchvision_model("fasterrcnn_mobilenet_v3_large_320_fpn")
    torch.onnx.export(
        vendor,
        ([vendors.as_tensor(IMAGES[0])],),
        "model.onnx",
        input_names=["image"],
        dynamic_axes={"image": [1, 2]},
        dynamo=False,
    )
    Path("classes.txt").write_text("\n".join(NAMES))
    detector = detbench.load_detector("model.onnx")
    assert detector.class_names == ["", *NAMES]
    assert "below 0.05" in detector.notes[-1]
    assert_matches(detector, vendors.torchvision_predict(vendor), share=0.9)


DETR_SIDE = 448
WRAPPERS = {
    "rf-detr": (
        "",
        "dets, labels",
        "x = Identity(images) {} dets = Identity(b) p = Softmax(l) k = Slice(p, zero, last, last)"
        " r = Sub(one, k) o = Div(k, r) labels = Log(o)",
    ),
    "rt-detr": (
        ", int64[1,2] orig_target_sizes",
        "labels, boxes, scores",
        "c = Sub(images, mean) x = Div(c, std) {} p = Softmax(l) k = Slice(p, zero, last, last)"
        " labels = ArgMax<axis=2, keepdims=0>(k) scores = ReduceMax<keepdims=0>(k, last)"
        " z = Cast<to=1>(orig_target_sizes) zz = Concat<axis=1>(z, z) f = MatMul(b, corners)"
        " boxes = Mul(f, zz)",
    ),
}


def wrapped(detr, layout):
    """DETR's graph between another model's inputs and outputs."""
    more, outputs, body = WRAPPERS[layout]
    inputs = f"float[1,3,{DETR_SIDE},{DETR_SIDE}] images{more}"
    body = body.format("pixel_values = Identity(x) l = Identity(logits) b = Identity(pred_boxes)")
    outer = onnx.parser.parse_graph(f"wrapper ({inputs}) => ({outputs}) {{{body}}}")
    cut = 1 + next(n for n, node in enumerate(outer.node) if "pixel_values" in node.output)
    nodes = [*outer.node[:cut], *detr.graph.node, *outer.node[cut:]]
    constants = {
        "zero": np.array([0]),
        "last": np.array([-1]),
        "one": np.float32(1),
        "mean": np.float32([0.485, 0.456, 0.406])[:, None, None],
        "std": np.float32([0.229, 0.224, 0.225])[:, None, None],
        "corners": np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]),
    }
    tensors = [onnx.numpy_helper.from_array(np.array(v), n) for n, v in constants.items()]
    graph = onnx.helper.make_graph(
        nodes, layout, outer.input, outer.output, [*detr.graph.initializer, *tensors]
    )
    return onnx.helper.make_model(
        graph, opset_imports=detr.opset_import, ir_version=detr.ir_version
    )


def test_a_real_detr_in_three_signatures(test_data):
    import transformers as hf

    folder = HubModel(catalogue()["detr-r50"].weights).cached() or pytest.skip("fetch detr-r50")
    model = hf.DetrForObjectDetection.from_pretrained(folder)
    processor = hf.DetrImageProcessor(size={"height": DETR_SIDE, "width": DETR_SIDE})
    dataset = detbench.load_dataset(test_data / "coco-val-150", limit=4)
    images = [detbench.read_image(path) for path in dataset.paths()]

    def ap(detector):
        collector = detbench.Collector(dataset, detector.class_names)
        collector.add(dataset.image_ids, [detector.predict([image])[0] for image in images])
        return detbench.evaluate(dataset, collector.predictions()).metrics["AP"]

    class Outputs(torch.nn.Sequential):
        def forward(self, pixels):
            outputs = self[0](pixels)
            return outputs.logits, outputs.pred_boxes

    model.save_pretrained("source")
    for place in ("source", "optimum"):
        processor.save_pretrained(place)
    shutil.copy("source/config.json", "optimum")
    names = {"input_names": ["pixel_values"], "output_names": ["logits", "pred_boxes"]}
    example = (torch.rand(1, 3, DETR_SIDE, DETR_SIDE),)
    torch.onnx.export(Outputs(model).eval(), example, "optimum/model.onnx", verbose=False, **names)
    source = ap(detbench.load_detector("source"))
    assert source > 0.25
    assert ap(detbench.load_detector("optimum")) == pytest.approx(source, abs=0.005)
    for layout in WRAPPERS:
        onnx.save(wrapped(onnx.load("optimum/model.onnx"), layout), "model.onnx")
        Path("card.toml").write_text(examine(Path("model.onnx"), "", lambda: dataset).card)
        assert f"output = {json.dumps(layout)}" in Path("card.toml").read_text()
        detector = detbench.load_detector("model.onnx", card="card.toml")
        assert ap(detector) == pytest.approx(source, abs=0.05)  # they resize without antialiasing
