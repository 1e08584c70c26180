from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import detbench
from detbench_plugins.cpu import has_bf16
from detbench_plugins.detectors import torchvision_rcnn
from detbench_plugins.runtimes import export
from helpers.loading import assert_close_but_not_equal, loader, predictions
from helpers.vendors import IMAGES, NAMES, SIZE, assert_matches

FAMILIES = ["faster-rcnn-r50", "mask-rcnn-r50", "retinanet-r50", "fcos-r50", "yolov8n", "detr-r50"]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.usefixtures("small_torchvision")
def test_fp32_runtimes_reproduce_torch_on_several_shapes(name, monkeypatch):
    load = loader(name)
    expected = predictions(load())
    load(runtime="openvino", size=32)
    monkeypatch.setattr(export, "_export", None)  # other sizes and runtimes find the export cached
    # Pillow, which resizes for an exported DETR, rounds one pixel in a thousand the other way.
    within = {"score": 5e-3, "pixels": 0.3} if name == "detr-r50" else {}
    assert_matches(load(runtime="openvino"), expected, **within)
    detector = load(runtime="onnxruntime")
    assert_matches(detector, expected, **within)
    if name.startswith("mask"):
        assert "mask head" in detector.cannot_export
    else:
        detector.save(Path("saved"))
        assert_matches(detbench.load_detector("saved", runtime="openvino"), expected, **within)
    assert [len(each) for each in detector.predict([IMAGES[0]] * 2)] == [
        len(detector.predict(IMAGES[:1])[0])
    ] * 2


@pytest.mark.parametrize("name", ["d-fine-n", "rf-detr-n", "yolov9t"])
def test_the_newer_families_export(name):
    load = loader(name)
    squares = [np.array(Image.fromarray(each).resize((SIZE, SIZE))) for each in IMAGES]
    exported = load(runtime="onnxruntime")
    assert_matches(exported, load().predict(squares), squares)
    assert not exported.cannot_export


def test_reduced_precision_is_real_or_refused():
    load = loader("yolov3-tiny")
    Path("images").mkdir()
    for number, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"images/{number}.png")
    for runtime in ("openvino", "onnxruntime"):
        with pytest.raises(detbench.Unsupported, match="--calibration"):
            load(runtime=runtime, precision="int8", batch=2)
        assert_close_but_not_equal(
            load(runtime=runtime, precision="int8", calibration="images", batch=2), load()
        )
    for runtime in ("torch", "openvino"):
        if has_bf16():
            assert_close_but_not_equal(load(runtime=runtime, precision="bf16"), load())
        else:
            with pytest.raises(detbench.Unsupported, match="no bf16"):
                load(runtime=runtime, precision="bf16")
    for settings in (
        {"runtime": "tensorrt"},
        {"precision": "int8"},
        {"runtime": "onnxruntime", "precision": "fp16"},
    ):
        with pytest.raises(detbench.Unsupported):
            load(**settings)


def test_torch_compile_reproduces_eager():
    load = loader("yolov3-tiny")
    assert_matches(load(runtime="torch-compile"), predictions(load()))


def test_no_tensor_that_a_model_stores_is_made_in_a_compiled_call(monkeypatch):
    """The next replay of a CUDA graph would overwrite it."""

    def compile(module, **settings):
        def replay(pixels):
            stored = (decoder := module.model.model[-1]).anchors
            outputs = module(pixels)
            assert decoder.anchors is stored
            return outputs

        return replay

    monkeypatch.setattr(torch, "compile", compile)
    detector = detbench.load_detector("rtdetr-l", "untrained", size=128, runtime="torch-compile")
    assert detector.forward(detector.preprocess(IMAGES[:1]))[0]["rows"].shape == (1, 300, 6)


@pytest.mark.usefixtures("small_torchvision")
def test_on_a_gpu_the_heads_take_fixed_rows_and_give_the_same_boxes(monkeypatch):
    detector = loader("mask-rcnn-r50")()
    detector.model.rpn._post_nms_top_n["testing"], detector.model.rpn.score_thresh = 90, 0.98
    expected, rows = predictions(detector), {"head": set(), "masks": set()}
    for name, network in {name: detector.networks[name] for name in rows}.items():
        detector.networks[name] = lambda x, run=network, seen=rows[name]: (
            seen.add(len(x)),
            run(x),
        )[1]
    monkeypatch.setattr(torchvision_rcnn, "wants_fixed_rows", lambda device: True)
    assert_matches(detector, expected)
    assert (rows["head"], {count % 32 for count in rows["masks"]}) == ({90}, {0})


def test_a_run_has_mask_ap_and_the_change_from_torch(cli):
    import json

    from detbench.metrics.masks import encode_mask

    detector = loader("mask-rcnn-r50")()
    images, annotations = [], []
    for number, (image, found) in enumerate(zip(IMAGES, predictions(detector), strict=True)):
        Image.fromarray(image).save(f"{number}.png")
        images.append(
            {
                "id": number,
                "file_name": f"{number}.png",
                "width": image.shape[1],
                "height": image.shape[0],
            }
        )
        for box, label, mask in zip(
            detbench.boxes.xyxy_to_xywh(found.xyxy).tolist(),
            found.labels.tolist(),
            found.masks,
            strict=True,
        ):
            outline = json.loads(encode_mask(mask))
            annotations.append(
                {"image_id": number, "category_id": label, "bbox": box, "segmentation": outline}
            )
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(NAMES)]
    Path("own.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    settings = "--size", SIZE, "--no-timing", "--batch", "1,2", "--nms", "native,greedy:0.1"
    assert (
        cli(
            "run",
            "--detector",
            "mask-rcnn-r50=model.pth",
            "--data",
            "own.json",
            "--out",
            "run",
            *settings,
        ).code
        == 0
    )
    table = detbench.read_results("run")
    assert table["AP"][0] > 0.99
    assert table["mask_AP"][0] > max(0.7, table["mask_AP"][1])
    assert table["AP_change"][2] == pytest.approx(table["AP"][2] - table["AP"][0])
