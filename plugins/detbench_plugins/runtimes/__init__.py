"""The built-in runtimes. Each swaps a staged detector's networks, and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import detbench
from detbench_plugins.cpu import has_bf16
from detbench_plugins.lazy import lazy

EXPORTING = ("onnx", "onnxscript")
# After preprocessing, torch's threads would spin on the cores that the network needs.
SHORT_SPIN = {"GOMP_SPINCOUNT": "10000"}
WORTH_SEARCHING = {
    ("torch", "cpu"): ("fp32", "bf16"),
    ("torch", "cuda"): ("fp32", "fp16"),
    ("torch-compile", "cuda"): ("fp16",),
    ("onnxruntime", "cpu"): ("fp32", "int8"),
    ("onnxruntime", "cuda"): ("fp32", "fp16"),
    ("tensorrt", "cuda"): ("fp16",),
    ("openvino", "cpu"): ("fp32", "bf16", "int8", "int8-bf16"),
}


def _precisions(runtime: str, device: str) -> list[str]:
    listed = WORTH_SEARCHING.get((runtime, device), ())
    return [precision for precision in listed if "bf16" not in precision or has_bf16()]


def _with_engine(
    job: str, engine: Callable[..., Any], detector: Any, options: detbench.RuntimeOptions
) -> Any:
    return lazy(f"runtimes.graphs:{job}")(engine(options), detector, options)


def _of_graphs(name: str, engine: Callable[..., Any], **facts: Any) -> detbench.RuntimeSpec:
    return detbench.RuntimeSpec(
        name=name,
        prepare=partial(_with_engine, "prepare", engine),
        export=partial(_with_engine, "export", engine),
        environment=SHORT_SPIN,
        precisions=partial(_precisions, name),
        **facts,
    )


@detbench.hookimpl
def detbench_runtimes() -> Iterator[detbench.RuntimeSpec]:
    eager = detbench.RuntimeSpec(
        name="torch",
        prepare=lazy("runtimes.torch:prepare", False),
        devices=lazy("pytorch.detector:cuda_devices"),
        requires=("torch",),
        extra="torchvision",
        precisions=partial(_precisions, "torch"),
    )
    yield replace(eager, default=True, survey=lambda: [("cuda", "fp32"), ("cuda", "fp16")])
    yield replace(
        eager,
        name="torch-compile",
        prepare=lazy("runtimes.torch:prepare", True),
        precisions=partial(_precisions, "torch-compile"),
    )
    for name, extra in ("onnxruntime", "onnxruntime"), ("tensorrt", "onnxruntime-gpu"):
        yield _of_graphs(
            name,
            lazy("runtimes.onnxruntime:OnnxRuntime", name == "tensorrt"),
            requires=("onnxruntime",),
            requires_to_export=EXPORTING,
            extra=extra,
            devices=lazy("runtimes.onnxruntime:cuda_devices"),
            preferred_on=("cuda",) if name == "onnxruntime" else (),
        )
    yield _of_graphs(
        "openvino",
        lazy("runtimes.openvino:OpenVino"),
        requires=("openvino",),
        requires_to_export=(*EXPORTING, "nncf"),
        extra="openvino",
        preferred_on=("cpu",),
        survey=lambda: [("cpu", "bf16" if has_bf16() else "fp32")],
    )
