"""What only a GPU can show. `make test-gpu` runs these."""

from pathlib import Path

import pytest
import torch

import detbench
from helpers.loading import assert_close_but_not_equal, loader
from helpers.scenes import paint_dataset
from helpers.vendors import IMAGES, assert_matches

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
FAMILIES = ["faster-rcnn-r50", "mask-rcnn-r50", "retinanet-r50", "fcos-r50", "yolov8n", "detr-r50"]
COMPILING = ["torch-compile", "tensorrt"]


def on_cuda(load, **settings):
    try:
        return load(device="cuda", **settings)
    except detbench.Unsupported as error:
        if "install" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        *((name, runtime) for name in FAMILIES for runtime in ("torch", "onnxruntime")),
        *((name, runtime) for name in ("yolov8n", "faster-rcnn-r50") for runtime in COMPILING),
        ("rtdetr-l", "torch-compile"),
    ],
)
def test_fp32_reproduces_the_cpu(name, runtime):
    load, images = loader(name), IMAGES[:1] * 3 if runtime in COMPILING else IMAGES
    expected = [load().predict([image])[0] for image in images]
    assert_matches(
        on_cuda(load, runtime=runtime), expected, images, share=0.9, score=0.02, pixels=1
    )


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "tensorrt"])
def test_an_fp16_row_has_its_gpu_and_its_memory(painted, runtime):
    load, how = loader("yolov8n"), {"runtime": runtime, "precision": "fp16"}
    assert_close_but_not_equal(on_cuda(load, **how), load())
    data = {"data": painted, "limit": 4, "map": ["red=cat"]}
    [row] = detbench.run(detector="model.pt", device="cuda", out="run", **data, **how).rows
    assert (row.status, row.memory.gpu_peak_mb > 0) == ("ok", True)
    assert torch.cuda.get_device_name() in row.execution.hardware


def test_training():
    for seed, name in enumerate(("train", "val", "test")):
        paint_dataset(Path("set"), 12 if seed else 48, seed=seed, file=f"{name}.json")
    how = {"data": "set", "size": 96, "epochs": 14, "device": "cuda", "out": "out"}
    assert detbench.train(detector="yolov8n=scratch", **how).records["yolov8n"].val_ap > 0.3
