"""ONNX Runtime, with its CPU, CUDA or TensorRT provider."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import detbench
from detbench_plugins.portable.card import Stored
from detbench_plugins.runtimes import graphs

Providers = list[tuple[str, Any]]


class OnnxRuntime:
    version: str = ort.__version__

    def __init__(self, tensorrt: bool, options: detbench.RuntimeOptions) -> None:
        self._tensorrt, self._options = tensorrt, options
        kind, _, index = options.device.partition(":")
        self._place = kind, int(index or 0)
        if tensorrt and kind != "cuda":
            raise detbench.Unsupported("TensorRT needs --device cuda")
        if (first := self._providers(exact=False)[0][0]) not in ort.get_available_providers():
            raise detbench.Unsupported(f"No {first}: install the onnxruntime-gpu extra")

    def reduces_to(self, stored: Stored) -> Stored:
        precision, kind = self._options.precision, self._place[0]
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

    def open(self, file: Path, exact: bool = False) -> "Session":
        if file.suffix.lower() != ".onnx":
            raise detbench.Unsupported(f"{file.name} is OpenVINO's, so give --runtime openvino")
        return Session(file, self._providers(exact), self._place, self._options.threads)

    def _providers(self, exact: bool) -> Providers:
        if self._place[0] == "cpu":
            return [("CPUExecutionProvider", {})]
        gpu, options = {"device_id": self._place[1]}, self._options
        providers: Providers = [("CUDAExecutionProvider", gpu | {"use_tf32": 0})]
        if self._tensorrt and not exact:
            variant = f"{options.precision}-{options.calibration_key}"
            engines = {
                "trt_fp16_enable": options.precision == "fp16",
                "trt_engine_cache_enable": True,
                "trt_engine_cache_path": str(options.cache / f"tensorrt-{variant}"),
            }
            providers.insert(0, ("TensorrtExecutionProvider", gpu | engines))
        return providers


class Session:
    """On a GPU, tensors are bound in place, so between graphs nothing passes through the host."""

    def __init__(self, file: Path, providers: Providers, place: tuple[str, int], threads: int):
        settings = ort.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 3
        # Threads that spin on after a run would take cores from the stage that follows.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        self._session, self._place = ort.InferenceSession(file, settings, providers), place
        self._session.disable_fallback()
        self.provider: str = self._session.get_providers()[0]
        if self.provider != providers[0][0]:
            raise detbench.DetbenchError(
                f"ONNX Runtime fell back from {providers[0][0]} to {self.provider}"
            )
        self.threads: int = self._session.get_session_options().intra_op_num_threads
        self.names: Sequence[str] = [port.name for port in self._session.get_inputs()]
        first = self._session.get_inputs()[0].shape[0]
        self.batch: int | None = first if isinstance(first, int) else None

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        outputs: Sequence[Any]
        if self._place[0] == "cpu":
            outputs = self._session.run(None, dict(zip(self.names, inputs, strict=True)))
            return outputs
        binding = self._session.io_binding()
        for name, values in zip(self.names, inputs, strict=True):
            if isinstance(values, np.ndarray):
                binding.bind_cpu_input(name, values)
            elif isinstance(values, ort.OrtValue):
                binding.bind_ortvalue_input(name, values)
            else:
                kind = np.dtype(str(values.dtype).removeprefix("torch."))
                binding.bind_input(name, *self._place, kind, tuple(values.shape), values.data_ptr())
        for port in self._session.get_outputs():
            binding.bind_output(port.name, *self._place)
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        outputs = binding.get_outputs()
        return outputs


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
