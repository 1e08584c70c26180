"""The specs of the built-in runtimes. Importing them imports no framework.

A runtime replaces a staged detector's networks, and leaves its other stages alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import detbench
from detbench_plugins.cpu import has_bf16
from detbench_plugins.lazy import lazy

EXPORT_MODULES = ("onnx", "onnxscript")
# After preprocessing, torch's threads would otherwise spin on the cores that the network needs.
SHORT_SPIN_ENVIRONMENT = {"GOMP_SPINCOUNT": "10000"}
# The precisions that `detbench search` tries, by runtime and kind of device.
SEARCH_PRECISIONS = {
    ("torch", "cpu"): ("fp32", "bf16"),
    ("torch", "cuda"): ("fp32", "fp16"),
    ("torch-compile", "cuda"): ("fp16",),
    ("onnxruntime", "cpu"): ("fp32", "int8"),
    ("onnxruntime", "cuda"): ("fp32", "fp16"),
    ("tensorrt", "cuda"): ("fp16",),
    ("openvino", "cpu"): ("fp32", "bf16", "int8", "int8-bf16"),
}


def _search_precisions(runtime: str, device: str) -> list[str]:
    listed = SEARCH_PRECISIONS.get((runtime, device), ())
    return [precision for precision in listed if "bf16" not in precision or has_bf16()]


def _graph_runtime(
    name: str, make_engine: Callable[..., Any], **fields: Any
) -> detbench.RuntimeSpec:
    """Return the spec of a runtime that runs exported files, through `runtimes.graphs`."""

    def call(function: str, detector: Any, options: detbench.RuntimeOptions) -> Any:
        return lazy(f"runtimes.graphs:{function}")(make_engine(options), detector, options)

    return detbench.RuntimeSpec(
        name=name,
        prepare=partial(call, "prepare"),
        export=partial(call, "export"),
        environment=SHORT_SPIN_ENVIRONMENT,
        precisions=partial(_search_precisions, name),
        **fields,
    )


@detbench.hookimpl
def detbench_runtimes() -> Iterator[detbench.RuntimeSpec]:
    """Yield the specs of torch, torch-compile, ONNX Runtime, TensorRT and OpenVINO."""
    eager = detbench.RuntimeSpec(
        name="torch",
        prepare=lazy("runtimes.torch:prepare", False),
        devices=lazy("pytorch.detector:cuda_devices"),
        requires=("torch",),
        extra="torchvision",
        precisions=partial(_search_precisions, "torch"),
    )
    yield replace(eager, default=True, survey=lambda: [("cuda", "fp32"), ("cuda", "fp16")])
    yield replace(
        eager,
        name="torch-compile",
        prepare=lazy("runtimes.torch:prepare", True),
        precisions=partial(_search_precisions, "torch-compile"),
    )
    for name, extra in ("onnxruntime", "onnxruntime"), ("tensorrt", "onnxruntime-gpu"):
        yield _graph_runtime(
            name,
            lazy("runtimes.onnxruntime:OnnxRuntime", name == "tensorrt"),
            requires=("onnxruntime",),
            requires_to_export=EXPORT_MODULES,
            extra=extra,
            devices=lazy("runtimes.onnxruntime:cuda_devices"),
            preferred_on=("cuda",) if name == "onnxruntime" else (),
        )
    yield _graph_runtime(
        "openvino",
        lazy("runtimes.openvino:OpenVino"),
        requires=("openvino",),
        requires_to_export=(*EXPORT_MODULES, "nncf"),
        extra="openvino",
        preferred_on=("cpu",),
        survey=lambda: [("cpu", "bf16" if has_bf16() else "fp32")],
    )
