"""ONNX Runtime, with its CPU, CUDA or TensorRT provider."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime as ort

import detbench
from detbench.models.card import Stored
from detbench_plugins.runtimes import graphs
from detbench_plugins.runtimes.sessions import (
    CUDA,
    TENSORRT,
    OnCpu,
    OnCuda,
    OnTensorRt,
    load_libraries,
)


def cuda_devices() -> dict[str, str]:
    return detbench.cuda_devices() if CUDA in ort.get_available_providers() else {}


class OnnxRuntime:
    version: str = ort.__version__

    def __init__(self, tensorrt: bool, options: detbench.RuntimeOptions) -> None:
        self._tensorrt, self._options = tensorrt, options
        self._kind = options.device.partition(":")[0]
        if tensorrt and self._kind != "cuda":
            raise detbench.Unsupported("TensorRT needs --device cuda")
        if self._kind != "cpu":
            load_libraries(TENSORRT if tensorrt else CUDA)

    def reduces_to(self, stored: Stored) -> Stored:
        precision, kind = self._options.precision, self._kind
        if precision == stored:
            return stored
        if stored != "fp32":
            raise detbench.Unsupported(f"Its file is in {stored}, so it cannot run in {precision}")
        if precision != ("fp16" if kind == "cuda" else "int8"):
            raise detbench.Unsupported(f"ONNX Runtime has no {precision} on {kind}")
        return "fp32" if self._tensorrt else "fp16" if kind == "cuda" else "int8"

    def suffix(self, stored: Stored) -> str:
        return ".onnx"

    def reduce(self, source: Path, examples: Callable[[], graphs.Examples], target: Path) -> None:
        if self._options.precision == "fp16":
            _halve(source, target)
        else:
            _quantise(source, examples(), target)

    def open(self, file: Path, exact: bool = False) -> graphs.Runner:
        if file.suffix.lower() != ".onnx":
            raise detbench.Unsupported(f"{file.name} is OpenVINO's, so give --runtime openvino")
        kind = OnTensorRt if self._tensorrt and not exact else OnCuda
        return (OnCpu if self._kind == "cpu" else kind)(file, self._options, exact)


def _halve(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def _quantise(source: Path, examples: graphs.Examples, target: Path) -> None:
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    names = [port.name for port in model.graph.input]
    feeds = (dict(zip(names, example, strict=False)) for example in examples)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Any] | None:
            return next(feeds, None)

    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(
            model,
            target,
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=["Conv", "Gemm", "Relu", "MaxPool"],
            reduce_range=graphs.int8_overflows(),
        )
    finally:
        logging.disable(logging.NOTSET)
