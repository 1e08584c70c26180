"""Run one ONNX file on ONNX Runtime's CPU, CUDA or TensorRT execution provider.

Each class here is a `graphs.Runner`.
"""

import importlib
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import detbench

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
# If one of these operators falls back to the CPU, the timing is not a GPU's.
HEAVY_OPERATORS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}
# Set by judgement: this many of the most recent input shapes keep a session each.
MAX_CUDA_SESSIONS = 4
# Set by judgement: one TensorRT engine covers a range of lengths this wide. It is a multiple of
# every stride.
BUCKET_STEP_PIXELS = 128
# Set by judgement: a shorter axis gets an engine for its exact length. This too suits every stride.
SHORTEST_BUCKETED_PIXELS = 32
Shapes = tuple[tuple[int, ...], ...]


def load_libraries(provider: str) -> None:
    """Load a GPU provider's libraries from NVIDIA's wheels.

    They are not on the loader's path, and torch, which usually loads them, may not be installed.
    """
    if provider not in ort.get_available_providers():
        raise detbench.Unsupported(f"No {provider}: install the onnxruntime-gpu extra")
    ort.preload_dlls()
    if provider == TENSORRT:
        with suppress(ModuleNotFoundError):  # TensorRT may be installed system-wide instead
            importlib.import_module("tensorrt_libs")


class CpuRunner:
    """Runs a graph in one session on the CPU. With `exact`, a subclass stays in fp32."""

    provider = CPU
    compiles = False

    def __init__(self, file: Path, options: detbench.RuntimeOptions, exact: bool) -> None:
        self._file = file
        self._options = options
        self._is_fp32 = exact or options.precision == "fp32"
        self.compilations = 0
        self.fallback_operators: set[str] = set()
        self._session = self._default_session()
        self._input_shapes = {port.name: port.shape for port in self._session.get_inputs()}
        self._output_names = [port.name for port in self._session.get_outputs()]
        self.threads: int = self._session.get_session_options().intra_op_num_threads
        first_axis = self._session.get_inputs()[0].shape[0]
        self.batch: int | None = first_axis if isinstance(first_axis, int) else None

    def _default_session(self) -> Any:
        return self._open_session((CPU, {}))

    def _open_session(self, *providers: tuple[str, dict[str, Any]]) -> Any:
        """Open a session with (name, options) providers, and insist that the first is in use."""
        wanted = providers[0][0]
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = self._options.threads
        settings.log_severity_level = 3  # errors only
        # Threads that spin on after a run would take cores from the stage that follows.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if wanted != CPU:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = ort.InferenceSession(self._file, settings, list(providers))
        session.disable_fallback()
        if (used := session.get_providers()[0]) != wanted:
            raise detbench.DetbenchError(
                f"ONNX Runtime fell back from {wanted} to {used}. Are its libraries installed?"
            )
        return session

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        feed = dict(zip(self._input_shapes, inputs, strict=True))
        outputs: Sequence[Any] = self._session.run(None, feed)
        return outputs


class CudaRunner(CpuRunner):
    """Runs a graph on a GPU. Tensors are bound in place, so they stay there between graphs.

    A session remembers its convolution algorithms only for the last input shape. The most recently
    used shapes therefore get a session each.
    """

    provider = CUDA

    def __init__(self, file: Path, options: detbench.RuntimeOptions, exact: bool) -> None:
        self._device_id = int(options.device.partition(":")[2] or 0)
        self._sessions: dict[object, Any] = {}  # the least recently used comes first
        self._has_convolutions = False
        super().__init__(file, options, exact)

    def _cuda_provider(self) -> tuple[str, dict[str, Any]]:
        # Without TF32, the provider drops every tensor-core kernel, also those for fp16.
        return CUDA, {"device_id": self._device_id, "use_tf32": int(not self._is_fp32)}

    def _default_session(self) -> Any:
        session = self._open_session(self._cuda_provider())
        operators = _operators_by_provider(session).get(CUDA, ())
        self._has_convolutions = any("Conv" in operator for operator in operators)
        return session

    def _session_for(self, shapes: Shapes) -> Any:
        """Return the session for these input shapes. A new shape may take over the oldest one."""
        if not self._has_convolutions:
            return self._session
        if shapes in self._sessions:
            session = self._sessions.pop(shapes)
        else:
            self.compilations += 1
            if len(self._sessions) == MAX_CUDA_SESSIONS:
                session = self._sessions.pop(next(iter(self._sessions)))
            else:
                session = self._default_session() if self._sessions else self._session
        self._sessions[shapes] = session
        return session

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        """Run on NumPy arrays, `OrtValue`s or CUDA torch tensors. Return `OrtValue`s on the GPU."""
        session = self._session_for(tuple(map(_shape_of, inputs)))
        binding = session.io_binding()
        device = "cuda", self._device_id
        for name, values in zip(self._input_shapes, inputs, strict=True):
            if isinstance(values, np.ndarray):
                binding.bind_cpu_input(name, values)
            elif isinstance(values, ort.OrtValue):
                binding.bind_ortvalue_input(name, values)
            else:
                dtype = np.dtype(str(values.dtype).removeprefix("torch."))
                binding.bind_input(name, *device, dtype, tuple(values.shape), values.data_ptr())
        for name in self._output_names:
            binding.bind_output(name, *device)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        outputs: Sequence[Any] = binding.get_outputs()
        return outputs


