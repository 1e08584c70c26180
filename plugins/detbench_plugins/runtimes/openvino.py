"""The `openvino` runtime, on the CPU, with int8 quantisation by NNCF."""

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
from detbench_plugins.runtimes.graphs import CalibrationInputs, int8_overflows

# For each precision, OpenVINO's name for the type of the layers that are not quantised.
FLOAT_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f32", "int8-bf16": "bf16"}
HEAVY_LAYERS = ("Convolution", "FullyConnected", "MatMul")
MAX_STEM_CONVOLUTIONS = 10  # Set by judgement: a model with more has a convolutional backbone.


class OpenVino:
    """A `graphs.Engine` on OpenVINO. It reads ONNX files and OpenVINO's own."""

    version: str = ov.__version__[:8]
    converted_suffix = ".xml"

    def __init__(self, options: detbench.RuntimeOptions) -> None:
        if options.device != "cpu":
            raise detbench.Unsupported("OpenVINO runs on the CPU only")
        self._core = ov.Core()
        self._options = options

    def file_precision(self, stored: Stored) -> Stored:
        """Return the precision that the files need. Only int8 needs files of its own."""
        precision = self._options.precision
        capabilities = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if lacking := [part for part in precision.split("-") if part.upper() not in capabilities]:
            other = "int8" if stored == "int8" else "fp32"
            raise detbench.Unsupported(
                f"This CPU has no {lacking[0]} arithmetic. It can run this in precision {other}"
            )
        if precision.startswith("int8"):
            return "int8"
        if stored == "int8":
            raise detbench.Unsupported(f"Its file is in int8, so it cannot run in {precision}")
        return stored

    def convert(self, source: Path, inputs: Callable[[], CalibrationInputs], target: Path) -> None:
        _quantise(self._core.read_model(source), inputs(), target)

    def open(self, file: Path, exact: bool = False) -> "OpenVinoRunner":
        precision = "fp32" if exact else self._options.precision
        return OpenVinoRunner(self._core, file, precision, self._options.threads)


class OpenVinoRunner:
    """A `graphs.Runner`. It compiles for its first input shape, and for any once it sees a second.

    A fixed camera never gives a second shape, and a fixed shape runs about 5% faster.
    """

    provider = "OpenVINO CPU"
    compilations = 0
    compiles = False

    def __init__(self, core: Any, file: Path, precision: str, threads: int) -> None:
        self._core = core
        self._file = file
        self._precision = precision
        self._model = core.read_model(file)
        self.threads = threads  # as asked for, until a compiled model says what it uses
        first_axis = self._model.inputs[0].partial_shape[0]
        self.batch: int | None = first_axis.get_length() if first_axis.is_static else None
        self.fallback_operators: set[str] = set()
        self._request: Any = None
        # Empty before the first call, and `None` once the model is compiled for any shape.
        self._fixed_shapes: list[tuple[int, ...]] | None = []

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self._fixed_shapes is not None:
            shapes = [array.shape for array in inputs]
            if shapes != self._fixed_shapes:
                self._fixed_shapes = None if self._fixed_shapes else shapes
                self._compile()
        self._request.infer(inputs, share_inputs=True, share_outputs=True)
        return [output.data for output in self._request.output_tensors]

    def _compile(self) -> None:
        """Compile the model, and check that OpenVINO uses the precision that was asked for."""
        self._request = None  # frees the previous compilation first
        model = self._model or self._core.read_model(self._file)
        self._model = None  # reshaping changes it, so a second compilation reads the file again
        if self._fixed_shapes:
            shapes = [ov.PartialShape(list(shape)) for shape in self._fixed_shapes]
            model.reshape(dict(enumerate(shapes)))
        wanted = FLOAT_TYPES[self._precision]  # left alone, OpenVINO picks bf16 wherever it can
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
    return any(
        op.rt_info["layerType"].astype(str) in HEAVY_LAYERS
        and op.rt_info["runtimePrecision"].astype(str) in ("i8", "u8")
        for op in compiled.get_runtime_model().get_ops()
    )


def _quantise(model: Any, calls: CalibrationInputs, target: Path) -> None:
    """Write a model in int8, by post-training quantisation.

    A transformer that follows a convolutional backbone stays in floating point: int8 in DETR's
    costs over 2 AP to save 5% of the time. A ViT has little else, so it is quantised as a whole.
    """
    import nncf

    nncf.set_log_level(logging.ERROR)
    names = [port.any_name for port in model.inputs]
    tail = _after_the_convolutions(model)
    has_attention = any(map(_is_attention_product, tail))
    convolution_count = sum(op.get_type_name() == "Convolution" for op in model.get_ops())
    skips_tail = has_attention and convolution_count > MAX_STEM_CONVOLUTIONS
    skipped = [op.get_friendly_name() for op in tail] if skips_tail else []
    overflow_fix = nncf.OverflowFix.ENABLE if int8_overflows() else nncf.OverflowFix.DISABLE
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        quantised = nncf.quantize(
            model,
            nncf.Dataset(calls, lambda inputs: dict(zip(names, inputs, strict=True))),
            subset_size=len(calls),
            preset=nncf.QuantizationPreset.MIXED,
            model_type=nncf.ModelType.TRANSFORMER if has_attention and not skips_tail else None,
            ignored_scope=nncf.IgnoredScope(names=skipped, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
        )
    ov.save_model(quantised, target, compress_to_fp16=False)


def _after_the_convolutions(model: Any) -> list[Any]:
    """Return the operations whose results reach no convolution."""
    feeds_a_convolution: set[str] = set()
    tail = []
    for op in reversed(model.get_ordered_ops()):
        if op.get_type_name() == "Convolution" or op.get_name() in feeds_a_convolution:
            feeds_a_convolution.update(port.get_node().get_name() for port in op.input_values())
        elif op.get_type_name() not in ("Constant", "Parameter", "Result"):
            tail.append(op)
    return tail


def _is_attention_product(op: Any) -> bool:
    """Return whether an operation multiplies two activations. Weights would have only two axes."""
    return op.get_type_name() == "MatMul" and all(
        len(port.get_partial_shape()) > 2 for port in op.input_values()
    )
