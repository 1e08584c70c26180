"""A worker's measurements: load a job's detector, run it on the images, and send the results.

A job's rows share one detector and differ only in their recipe (their NMS settings), so the network
runs once for all of them. Results are sent in chunks of a few images. Candidates are the boxes
before NMS.

This module is imported by every worker, so it must not import pandas or scipy.special.
"""

import gc
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from detbench.core import machine
from detbench.core.arrays import Pixels
from detbench.core.corruptions import corrupted
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError, some_of
from detbench.core.gpus import GpuMonitor
from detbench.core.images import photo_size, read_image
from detbench.data.classes import class_key
from detbench.metrics.masks import encode_mask
from detbench.models.detector import Call, StagedDetector, require_detections
from detbench.models.fingerprint import Fingerprint, Fingerprinter
from detbench.models.loader import OWN_NMS, Loader
from detbench.models.registry import Registry
from detbench.runs.store.chunks import BoxChunk, Conditions, Description, TimeChunk
from detbench.runs.store.outcome import Execution
from detbench.runs.workers.clocks import choose_clock, has_nan, load_kernels, shapes_of
from detbench.runs.workers.messages import (
    Described,
    ExtraCalls,
    Job,
    JobChunk,
    Measured,
    Message,
    Progress,
    Refused,
    mostly_over,
)
from detbench.suppression.suppressor import Suppressor

# After its first call, a detector warms up until it reaches either of these two limits.
WARM_UP_CALLS = 3  # CUDA graphs need three calls
# No warm-up call starts after this many seconds. Set by judgement.
WARM_UP_S = 1.0
# The worker reports its progress to the parent about this often. Set by judgement.
REPORT_EVERY_S = 0.5
# Extra calls collect garbage about as often as chunks do. Set by judgement.
CALLS_PER_COLLECTION = 16


@dataclass
class _RowResults:
    """One row's results for the chunk that is being measured."""

    found: list[Detections] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)
    calls: list[list[float]] = field(default_factory=list)
    """For each call: its first image, its image count, each stage's ms, and last the total ms."""
    first_shape_ms: list[float] = field(default_factory=list)
    """The total time of the first call on each new input shape."""