class TensorRtRunner(CudaRunner):
    """Runs a graph with TensorRT, building one engine for each bucket of input shapes.

    The buckets are fixed, so an engine never depends on which images ran before.
    """

    provider = TENSORRT
    compiles = True

    def _default_session(self) -> Any:
        return self._open_session((CPU, {}))  # only to read the graph's inputs and outputs

    def _session_for(self, shapes: Shapes) -> Any:
        """Return the session whose engine covers these input shapes, building it if need be."""
        profile = tuple(
            (name, tuple(map(_bucket, declared, shape)))
            for (name, declared), shape in zip(self._input_shapes.items(), shapes, strict=True)
            if not all(isinstance(length, int) for length in declared)
        )
        if profile not in self._sessions:
            self.compilations += 1
            self._session = None  # frees the CPU session
            self._sessions[profile] = self._build_engine(profile)
        return self._sessions[profile]

    def _build_engine(self, profile: Sequence[tuple[str, Sequence[tuple[int, int]]]]) -> Any:
        """Open a TensorRT session, with its engine cached on disk.

        `profile` pairs each dynamic input's name with the (minimum, maximum) length of its axes.
        """
        cache = self._options.cache / f"tensorrt-{_tensorrt_version()}-{self._options.precision}"
        max_lengths = "-".join(str(maximum) for _, axes in profile for _, maximum in axes)
        engine_folder = cache / f"{self._file.stem}-{max_lengths}"
        engine_folder.mkdir(parents=True, exist_ok=True)
        settings = {
            "device_id": self._device_id,
            "trt_fp16_enable": not self._is_fp32,
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(engine_folder),
            "trt_timing_cache_enable": True,
            "trt_timing_cache_path": str(cache),
        }
        if profile:
            for bound, end in ("min", 0), ("opt", 1), ("max", 1):
                settings[f"trt_profile_{bound}_shapes"] = ",".join(  # such as image:1x3x512x640
                    f"{name}:{'x'.join(str(axis[end]) for axis in axes)}" for name, axes in profile
                )
        session = self._open_session((TENSORRT, settings), self._cuda_provider())
        operators = _operators_by_provider(session)
        if not operators.pop(TENSORRT, None):
            raise detbench.DetbenchError(f"TensorRT takes no node of {self._file.name}")
        self.fallback_operators.update(*operators.values())
        return session


def _operators_by_provider(session: Any) -> dict[str, set[str]]:
    """Return the operator types that each provider really runs. Refuse heavy ones on the CPU."""
    operators: dict[str, set[str]] = {}
    for part in session.get_provider_graph_assignment_info():
        operators.setdefault(part.ep_name, set()).update(node.op_type for node in part.get_nodes())
    if heavy := operators.get(CPU, set()) & HEAVY_OPERATORS:
        raise detbench.DetbenchError(f"ONNX Runtime fell back to the CPU for {min(heavy)}")
    return operators


def _bucket(declared: object, length: int) -> tuple[int, int]:
    """Return the range of lengths that an engine takes along an axis that now has `length`.

    `declared` is the axis in the file: an int if it is fixed, and otherwise a name.
    """
    if isinstance(declared, int) or length < SHORTEST_BUCKETED_PIXELS:
        return length, length
    maximum = -(-length // BUCKET_STEP_PIXELS) * BUCKET_STEP_PIXELS
    return max(SHORTEST_BUCKETED_PIXELS, maximum - BUCKET_STEP_PIXELS), maximum


def _shape_of(values: Any) -> tuple[int, ...]:
    return tuple(values.shape() if isinstance(values, ort.OrtValue) else values.shape)


def _tensorrt_version() -> str:
    """Return the version that names the engine cache, since no other can read its engines."""
    try:
        return version("tensorrt")
    except PackageNotFoundError:
        return str(ort.__version__)
