"""The built-in runtimes. Each swaps a staged detector's networks, and nothing else."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import detbench
from detbench_plugins.lazy import lazy

EXPORTING = ("torch", "onnx", "onnxscript")
# After preprocessing, torch's threads would spin on the cores that the network needs.
SHORT_SPIN = {"GOMP_SPINCOUNT": "10000"}


def has_bf16() -> bool:
    """Whether the processor says that it has bf16 arithmetic."""
    return sys.platform == "linux" and bool(
        re.search(r"(avx512|amx)_bf16", Path("/proc/cpuinfo").read_text())
    )


@detbench.hookimpl
def detbench_runtimes() -> Iterator[detbench.RuntimeSpec]:
    eager = detbench.RuntimeSpec(
        name="torch",
        prepare=lazy("runtimes.torch:prepare", False),
        devices=lazy("pytorch.detector:cuda_devices"),
        requires=("torch",),
        extra="torchvision",
    )
    yield replace(eager, default=True, survey=lambda: [("cuda", "fp32"), ("cuda", "fp16")])
    yield replace(eager, name="torch-compile", prepare=lazy("runtimes.torch:prepare", True))
    for name, extra in ("onnxruntime", "onnxruntime"), ("tensorrt", "onnxruntime-gpu"):
        yield detbench.RuntimeSpec(
            name=name,
            prepare=lazy("runtimes.onnxruntime:prepare", name == "tensorrt"),
            requires=(*EXPORTING, "onnxruntime"),
            extra=extra,
            environment=SHORT_SPIN,
        )
    yield detbench.RuntimeSpec(
        name="openvino",
        prepare=lazy("runtimes.openvino:prepare"),
        requires=(*EXPORTING, "openvino", "nncf"),
        extra="openvino",
        environment=SHORT_SPIN,
        survey=lambda: [("cpu", "bf16" if has_bf16() else "fp32")],
    )
