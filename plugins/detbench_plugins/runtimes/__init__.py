"""The built-in runtimes. Each swaps a staged detector's networks, and nothing else."""

from __future__ import annotations

import detbench
from detbench_plugins.lazy import lazy

EXPORTER = ("torch", "onnx", "onnxscript")


@detbench.hookimpl
def detbench_runtimes() -> list[detbench.RuntimeSpec]:
    gpus = lazy("pytorch.detector:cuda_devices")
    return [
        detbench.RuntimeSpec(
            name=name,
            prepare=lazy(*prepare),
            requires=requires,
            extra=extra,
            devices=gpus if name == "torch" else None,
        )
        for name, prepare, requires, extra in (
            ("torch", ("runtimes.torch:prepare", False), ("torch",), "torchvision"),
            ("torch-compile", ("runtimes.torch:prepare", True), ("torch",), "torchvision"),
            ("onnxruntime", ("runtimes.onnxruntime:prepare", False), (*EXPORTER, "onnxruntime"), "onnxruntime"),
            ("tensorrt", ("runtimes.onnxruntime:prepare", True), (*EXPORTER, "onnxruntime"), "onnxruntime-gpu"),
            ("openvino", ("runtimes.openvino:prepare",), (*EXPORTER, "openvino"), "openvino"),
        )
    ]  # fmt: skip
