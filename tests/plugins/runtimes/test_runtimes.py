from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import detbench
from detbench_plugins.portable.decoding import on_host
from detbench_plugins.runtimes import export, has_bf16
from helpers import vendors
from helpers.vendors import IMAGES, NAMES, SIZE, assert_matches

FAMILIES = ["faster-rcnn-r50", "mask-rcnn-r50", "retinanet-r50", "fcos-r50", "yolov8n", "detr-r50"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def loader(name):
    """Save random weights, and return a function that loads them under any settings."""
    weights = vendors.save_any(name)
    return lambda **settings: detbench.load_detector(
        name, weights, **{"size": SIZE, "threads": 1} | settings
    )


def predictions(detector):
    return [detector.predict([image])[0] for image in IMAGES]


def network_outputs(detector):
    [outputs] = detector.forward(detector.preprocess(IMAGES[:1]))
    return on_host(outputs["logits"])[0].flatten()


def assert_close_but_not_equal(reduced, exact):
    ours, theirs = network_outputs(reduced), network_outputs(exact)
    assert np.abs(ours - theirs).max() > 1e-3
    assert np.corrcoef(ours, theirs)[0, 1] > 0.9


@pytest.mark.parametrize("name", FAMILIES)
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


@needs_gpu
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("runtime", ["torch", "torch-compile", "onnxruntime", "tensorrt"])
def test_cuda_fp32_reproduces_the_cpu(name, runtime):
    load = loader(name)
    try:
        detector = load(device="cuda", runtime=runtime)
    except detbench.Unsupported as error:
        pytest.skip(str(error))
    assert_matches(detector, predictions(load()), share=0.9, score=0.02, pixels=1)


@needs_gpu
def test_cuda_fp16_rows(cli, painted):
    assert_close_but_not_equal((load := loader("yolov8n"))(device="cuda", precision="fp16"), load())
    settings = "--device", "cuda", "--precision", "fp32,fp16", "--map", "red=cat"
    assert (
        cli(
            "run", "--detector", "yolov8n=model.pt", "--data", painted, "--out", "run", *settings
        ).code
        == 0
    )
    table = detbench.read_results("run")
    assert (table["gpu_peak_mb"] > 0).all()
    assert table["hardware"].str.contains(torch.cuda.get_device_name(), regex=False).all()


def test_a_run_has_mask_ap_flops_and_the_change_from_torch(cli):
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
    settings = "--size", SIZE, "--threads", 1, "--batch", "1,2", "--nms", "native,greedy:0.1"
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
    assert table["gflops"].nunique() == 1
    assert table["gflops"][0] > 2 * 2.05 * 160 * 128 / 224**2  # ResNet-50 alone
