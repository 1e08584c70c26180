"""OpenVINO on the CPU."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import openvino as ov

import detbench
from detbench.models.card import Stored
from detbench_plugins.runtimes import graphs

FLOAT_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f32", "int8-bf16": "bf16"}


class OpenVino:
    version: str = ov.__version__[:8]

    def __init__(self, options: detbench.RuntimeOptions) -> None:
        if options.device != "cpu":
            raise detbench.Unsupported("OpenVINO runs on the CPU only")
        self._core, self._options = ov.Core(), options

    def reduces_to(self, stored: Stored) -> Stored:
        precision = self._options.precision
        capabilities = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if lacking := [part for part in precision.split("-") if part.upper() not in capabilities]:
            other = "int8" if stored == "int8" else "fp32"
            raise detbench.Unsupported(
                f"This CPU has no {lacking[0]} arithmetic. It can run this in precision {other}"
            )
        if stored == "int8" and not precision.startswith("int8"):
            raise detbench.Unsupported(f"Its file is in int8, so it cannot run in {precision}")
        return "int8" if precision.startswith("int8") else stored

    def suffix(self, stored: Stored) -> str:
        return ".xml"

    def reduce(self, source: Path, examples: Callable[[], graphs.Examples], target: Path) -> None:
        _quantise(self._core.read_model(source), examples(), target)

    def open(self, file: Path, exact: bool = False) -> "Request":
        return Request(
            self._core, file, "fp32" if exact else self._options.precision, self._options
        )


class Request:
    """Compiled for the first shape that it is given, and for any once it is given a second.

    A fixed camera never gives one, and a fixed shape runs about 5% faster.
    """

    provider, plans, compiles = "OpenVINO CPU", 0, False

    def __init__(self, core: Any, file: Path, precision: str, options: detbench.RuntimeOptions):
        self._core, self._file, self._precision = core, file, precision
        self._model, self.threads = core.read_model(file), options.threads
        """As asked for, until a compiled model says what it uses."""
        self.names: Sequence[str] = [port.any_name for port in self._model.inputs]
        first = self._model.inputs[0].partial_shape[0]
        self.batch: int | None = first.get_length() if first.is_static else None
        self.fallen_back: set[str] = set()
        self._request: Any = None
        self._shapes: list[tuple[int, ...]] | None = []

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self._shapes is not None and self._shapes != (shapes := [a.shape for a in inputs]):
            self._shapes = None if self._shapes else shapes
            self._compile()
        self._request.infer(inputs, share_inputs=True, share_outputs=True)
        return [output.data for output in self._request.output_tensors]

    def _compile(self) -> None:
        self._request = None
        model, self._model = self._model or self._core.read_model(self._file), None
        if self._shapes:
            model.reshape(dict(enumerate(map(ov.PartialShape, map(list, self._shapes)))))
        wanted = FLOAT_TYPES[self._precision]  # left alone, it picks bf16 wherever it can
        settings = {
            "INFERENCE_PRECISION_HINT": wanted,
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_HYPER_THREADING": True,  # or it would quietly use fewer threads than asked
            "ENABLE_CPU_PINNING": False,  # pinning would also trap the threads of the other stages
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        try:
            compiled = self._core.compile_model(model, "CPU", settings)
        except RuntimeError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise detbench.DetbenchError(f"OpenVINO cannot compile {self._file}: {cause}") from None
        if (used := compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != wanted:
            raise detbench.DetbenchError(f"OpenVINO fell back from {wanted} to {used}")
        if self._precision.startswith("int8") and not _has_int8_layers(compiled):
            raise detbench.DetbenchError("OpenVINO runs no layer of the quantised model in int8")
        self.threads = compiled.get_property("INFERENCE_NUM_THREADS")
        self._request = compiled.create_infer_request()


def _has_int8_layers(compiled: Any) -> bool:
    layers = [op.rt_info for op in compiled.get_runtime_model().get_ops()]
    heavy = ("Convolution", "FullyConnected", "MatMul")
    kinds = [
        (info["layerType"].astype(str), info["runtimePrecision"].astype(str)) for info in layers
    ]
    return any(layer in heavy and precision in ("i8", "u8") for layer, precision in kinds)


def _quantise(model: Any, examples: graphs.Examples, graph: Path) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    names = [port.any_name for port in model.inputs]
    rest = _after_the_convolutions(model)
    attends = any(op.get_type_name() == "MatMul" and _has_no_weights(op) for op in rest)
    # int8 in DETR's transformer costs over 2 AP to save 5% of the time. A ViT has little else.
    has_backbone = sum(op.get_type_name() == "Convolution" for op in model.get_ops()) > 10
    spared = [op.get_friendly_name() for op in rest] if attends and has_backbone else []
    overflow_fix = nncf.OverflowFix.ENABLE if graphs.int8_overflows() else nncf.OverflowFix.DISABLE
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        quantised = nncf.quantize(
            model,
            nncf.Dataset(examples, lambda example: dict(zip(names, example, strict=True))),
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
