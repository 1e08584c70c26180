"""The built-in runtimes. Each swaps a staged detector's networks, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator

import detbench
from detbench_plugins.lazy import lazy


@detbench.hookimpl
def detbench_runtimes() -> Iterator[detbench.RuntimeSpec]:
    for name in ("torch", "torch-compile"):
        yield detbench.RuntimeSpec(
            name=name,
            prepare=lazy("runtimes.torch:prepare", name == "torch-compile"),
            devices=lazy("pytorch.detector:cuda_devices"),
            requires=("torch",),
            extra="torchvision",
        )
    for name, module, extra, *variant in (
        ("onnxruntime", "onnxruntime", "onnxruntime", False),
        ("tensorrt", "onnxruntime", "onnxruntime-gpu", True),
        ("openvino", "openvino", "openvino"),
    ):
        yield detbench.RuntimeSpec(
            name=name,
            prepare=lazy(f"runtimes.{module}:prepare", *variant),
            requires=("torch", "onnx", "onnxscript", module),
            extra=extra,
            # After preprocessing, torch's threads would spin on the cores that the network needs.
            environment={"GOMP_SPINCOUNT": "10000"},
        )
