"""What the runtimes that run graphs from files share. Only an export imports torch."""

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

CALIBRATION_ROWS = 64  # of a network that takes a varying number, such as a box head
Examples = Sequence[Sequence[Any]]


class Runner(Protocol):
    """One graph, from arrays to arrays that its next call may overwrite."""

    names: Sequence[str]
    batch: int | None
    provider: str
    threads: int
    plans: int
    """How often it has planned for a shape."""
    compiles: bool
    fallen_back: set[str]
    """The operators that another provider runs."""

    def __call__(self, *inputs: Any) -> Sequence[Any]: ...


class Engine(Protocol):
    """A runtime under some options."""

    version: str

    def reduces_to(self, stored: Stored) -> Stored:
        """What files that are stored so must become. Raises `Unsupported`."""

    def reduce(self, source: Path, examples: Callable[[], Examples], target: Path) -> None: ...

    def suffix(self, stored: Stored) -> str: ...

    def open(self, file: Path, exact: bool = False) -> Runner:
        """With `exact`, it runs in fp32 whatever the options say."""


def export(
    engine: Engine, detector: detbench.StagedDetector, options: detbench.RuntimeOptions
) -> CardDetector | None:
    """The detector as a card and the files that this engine will run; `None` without a card."""
    if not isinstance(detector, CardDetector) or detector.cannot_export:
        return None
    stored, store = _target(engine, detector.card.stored_as, options), Cache(options.cache)
    if not detector.files:
        from detbench_plugins.runtimes.export import exported_with_card

        detector = exported_with_card(detector, options.batch, store)
    card, files = detector.card, detector.networks
    if stored == card.stored_as:
        return detector
    exact = [graph for graph in card.graphs if graph.exact]
    reducible = {name: files[name] for name in files if name not in [g.name for g in exact]}

    def examples() -> Mapping[str, Examples]:
        return record_inputs(detector, {n: engine.open(f, True) for n, f in files.items()}, options)

    kept, graphs = {graph.file: files[graph.name] for graph in exact}, []
    reduced = reduced_files(engine, reducible, stored, examples, options, store)
    for graph in card.graphs:
        if file := reduced.get(graph.name):
            graph = replace(graph, file=graph.name + file.suffix)
            twins = [file, file.with_suffix(".bin")] if file.suffix == ".xml" else [file]
            kept |= {graph.name + twin.suffix: twin for twin in twins}
        graphs.append(graph)
    return CardDetector(replace(card, graphs=tuple(graphs), stored_as=stored), kept)


def prepare(
    engine: Engine, detector: detbench.StagedDetector, options: detbench.RuntimeOptions
) -> detbench.Prepared:
    store = Cache(options.cache)
    if isinstance(detector, CardDetector) and detector.files:
        engine.reduces_to(detector.card.stored_as)
        graphs = [g for g in detector.card.graphs if not g.sums_rows or options.device != "cpu"]
        runners = {g.name: opened(engine, detector.networks[g.name], g.exact) for g in graphs}
        networks: Mapping[str, Any] = runners
    else:  # a plugin without a card: its own stages go on giving and taking torch's tensors
        from detbench_plugins.runtimes.export import on_tensors, onnx_files

        stored = _target(engine, "fp32", options)
        files = onnx_files(detector, options.batch, store)

        def examples() -> Mapping[str, Examples]:
            exact = {name: engine.open(file, True) for name, file in files.items()}
            return record_inputs(detector, exact, options, on_tensors)

        reduced = files
        if stored != "fp32":
            reduced = reduced_files(engine, files, stored, examples, options, store)
        runners = {name: engine.open(file) for name, file in reduced.items()}
        networks = {name: on_tensors(runner) for name, runner in runners.items()}
    first = max(runners.values(), key=lambda runner: runner.compiles)  # an exact one never does
    return detbench.Prepared(
        networks=networks,
        provider=first.provider,
        threads=first.threads,
        exported=store.filled,
        plans=lambda: sum(runner.plans for runner in runners.values()),
        compiles=first.compiles,
        notes=partial(_notes_on, first.provider, list(runners.values())),
    )


def _notes_on(provider: str, runners: Sequence[Runner]) -> list[str]:
    kinds = sorted(set().union(*(runner.fallen_back for runner in runners)))
    return [f"{provider} left some nodes to another: {', '.join(kinds)}."] if kinds else []


def opened(engine: Engine, file: Path, exact: bool) -> Runner:
    try:
        return engine.open(file, exact)
    except (detbench.DetbenchError, MemoryError):
        raise
    except Exception as error:  # each runtime has its own kinds
        cause = " ".join(str(error).split()[:50])
        raise detbench.DetbenchError(
            f"{file}: version {engine.version} of its runtime cannot open it: {cause}"
        ) from None


def _target(engine: Engine, stored: Stored, options: detbench.RuntimeOptions) -> Stored:
    target = engine.reduces_to(stored)
    if target == "int8" != stored and options.calibration is None:
        raise detbench.Unsupported("int8 needs images that are not scored: give --calibration")
    return target


def reduced_files(
    engine: Engine,
    files: Mapping[str, Path],
    stored: Stored,
    examples: Callable[[], Mapping[str, Examples]],
    options: detbench.RuntimeOptions,
    store: Cache,
) -> dict[str, Path]:
    recorded, tag = cache(examples), f"{engine.version}-{stored}"
    if stored == "int8":
        tag += f"-{7 if int8_overflows() else 8}-{options.calibration_key}"

    def reduce(name: str, target: Path) -> None:
        engine.reduce(files[name], lambda: recorded()[name], target)

    return {n: store.get(f"{n}-{tag}{engine.suffix(stored)}", partial(reduce, n)) for n in files}


class _Recorder:
    """A runner that keeps a copy of what it is given."""

    def __init__(self, runner: Runner, batch: int) -> None:
        self._runner, self._most = runner, max(CALIBRATION_ROWS, batch)
        self.seen: list[list[Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        arrays = [on_host(values) for values in inputs]
        rows = np.linspace(0, len(arrays[0]) - 1, self._most).astype(int)
        self.seen.append([a[rows] if len(a) > self._most else a.copy() for a in arrays])
        return self._runner(*inputs)


def record_inputs(
    detector: detbench.StagedDetector,
    runners: Mapping[str, Runner],
    options: detbench.RuntimeOptions,
    adapt: Callable[[Any], Any] = lambda runner: runner,
) -> dict[str, Examples]:
    """What each network is given while the detector predicts on the calibration images."""
    assert options.calibration is not None
    graphs = detector.card.graphs if isinstance(detector, CardDetector) else ()
    exact = {graph.name for graph in graphs if graph.exact}
    recorders = {n: _Recorder(r, options.batch) for n, r in runners.items() if n not in exact}
    in_use = detector.networks
    detector.networks = {name: adapt(runner) for name, runner in {**runners, **recorders}.items()}
    try:
        for image in options.calibration():
            detector.predict([image] * options.batch)
    finally:
        detector.networks = in_use
    return {name: recorder.seen for name, recorder in recorders.items()}


def int8_overflows() -> bool:
    """Full-range weights overflow the multiply-add of x86 processors without VNNI."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and cpu_flags().isdisjoint({"avx512_vnni", "avx_vnni"})