class Benchmark:
    """One loaded detector, with the NMS of each of the job's rows. `send` reaches the parent."""

    def __init__(self, job: Job, send: Callable[[Message], None]) -> None:
        """Load the detector, and refuse the rows that it cannot run."""
        self.job = job
        self.setting = job.setting
        self._send = send
        # Returning freed memory to the system would add page faults to every timed call. The result
        # describes the allocator, and is stored with the times.
        allocator = machine.keep_freed_memory()

        # The load time covers importing the plugins and loading, but not hashing their files.
        started = time.perf_counter()
        registry = Registry(self.setting.plugins)
        importing_s = time.perf_counter() - started
        fingerprint = _verified_fingerprint(job, registry)
        self._gpu = GpuMonitor(self.setting.device)
        started = time.perf_counter()
        self._loaded = Loader(self.setting, fingerprint, job.task, registry).load()
        self.detector = self._loaded.detector
        self.has_exported = self._loaded.has_exported
        """Whether loading had to export the model, rather than find it in the cache."""
        prepared = self._loaded.prepared
        # `prepared` holds the runtime's networks. Its `plans` is a function that returns how many
        # times the runtime has compiled for a new input shape.
        self._count_compilations = prepared.plans if prepared and prepared.plans else lambda: 0
        self.compiles = bool(prepared and prepared.compiles)
        """Whether the runtime compiles the network for each new input shape."""
        self._conditions = Conditions(
            hardware=" + ".join(filter(None, [machine.this_machine().name, job.accelerator])),
            cores=os.cpu_count() or 1,
            allocator=allocator,
            load_s=importing_s + time.perf_counter() - started,
        )

        self._require_common_class()
        self._suppressors = self._runnable_rows()
        suppressors = list(filter(None, self._suppressors.values()))
        recipes = [suppressor.recipe for suppressor in suppressors]
        self._clock = choose_clock(self.detector, suppressors, self.setting.is_untrained)
        self._lowest_score_floor = min(
            (recipe.score_floor for recipe in recipes), default=-math.inf
        )
        # With `--tile`, the detector is a wrapper that runs an inner detector on each tile of an
        # image. The wrapper has no suppressors, so the NMS that runs is the inner one.
        inner = self._loaded.in_each_tile
        self._tile_recipe = inner.recipe if isinstance(inner, StagedDetector) else None
        if self._tile_recipe:
            recipes = [self._tile_recipe]
        self.has_compiled = load_kernels(recipes, has_tiles=inner is not None)
        """Whether an NMS kernel had to be compiled, rather than be found in the cache."""

        self._described: Described | None = None
        self._warm_shapes: set[object] = set()
        self._images_done = 0
        self._reported_at = 0.0
        self._gflops = math.nan
        self._call_seconds: list[float] = []
        self._has_given_up = False

    def compile_all_shapes(self) -> None:
        """Call the detector once for each input shape in the job, to fill the runtime's cache."""
        if not self._suppressors:
            return
        batch = self.setting.batch
        batch_by_sizes = {}
        for chunk in self.job.chunks:
            for start in range(0, len(chunk.paths), batch):
                paths = chunk.paths[start : start + batch]
                batch_by_sizes[tuple(map(photo_size, paths))] = paths
        for paths in batch_by_sizes.values():
            self._send(Progress(text="compiling", may_compile=True))
            self._clock.call([self._read(path) for path in paths])

    def run(self) -> None:
        """Warm up if the job is timed, and then measure and send each chunk in turn."""
        if not self._suppressors:
            return
        if self.job.is_timed:
            self._send(Progress(text="warming up", may_compile=self.compiles))
            self._warm_up()
        gc.freeze()
        gc.disable()  # a collection would land inside some timed call
        for chunk in self.job.chunks:
            measured = self._measure(chunk)
            if chunk is self.job.chunks[-1] and self.job.count_flops_on:
                # This comes last: an exported model's source loads its whole framework.
                flops = self._loaded.source().count_flops(read_image(self.job.count_flops_on))
                self._gflops = flops / 1e9 if flops else math.nan
            if (described := self._describe()) != self._described:
                self._send(described)
                self._described = described
            self._send(measured)
            if self._has_given_up:
                return
            gc.collect()

    def _require_common_class(self) -> None:
        """Raise if a trained detector has none of the dataset's classes."""
        names = [name for name in self.detector.class_names if name]
        scored = {class_key(name) for name in self.job.scored_names}
        if not self.setting.is_untrained and scored.isdisjoint(map(class_key, names)):
            raise DetbenchError(
                f"No class in common: it has {some_of(names, 3)}, while the dataset has "
                f"{some_of(self.job.task.class_names, 3)}. Use --map, or `detbench train`."
            )

    def _runnable_rows(self) -> dict[int, Suppressor | None]:
        """Return the NMS of each row that can run, by number, and refuse the other rows.

        A plain detector does its own NMS, so it can run only the row that asks for that. The value
        for that row is `None`.
        """
        rows: dict[int, Suppressor | None] = {}
        for row in self.job.rows:
            if isinstance(self.detector, StagedDetector):
                try:
                    recipe = row.setting.recipe_for(self.detector.recipe)
                    rows[row.number] = self.detector.suppressor(recipe)
                except DetbenchError as error:
                    self._send(Refused(row.number, "failed", str(error)))
            elif row.setting.nms == self.setting.nms:
                rows[row.number] = None
            else:
                self._send(Refused(row.number, "skipped", OWN_NMS))
        return rows

    def _read(self, path: str) -> Pixels:
        """Read an image, and apply the setting's corruption if it has one."""
        image = read_image(path)
        corruption = self.setting.corruption
        return corrupted(image, corruption) if corruption else image

    def _warm_up(self) -> None:
        """Time the first call on its own, and then make a few untimed calls."""
        images = [self._read(path) for path in self.job.chunks[0].paths[: self.setting.batch]]
        started = time.perf_counter()
        call = self._clock.call(images)
        self._conditions.first_call_ms = 1000 * (time.perf_counter() - started)
        # A call of `predict` exposes no network inputs, so the images give the shapes instead.
        self._warm_shapes.add(shapes_of(call.inputs) or shapes_of(images))
        if torch := sys.modules.get("torch"):  # some libraries reset it during their first call
            torch.set_num_threads(self.setting.threads)
        started = time.perf_counter()
        for _ in range(WARM_UP_CALLS):
            if time.perf_counter() - started < WARM_UP_S:
                self._clock.call(images)

    def _measure(self, chunk: JobChunk) -> Measured:
        """Run the detector on a chunk's images, and return the boxes and times that are wanted.

        If the first chunk's calls are mostly slower than `give_up_ms`, stop and return only times.
        """
        job = self.job
        batch = self.setting.batch
        load_before = machine.Load.now()
        rows = {number: _RowResults() for number in self._suppressors}
        candidates: list[Detections] = []
        transforms: list[list[float]] = []
        for start in range(0, len(chunk.paths), batch):
            paths = chunk.paths[start : start + batch]
            images, call = self._timed_call(paths, chunk.images[start], rows.values())
            self._images_done += len(paths)
            if has_nan(call.outputs):  # decoding would drop such scores without a word
                raise DetbenchError(f"On {Path(paths[0]).name}, the network gave NaN")
            for row, found in zip(rows.values(), call.found, strict=True):
                self._check_and_keep(row, found, images, paths)
            if job.keeps_candidates:
                candidates += [Detections.concatenate([boxes]) for boxes in call.candidates]
                transforms += [list(map(float, transform)) for transform in call.transforms]
            totals = ([record[-1] for record in row.calls] for row in rows.values())
            if chunk is job.chunks[0] and all(mostly_over(ms, job.give_up_ms) for ms in totals):
                self._has_given_up = True
                # A few calls are over too soon to show whether the machine is busy.
                time.sleep(max(0, load_before.seconds + machine.LOAD_WINDOW_S - time.monotonic()))
                break
        if chunk is job.chunks[-1] and job.extra_calls:
            self._time_extra_calls(job.extra_calls, rows.values())

        measured = Measured(chunk.start, {}, {}, None)
        if job.is_timed:
            conditions = replace(
                self._conditions,
                load=machine.Load.now().since(load_before),
                peak_mb=machine.peak_memory_mb(),
                gpu_peak_mb=self._gpu.memory_mb(),
                gpu_flags=self._gpu.flags(),
            )
            measured.times = {
                number: TimeChunk(conditions, row.calls, row.first_shape_ms)
                for number, row in rows.items()
            }
        if self._has_given_up:
            return measured
        if job.keeps_boxes:
            measured.boxes = {
                number: replace(BoxChunk.of(chunk.images, row.found), masks=row.masks)
                for number, row in rows.items()
            }
        if candidates:
            measured.candidates = replace(
                BoxChunk.of(chunk.images, candidates),
                transforms=transforms,
                score_floor=self._lowest_score_floor,
            )
        return measured

    def _check_and_keep(
        self, row: _RowResults, found: list[Detections], images: list[Pixels], paths: list[str]
    ) -> None:
        """Check one call's detections for a row, and keep a copy if the job wants boxes."""
        require_detections(found, paths)
        for path, image, boxes in zip(paths, images, found, strict=True):
            if fault := boxes.fault(len(self.detector.class_names), image.shape[:2]):
                raise DetbenchError(f"On {Path(path).name}, {fault}. Try `detbench plugin check`.")
            if self.job.keeps_boxes:
                row.found.append(Detections.concatenate([boxes]))  # a copy
                row.masks += [] if boxes.masks is None else map(encode_mask, boxes.masks)

    def _timed_call(
        self, paths: list[str], first_image: int, rows: Collection[_RowResults]
    ) -> tuple[list[Pixels], Call]:
        """Read one batch, call the detector on it, and add the call's times to each row.

        The first call on a new input shape is recorded separately and then repeated, so that the
        times are of the steady state. A partial batch is not timed. Return the images and the call.
        For each row, `call.seconds` holds the time of each stage and then the total.
        """
        if time.monotonic() - self._reported_at > min(REPORT_EVERY_S, self.job.timeout / 4):
            self._send(Progress(self._images_done, may_compile=self.compiles))
            self._reported_at = time.monotonic()
        started = time.perf_counter()
        images = [self._read(path) for path in paths]
        compilations_before = self._count_compilations()
        call = self._clock.call(images)
        self._call_seconds.append(time.perf_counter() - started)
        if not self.job.is_timed or len(paths) < self.setting.batch:
            return images, call
        shapes = shapes_of(call.inputs) or shapes_of(images)
        has_compiled = self._count_compilations() > compilations_before
        if has_compiled or shapes not in self._warm_shapes:
            self._warm_shapes.add(shapes)
            for row, seconds in zip(rows, call.seconds, strict=True):
                row.first_shape_ms.append(1000 * seconds[-1])
            for _ in range(WARM_UP_CALLS if has_compiled else 1):
                images = [self._read(path) for path in paths]  # a plugin may write into them
                call = self._clock.call(images)
        for row, seconds in zip(rows, call.seconds, strict=True):
            row.calls.append([first_image, len(paths), *(1000 * stage_s for stage_s in seconds)])
        return images, call

    def _time_extra_calls(self, extra: ExtraCalls, rows: Collection[_RowResults]) -> None:
        """Time as many more calls as the first target that fits its time limit asks for."""
        batch = self.setting.batch
        call_s = statistics.median(self._call_seconds)
        count = next((calls for calls, seconds in extra.targets if calls * call_s <= seconds), 0)
        batches = len(extra.images.paths) // batch
        for number in range(count):
            start = number % batches * batch
            paths = extra.images.paths[start : start + batch]
            self._timed_call(paths, extra.images.images[start], rows)
            if number % CALLS_PER_COLLECTION == 0:
                gc.collect()

    def _describe(self) -> Described:
        """Describe each row as it really runs: its classes, threads, NMS and imports."""
        prepared = self._loaded.prepared
        torch = sys.modules.get("torch")
        threads = self.setting.threads
        if prepared:
            threads = prepared.threads
        elif torch:
            threads = torch.get_num_threads()
        parameters = self.detector.parameters
        execution = Execution(
            hardware=self._conditions.hardware,
            provider=prepared.provider if prepared else "",
            threads=threads,
            size=int(self.detector.input_size or 0) or None,
            parameters=None if parameters is None else int(parameters),
            gflops=self._gflops,
            cannot_export=self._loaded.untiled.cannot_export,
        )
        shared = Description(
            class_names=[str(name) for name in self.detector.class_names],
            execution=execution,
            has_candidates=self._clock.has_candidates,
            imports=self._loaded.imports.update(),
            notes=[*map(str, self.detector.notes), *(prepared.notes() if prepared else ())],
        )
        descriptions = {}
        for number, suppressor in self._suppressors.items():
            recipe = suppressor.recipe if suppressor else self._tile_recipe
            descriptions[number] = replace(shared, execution=replace(execution, recipe=recipe))
        return Described(descriptions)


def _verified_fingerprint(job: Job, registry: Registry) -> Fingerprint:
    """Return the job's fingerprint, after checking that weights and code are as planned.

    A file may have changed since the planning, or may differ on a cluster's machine.
    """
    fingerprint_of = Fingerprinter(registry, job.task)
    for row in job.rows:
        if changed := row.fingerprint.changes(fingerprint_of(row.setting), row.setting.detector):
            raise DetbenchError(f"Changed since the run was planned: {some_of(changed)}")
    return fingerprint_of(job.setting)
