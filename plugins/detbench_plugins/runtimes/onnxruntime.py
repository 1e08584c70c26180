"""The `onnxruntime` and `tensorrt` runtimes, with their conversions to fp16 and int8."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime as ort

import detbench
from detbench.models.card import Stored
from detbench_plugins.runtimes import sessions
from detbench_plugins.runtimes.graphs import CalibrationInputs, Runner, int8_overflows


def cuda_devices() -> dict[str, str]:
    """Return the GPUs by device name, or none if this build of ONNX Runtime lacks CUDA."""
    return detbench.cuda_devices() if sessions.CUDA in ort.get_available_providers() else {}


class OnnxRuntime:
    """A `graphs.Engine` on ONNX Runtime's CPU, CUDA or TensorRT provider."""

    version: str = ort.__version__
    converted_suffix = ".onnx"

    def __init__(self, tensorrt: bool, options: detbench.RuntimeOptions) -> None:
        self._uses_tensorrt = tensorrt
        self._options = options
        self._device_kind = options.device.partition(":")[0]
        if tensorrt and self._device_kind != "cuda":
            raise detbench.Unsupported("TensorRT needs --device cuda")
        if self._device_kind != "cpu":
            sessions.load_libraries(sessions.TENSORRT if tensorrt else sessions.CUDA)

    def file_precision(self, stored: Stored) -> Stored:
        """Return the precision that the files need. fp32 can become fp16 on a GPU, or else int8."""
        precision = self._options.precision
        if precision == stored:
            return stored
        if stored != "fp32":
            raise detbench.Unsupported(f"Its file is in {stored}, so it cannot run in {precision}")
        lower: Stored = "fp16" if self._device_kind == "cuda" else "int8"
        if precision != lower:
            raise detbench.Unsupported(f"ONNX Runtime has no {precision} on {self._device_kind}")
        return "fp32" if self._uses_tensorrt else lower  # TensorRT converts as it builds an engine

    def convert(self, source: Path, inputs: Callable[[], CalibrationInputs], target: Path) -> None:
        if self._options.precision == "fp16":
            _convert_to_fp16(source, target)
        else:
            _quantise(source, inputs(), target)

    def open(self, file: Path, exact: bool = False) -> Runner:
        if file.suffix.lower() != ".onnx":
            raise detbench.Unsupported(f"{file.name} is OpenVINO's, so give --runtime openvino")
        if self._device_kind == "cpu":
            return sessions.CpuRunner(file, self._options, exact)
        if self._uses_tensorrt and not exact:
            return sessions.TensorRtRunner(file, self._options, exact)
        return sessions.CudaRunner(file, self._options, exact)


def _convert_to_fp16(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def _quantise(source: Path, calls: CalibrationInputs, target: Path) -> None:
    """Write a graph in int8, by static post-training quantisation with per-channel weights."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    names = [port.name for port in model.graph.input]
    feeds = (dict(zip(names, inputs, strict=False)) for inputs in calls)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        """Hands the calibration inputs to the quantiser."""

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
            reduce_range=int8_overflows(),
        )
    finally:
        logging.disable(logging.NOTSET)
