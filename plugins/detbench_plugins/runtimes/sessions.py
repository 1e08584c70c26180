"""One graph under each of ONNX Runtime's providers."""

import importlib
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import detbench

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
HEAVY = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}
SHAPES_KEPT = 4
BUCKET, SHORTEST = 128, 32  # of a side; both suit every stride
Shapes = tuple[tuple[int, ...], ...]


def load_libraries(provider: str) -> None:
    """Those from NVIDIA's wheels are off the loader's path, and no torch is here to load them."""
    if provider not in ort.get_available_providers():
        raise detbench.Unsupported(f"No {provider}: install the onnxruntime-gpu extra")
    ort.preload_dlls()
    if provider == TENSORRT:
        with suppress(ModuleNotFoundError):  # it may be the system's
            importlib.import_module("tensorrt_libs")


class OnCpu:
    provider, compiles = CPU, False

    def __init__(self, file: Path, options: detbench.RuntimeOptions, exact: bool) -> None:
        self._file, self._options, self.plans = file, options, 0
        self._is_fp32 = exact or options.precision == "fp32"
        self.fallen_back: set[str] = set()
        self._session = self._first_session()
        self._ports = {port.name: port.shape for port in self._session.get_inputs()}
        self._outputs = [port.name for port in self._session.get_outputs()]
        self.threads: int = self._session.get_session_options().intra_op_num_threads
        self.names: Sequence[str] = list(self._ports)
        first = self._ports[self.names[0]][0]
        self.batch: int | None = first if isinstance(first, int) else None

    def _first_session(self) -> Any:
        return self._opened((CPU, {}))

    def _opened(self, *providers: tuple[str, dict[str, Any]]) -> Any:
        settings, wanted = ort.SessionOptions(), providers[0][0]
        settings.intra_op_num_threads, settings.log_severity_level = self._options.threads, 3
        # Threads that spin on after a run would take cores from the stage that follows.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if wanted != CPU:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = ort.InferenceSession(self._file, settings, list(providers))
        session.disable_fallback()
        if (first := session.get_providers()[0]) != wanted:
            raise detbench.DetbenchError(
                f"ONNX Runtime fell back from {wanted} to {first}. Are its libraries installed?"
            )
        return session

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        outputs: Sequence[Any] = self._session.run(None, dict(zip(self.names, inputs, strict=True)))
        return outputs


class OnCuda(OnCpu):
    """Tensors are bound in place, so between graphs nothing passes through the host.

    A session keeps its convolutions' plans for the last shape alone, so a few shapes get their own.
    """

    provider = CUDA

    def __init__(self, file: Path, options: detbench.RuntimeOptions, exact: bool) -> None:
        self._place = "cuda", int(options.device.partition(":")[2] or 0)
        self._sessions: dict[object, Any] = {}  # the one that was used longest ago comes first
        self._convolves = False
        super().__init__(file, options, exact)

    def _on_cuda(self) -> tuple[str, dict[str, Any]]:
        # Without TF32 it drops every tensor-core kernel, also those for fp16.
        return CUDA, {"device_id": self._place[1], "use_tf32": int(not self._is_fp32)}

    def _first_session(self) -> Any:
        session = self._opened(self._on_cuda())
        self._convolves = any("Conv" in kind for kind in self._placed(session).get(CUDA, ()))
        return session

    def _placed(self, session: Any) -> dict[str, set[str]]:
        """Each provider's operators. Being registered does not mean that it runs any."""
        placed: dict[str, set[str]] = {}
        for part in session.get_provider_graph_assignment_info():
            placed.setdefault(part.ep_name, set()).update(n.op_type for n in part.get_nodes())
        if heavy := placed.get(CPU, set()) & HEAVY:
            raise detbench.DetbenchError(f"ONNX Runtime fell back to the CPU for {min(heavy)}")
        return placed

    def _session_for(self, shapes: Shapes) -> Any:
        if not self._convolves:
            return self._session
        if shapes not in self._sessions:
            self.plans += 1
            if len(self._sessions) == SHAPES_KEPT:
                self._sessions[shapes] = self._sessions.pop(next(iter(self._sessions)))
            else:
                self._sessions[shapes] = self._first_session() if self._sessions else self._session
        self._sessions[shapes] = self._sessions.pop(shapes)
        return self._sessions[shapes]

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        session = self._session_for(tuple(map(_shape_of, inputs)))
        binding = session.io_binding()
        for name, values in zip(self.names, inputs, strict=True):
            if isinstance(values, np.ndarray):
                binding.bind_cpu_input(name, values)
            elif isinstance(values, ort.OrtValue):
                binding.bind_ortvalue_input(name, values)
            else:
                kind = np.dtype(str(values.dtype).removeprefix("torch."))
                binding.bind_input(name, *self._place, kind, tuple(values.shape), values.data_ptr())
        for name in self._outputs:
            binding.bind_output(name, *self._place)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        outputs: Sequence[Any] = binding.get_outputs()
        return outputs


class OnTensorRt(OnCuda):
    """An engine for each bucket of shapes, so that none depends on what has run before."""

    provider, compiles = TENSORRT, True

    def _first_session(self) -> Any:
        return self._opened((CPU, {}))  # only to read the graph's ports

    def _session_for(self, shapes: Shapes) -> Any:
        ranges = tuple(
            (name, tuple(_bucket(*axis) for axis in zip(port, shape, strict=True)))
            for (name, port), shape in zip(self._ports.items(), shapes, strict=True)
            if not all(isinstance(length, int) for length in port)
        )
        if ranges not in self._sessions:
            self.plans, self._session = self.plans + 1, None
            self._sessions[ranges] = self._engine(ranges)
        return self._sessions[ranges]

    def _engine(self, ranges: Sequence[tuple[str, Sequence[tuple[int, int]]]]) -> Any:
        least, most = (
            ",".join(f"{name}:{'x'.join(str(axis[end]) for axis in axes)}" for name, axes in ranges)
            for end in (0, 1)
        )
        shapes = "-".join(str(axis[1]) for _, axes in ranges for axis in axes)
        kept = self._options.cache / f"tensorrt-{_tensorrt_version()}-{self._options.precision}"
        (folder := kept / f"{self._file.stem}-{shapes}").mkdir(parents=True, exist_ok=True)
        settings = {
            "device_id": self._place[1],
            "trt_fp16_enable": not self._is_fp32,
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(folder),
            "trt_timing_cache_enable": True,
            "trt_timing_cache_path": str(kept),
        }
        if ranges:
            ends = {"min": least, "opt": most, "max": most}
            settings |= {f"trt_profile_{end}_shapes": text for end, text in ends.items()}
        session = self._opened((TENSORRT, settings), self._on_cuda())
        placed = self._placed(session)
        if not placed.pop(TENSORRT, None):
            raise detbench.DetbenchError(f"TensorRT takes no node of {self._file.name}")
        self.fallen_back.update(*placed.values())
        return session


def _bucket(declared: object, length: int) -> tuple[int, int]:
    """The range that an engine takes along one axis."""
    if isinstance(declared, int) or length < SHORTEST:
        return length, length
    most = -(-length // BUCKET) * BUCKET
    return max(SHORTEST, most - BUCKET), most


def _shape_of(values: Any) -> tuple[int, ...]:
    return tuple(values.shape() if isinstance(values, ort.OrtValue) else values.shape)


def _tensorrt_version() -> str:
    """Another version cannot read an engine."""
    try:
        return version("tensorrt")
    except PackageNotFoundError:
        return str(ort.__version__)
