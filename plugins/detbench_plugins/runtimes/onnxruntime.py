"""ONNX Runtime, with its CPU, CUDA or TensorRT provider."""

import logging
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from torch.utils.dlpack import from_dlpack

import detbench
from detbench_plugins.runtimes import export
from detbench_plugins.runtimes.cache import Cache


def prepare(
    tensorrt: bool, detector: detbench.StagedDetector, options: detbench.RuntimeOptions
) -> detbench.Prepared:
    providers = _providers(tensorrt, options)
    store = Cache(options.cache)
    files = exact = export.onnx_files(detector, options.batch, store)

    @cache
    def examples() -> dict[str, list[export.Inputs]]:
        runners = {
            name: _runner(_session(f, providers, options), options) for name, f in exact.items()
        }
        return export.calibration_inputs(detector, runners, options)

    def reduce(name: str, path: Path) -> None:
        if options.precision == "fp16":
            _halve(exact[name], path)
        else:
            _quantise(exact[name], examples()[name], path)

    if options.precision != "fp32" and not tensorrt:
        tag = export.variant(options, ort.__version__)
        files = {name: store.get(f"{name}-{tag}.onnx", partial(reduce, name)) for name in exact}
    sessions = {name: _session(file, providers, options) for name, file in files.items()}
    first = next(iter(sessions.values()))
    return detbench.Prepared(
        networks={name: _runner(session, options) for name, session in sessions.items()},
        provider=first.get_providers()[0],
        threads=first.get_session_options().intra_op_num_threads,
        exported=store.filled,
        warm_each_shape=options.device != "cpu",
    )


def _providers(tensorrt: bool, options: detbench.RuntimeOptions) -> list[tuple[str, Any]]:
    device = torch.device(options.device)
    if tensorrt and device.type != "cuda":
        raise detbench.Unsupported("TensorRT needs --device cuda")
    if options.precision not in ("fp32", "fp16" if device.type == "cuda" else "int8"):
        raise detbench.Unsupported(f"ONNX Runtime has no {options.precision} on {device.type}")
    if options.precision == "int8":
        export.require_calibration(options)
    if device.type == "cpu":
        return [("CPUExecutionProvider", {})]
    gpu = {"device_id": device.index or 0}
    providers: list[tuple[str, Any]] = [("CUDAExecutionProvider", gpu | {"use_tf32": 0})]
    if tensorrt:
        variant = f"{options.precision}-{options.calibration_key}"
        engines = {
            "trt_fp16_enable": options.precision == "fp16",
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(options.cache / f"tensorrt-{variant}"),
        }
        providers.insert(0, ("TensorrtExecutionProvider", gpu | engines))
    if providers[0][0] not in ort.get_available_providers():
        raise detbench.Unsupported(f"No {providers[0][0]}: install the onnxruntime-gpu extra")
    return providers


def _session(file: Path, providers: list[tuple[str, Any]], options: detbench.RuntimeOptions) -> Any:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = options.threads, 3
    # Threads that spin on after a run would take cores from the stage that follows.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(file, settings, providers)
    session.disable_fallback()
    if (used := session.get_providers()[0]) != providers[0][0]:
        raise detbench.DetbenchError(f"ONNX Runtime fell back from {providers[0][0]} to {used}")
    return session


def _runner(session: Any, options: detbench.RuntimeOptions) -> Any:
    """Inputs and outputs are bound in place, so on a GPU nothing passes through the host."""
    device = torch.device(options.device)
    place = device.type, device.index or 0
    names = [port.name for port in session.get_inputs()]
    outputs = [port.name for port in session.get_outputs()]

    def run(*inputs: torch.Tensor) -> export.Inputs:
        binding, tensors = session.io_binding(), export.laid_out(names, inputs)
        for name, tensor in zip(names, tensors, strict=True):
            kind = np.dtype(str(tensor.dtype).removeprefix("torch."))
            binding.bind_input(name, *place, kind, tuple(tensor.shape), tensor.data_ptr())
        for name in outputs:
            binding.bind_output(name, *place)
        if device.type == "cuda":  # the provider has a stream of its own
            torch.cuda.current_stream(device).synchronize()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return tuple(from_dlpack(value) for value in binding.get_outputs())

    first = session.get_inputs()[0].shape[0]
    return export.for_any_batch(run, first if isinstance(first, int) else None)


def _halve(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def _quantise(source: Path, examples: list[export.Inputs], target: Path) -> None:
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    names = [port.name for port in model.graph.input]
    feeds = (export.as_arrays(names, example) for example in examples)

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
            reduce_range=export.int8_overflows(),
        )
    finally:
        logging.disable(logging.NOTSET)
