"""OpenVINO on the CPU."""

import contextlib
import io
import logging
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any

import openvino as ov
import torch

import detbench
from detbench_plugins.runtimes import export
from detbench_plugins.runtimes.cache import Cache

FLOAT_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f32"}


def prepare(
    detector: detbench.StagedDetector, options: detbench.RuntimeOptions
) -> detbench.Prepared:
    core = ov.Core()
    if options.device != "cpu":
        raise detbench.Unsupported("OpenVINO runs on the CPU only")
    if options.precision.upper() not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise detbench.Unsupported(f"This CPU has no {options.precision} arithmetic")
    if options.precision == "int8":
        export.require_calibration(options)
    store = Cache(options.cache)
    files = export.onnx_files(detector, options.batch, store)
    models = {name: core.read_model(file) for name, file in files.items()}

    @cache
    def examples() -> dict[str, list[export.Inputs]]:
        exact = {
            name: _runner(_compile(core, core.read_model(f), options)) for name, f in files.items()
        }
        return export.calibration_inputs(detector, exact, options)

    def quantise(name: str, path: Path) -> None:
        _quantise(models[name], examples()[name], path)

    for name in list(models) if options.precision == "int8" else ():
        file = f"{name}-{export.variant(options, ov.__version__[:8])}.xml"
        models[name] = core.read_model(store.get(file, partial(quantise, name)))
    compiled = {name: _compile(core, model, options) for name, model in models.items()}
    if options.precision == "int8" and not all(map(_has_int8_layers, compiled.values())):
        raise detbench.DetbenchError("OpenVINO runs no layer of the quantised model in int8")
    return detbench.Prepared(
        networks={name: _runner(model) for name, model in compiled.items()},
        provider="OpenVINO CPU",
        threads=max(model.get_property("INFERENCE_NUM_THREADS") for model in compiled.values()),
        exported=store.filled,
    )


def _compile(core: Any, model: Any, options: detbench.RuntimeOptions) -> Any:
    wanted = FLOAT_TYPES[options.precision]  # left alone, it picks bf16 wherever it can
    settings = {
        "INFERENCE_PRECISION_HINT": wanted,
        "INFERENCE_NUM_THREADS": options.threads,
        "ENABLE_HYPER_THREADING": True,  # or it would quietly use fewer threads than asked
        "ENABLE_CPU_PINNING": False,  # pinning would also trap the threads of the other stages
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    compiled = core.compile_model(model, "CPU", settings)
    if (used := compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != wanted:
        raise detbench.DetbenchError(f"OpenVINO fell back from {wanted} to {used}")
    return compiled


def _has_int8_layers(compiled: Any) -> bool:
    layers = compiled.get_runtime_model().get_ops()
    return any(layer.rt_info["runtimePrecision"].astype(str) in ("i8", "u8") for layer in layers)


def _runner(compiled: Any) -> Any:
    request, names = compiled.create_infer_request(), [port.any_name for port in compiled.inputs]

    def run(*inputs: torch.Tensor) -> export.Inputs:
        request.infer(export.as_arrays(names, inputs), share_inputs=True, share_outputs=True)
        # Copies, because the next call overwrites these while a box head's are still in use.
        return tuple(torch.from_numpy(output.data).clone() for output in request.output_tensors)

    first = compiled.inputs[0].partial_shape[0]
    return export.for_any_batch(run, first.get_length() if first.is_static else None)


def _quantise(model: Any, examples: list[export.Inputs], graph: Path) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    names = [port.any_name for port in model.inputs]
    rest = _after_the_convolutions(model)
    attends = any(op.get_type_name() == "MatMul" and _has_no_weights(op) for op in rest)
    # int8 in DETR's transformer costs over 2 AP to save 5% of the time. A ViT has little else.
    has_backbone = sum(op.get_type_name() == "Convolution" for op in model.get_ops()) > 10
    spared = [op.get_friendly_name() for op in rest] if attends and has_backbone else []
    overflow_fix = nncf.OverflowFix.ENABLE if export.int8_overflows() else nncf.OverflowFix.DISABLE
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        quantised = nncf.quantize(
            model,
            nncf.Dataset(examples, partial(export.as_arrays, names)),
            subset_size=len(examples),
            preset=nncf.QuantizationPreset.MIXED,
            model_type=nncf.ModelType.TRANSFORMER if attends and not spared else None,
            ignored_scope=nncf.IgnoredScope(names=spared, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
        )
    ov.save_model(quantised, graph, compress_to_fp16=False)


def _after_the_convolutions(model: Any) -> list[Any]:
    """The operations that feed no convolution."""
    feeding: set[str] = set()
    rest = []
    for op in reversed(model.get_ordered_ops()):
        if op.get_type_name() == "Convolution" or op.get_name() in feeding:
            feeding.update(port.get_node().get_name() for port in op.input_values())
        elif op.get_type_name() not in ("Constant", "Parameter", "Result"):
            rest.append(op)
    return rest


def _has_no_weights(op: Any) -> bool:
    return all(len(port.get_partial_shape()) > 2 for port in op.input_values())
