"""The steps that ONNX Runtime, TensorRT and OpenVINO share: export, convert and open the files.

A graph is one network as a file. An engine is a runtime with its options, and a runner is a graph
that an engine has opened. An exact graph must run in fp32, whatever precision was asked for. torch
is imported only when something has to be exported.
"""

import platform
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace

import detbench
from detbench.models.card import Stored
from detbench_plugins.cpu import cpu_flags
from detbench_plugins.portable.decoding import on_host
from detbench_plugins.portable.detector import CardDetector
from detbench_plugins.runtimes.cache import Cache

# Set by judgement: the rows kept per call where their number varies, as in a box head.
CALIBRATION_ROWS = 64
CalibrationInputs = Sequence[Sequence[Any]]
"""The input arrays of each call of one graph."""


class Runner(Protocol):
    """An opened graph. It maps arrays to arrays, which its next call may overwrite."""

    batch: int | None
    """The length of the first input's first axis, if the file fixes it."""
    provider: str
    threads: int
    compilations: int
    """How many times it has compiled for a new input shape."""
    compiles: bool
    """Whether those compilations are stored in a cache on disk."""
    fallback_operators: set[str]
    """The types of operator that another provider runs."""

    def __call__(self, *inputs: Any) -> Sequence[Any]: ...


class Engine(Protocol):
    """A runtime with its device, precision and threads."""

    version: str
    converted_suffix: str
    """The suffix of the files that `convert` writes."""

    def file_precision(self, stored: Stored) -> Stored:
        """Return the precision that files in `stored` must be given, or raise `Unsupported`."""

    def convert(self, source: Path, inputs: Callable[[], CalibrationInputs], target: Path) -> None:
        """Write a graph in the lower precision. `inputs` is called only to calibrate int8."""

    def open(self, file: Path, exact: bool = False) -> Runner:
        """Open a graph. With `exact`, it runs in fp32 whatever the options say."""


def export(
    engine: Engine, detector: detbench.StagedDetector, options: detbench.RuntimeOptions
) -> CardDetector | None:
    """Return the detector as a card and the files that this engine will run.

    Return `None` if no card describes it fully. `prepare` then exports its networks alone.
    """
    if not isinstance(detector, CardDetector) or detector.cannot_export:
        return None
    precision = _file_precision(engine, detector.card.stored_as, options)
    store = Cache(options.cache)
    if not detector.files:
        from detbench_plugins.runtimes.export import export_networks

        files = export_networks(detector, options.batch, store)
        detector = _with_files(detector, files, batch=options.batch)
    if precision == detector.card.stored_as:
        return detector
    files = _converted(engine, detector, detector.networks, precision, options, store)
    return _with_files(detector, files, stored_as=precision)


def _with_files(detector: CardDetector, files: Mapping[str, Path], **changes: Any) -> CardDetector:
    """Return a detector whose graphs are these files, with `changes` made to its card."""
    graphs = []
    bundled = {}
    for graph in detector.card.graphs:
        file = files[graph.name]
        is_new = file != detector.files.get(graph.file)
        graphs.append(replace(graph, file=graph.name + file.suffix) if is_new else graph)
        bundled[graphs[-1].file] = file
        if is_new and file.suffix == ".xml":  # OpenVINO keeps the weights in a second file
            bundled[f"{graph.name}.bin"] = file.with_suffix(".bin")
    return CardDetector(replace(detector.card, graphs=tuple(graphs), **changes), bundled)


def prepare(
    engine: Engine, detector: detbench.StagedDetector, options: detbench.RuntimeOptions
) -> detbench.Prepared:
    """Open each of the detector's networks with this engine, as replacements for them."""
    store = Cache(options.cache)
    if isinstance(detector, CardDetector) and detector.files:
        engine.file_precision(detector.card.stored_as)  # refuses a precision that cannot work
        runners = {
            graph.name: _open(engine, detector.networks[graph.name], graph.exact)
            for graph in detector.card.graphs
            if not graph.sums_rows or options.device != "cpu"  # on a CPU, our own kernel sums rows
        }
        networks: Mapping[str, Any] = runners
    else:  # the detector's own stages stay in use, and go on passing torch tensors
        from detbench_plugins.runtimes.export import export_networks, on_tensors

        precision = _file_precision(engine, "fp32", options)
        files = export_networks(detector, options.batch, store)
        if precision != "fp32":
            files = _converted(engine, detector, files, precision, options, store, on_tensors)
        runners = {name: _open(engine, file, False) for name, file in files.items()}
        networks = {name: on_tensors(runner) for name, runner in runners.items()}
    # Under TensorRT the exact graphs run on CUDA and never compile, so another one is described.
    main = max(runners.values(), key=lambda runner: runner.compiles)
    return detbench.Prepared(
        networks=networks,
        provider=main.provider,
        threads=main.threads,
        exported=store.has_written,
        plans=lambda: sum(runner.compilations for runner in runners.values()),
        compiles=main.compiles,
        notes=partial(_fallback_notes, main.provider, list(runners.values())),
    )


def _fallback_notes(provider: str, runners: Sequence[Runner]) -> list[str]:
    kinds = sorted({kind for runner in runners for kind in runner.fallback_operators})
    return [f"{provider} left some nodes to another: {', '.join(kinds)}."] if kinds else []


def _open(engine: Engine, file: Path, exact: bool) -> Runner:
    """Open a graph, and turn the runtime's own errors into one that names the file."""
    try:
        return engine.open(file, exact)
    except (detbench.DetbenchError, MemoryError):
        raise
    except Exception as error:  # each runtime has its own exception types
        cause = " ".join(str(error).split()[:50])
        raise detbench.DetbenchError(
            f"{file}: version {engine.version} of its runtime cannot open it: {cause}"
        ) from None


def _file_precision(engine: Engine, stored: Stored, options: detbench.RuntimeOptions) -> Stored:
    """Return the precision that the files need, and refuse int8 without calibration images."""
    precision = engine.file_precision(stored)
    if precision == "int8" and stored != "int8" and options.calibration is None:
        raise detbench.Unsupported("int8 needs images that are not scored: give --calibration")
    return precision


def _converted(
    engine: Engine,
    detector: detbench.StagedDetector,
    files: Mapping[str, Path],
    precision: Stored,
    options: detbench.RuntimeOptions,
    store: Cache,
    wrap: Callable[[Any], Any] = lambda runner: runner,
) -> dict[str, Path]:
    """Return the files by network name, converted to `precision` unless a graph is exact.

    `wrap` adapts a runner to what the detector passes its networks. It is needed to calibrate int8.
    """
    graphs = detector.card.graphs if isinstance(detector, CardDetector) else ()
    exact = {graph.name for graph in graphs if graph.exact}
    names = [name for name in files if name not in exact]

    @cache
    def calibration_inputs() -> dict[str, CalibrationInputs]:
        """Predict on the calibration images in fp32, and record what each network is given."""
        assert options.calibration is not None
        runners = {name: engine.open(file, True) for name, file in files.items()}
        recorders = {name: _Recorder(runners[name], options.batch) for name in names}
        own_networks = detector.networks
        detector.networks = {name: wrap(recorders.get(name, runners[name])) for name in files}
        try:
            for image in options.calibration():
                detector.predict([image] * options.batch)
        finally:
            detector.networks = own_networks
        return {name: recorder.calls for name, recorder in recorders.items()}

    def convert(name: str, target: Path) -> None:
        engine.convert(files[name], lambda: calibration_inputs()[name], target)

    tag = f"{engine.version}-{precision}"
    if precision == "int8":
        weight_bits = 7 if int8_overflows() else 8
        tag += f"-{weight_bits}-{options.calibration_key}"
    converted = dict(files)
    for name in names:
        file_name = f"{name}-{tag}{engine.converted_suffix}"
        converted[name] = store.get(file_name, partial(convert, name))
    return converted


class _Recorder:
    """Wraps a runner, and keeps a copy of each call's inputs, thinned evenly if they are long."""

    def __init__(self, runner: Runner, images_per_call: int) -> None:
        self._runner = runner
        self._max_rows = max(CALIBRATION_ROWS, images_per_call)
        self.batch = runner.batch
        self.calls: list[list[Any]] = []

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        arrays = [on_host(values) for values in inputs]
        rows = np.linspace(0, len(arrays[0]) - 1, self._max_rows).astype(int)
        self.calls.append([a[rows] if len(a) > self._max_rows else a.copy() for a in arrays])
        return self._runner(*inputs)


def int8_overflows() -> bool:
    """Return whether full-range int8 weights would overflow, as on x86 processors without VNNI."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and cpu_flags().isdisjoint({"avx512_vnni", "avx_vnni"})
