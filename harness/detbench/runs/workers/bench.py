"""What a worker does: load a job's detector, run it on the images, and hand over chunks."""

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
    JobRow,
    Measured,
    Message,
    Progress,
    Refused,
    mostly_over,
)
from detbench.suppression.suppressor import Suppressor

WARM_CALLS, WARM_S = 3, 1.0  # after the first call: whichever is reached first
REPORT_EVERY_S = 0.5
CALLS_PER_COLLECTION = 16


@dataclass
class Gathered:
    """One row's share of a chunk, while it is being filled."""

    found: list[Detections] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)
    calls: list[list[float]] = field(default_factory=list)
    first_shape_ms: list[float] = field(default_factory=list)


class Bench:
    """One loaded detector, with a recipe for each of the job's rows."""

    def __init__(self, job: Job, tell: Callable[[Message], None]) -> None:
        self.job, self.setting, self._tell = job, job.setting, tell
        allocator, started = machine.keep_freed_memory(), time.perf_counter()
        registry = Registry(self.setting.plugins)
        importing_s = time.perf_counter() - started
        fingerprint = _verified_fingerprint(job, registry)
        self._gpu, started = GpuMonitor(self.setting.device), time.perf_counter()
        self._loaded = Loader(self.setting, fingerprint, job.task, registry).load()
        self.detector, prepared = self._loaded.detector, self._loaded.prepared
        self._plans = prepared.plans if prepared and prepared.plans else lambda: 0
        self.compiles = bool(prepared and prepared.compiles)
        self._conditions = Conditions(
            hardware=" + ".join(filter(None, [machine.this_machine().name, job.accelerator])),
            cores=os.cpu_count() or 1,
            allocator=allocator,
            load_s=importing_s + time.perf_counter() - started,
        )
        self._require_common_class()
        self._suppressors = self._runnable_rows()
        ready = [suppressor for suppressor in self._suppressors.values() if suppressor]
        self._clock = choose_clock(self.detector, ready, self.setting.is_untrained)
        self._lowest_floor = min((s.recipe.score_floor for s in ready), default=-math.inf)
        inner = self._loaded.in_each_tile
        self._tile_recipe = inner.recipe if isinstance(inner, StagedDetector) else None
        recipes = [self._tile_recipe] if self._tile_recipe else [s.recipe for s in ready]
        self.has_compiled = load_kernels(recipes, has_tiles=inner is not None)
        self._described: Described | None = None
        self._warm_shapes: set[object] = set()
        self._images_done, self._reported_at, self._gflops = 0, 0.0, math.nan
        self._call_seconds: list[float] = []
        self._has_given_up = False

    @property
    def has_exported(self) -> bool:
        return self._loaded.has_exported

    def rehearse(self) -> None:
        """Have the runtime compile for every shape of call that the job will make."""
        batch, calls = self.setting.batch, {}
        for chunk in self.job.chunks:
            for paths in (chunk.paths[at : at + batch] for at in range(0, len(chunk.paths), batch)):
                calls[tuple(map(photo_size, paths))] = paths
        for paths in calls.values() if self._suppressors else ():
            self._tell(Progress(text="compiling", may_compile=True))
            self._clock.call([self._read(path) for path in paths])

    def run(self) -> None:
        if not self._suppressors:
            return
        if self.job.is_timed:
            self._tell(Progress(text="warming up", may_compile=self.compiles))
            self._warm_up()
        gc.freeze()
        gc.disable()  # a collection would land inside some timed call
        for chunk in self.job.chunks:
            measured = self._measure(chunk)
            if chunk is self.job.chunks[-1] and self.job.count_flops_on:
                # Only now, since an export's source brings its framework along.
                flops = self._loaded.source().count_flops(read_image(self.job.count_flops_on))
                self._gflops = flops / 1e9 if flops else math.nan
            if (described := self._describe()) != self._described:
                self._tell(described)
                self._described = described
            self._tell(measured)
            if self._has_given_up:
                return
            gc.collect()

    def _require_common_class(self) -> None:
        names = [name for name in self.detector.class_names if name]
        scored = {class_key(name) for name in self.job.scored_names}
        if not self.setting.is_untrained and scored.isdisjoint(map(class_key, names)):
            raise DetbenchError(
                f"No class in common: it has {some_of(names, 3)}, while the dataset has "
                f"{some_of(self.job.task.class_names, 3)}. Use --map, or `detbench train`."
            )

    def _runnable_rows(self) -> dict[int, Suppressor | None]:
        """Each row's recipe, made ready; `None` for a plain detector's. The rest are refused."""
        rows: dict[int, Suppressor | None] = {}
        for row in self.job.rows:
            if (
                not isinstance(self.detector, StagedDetector)
                and row.setting.nms != self.setting.nms
            ):
                self._tell(Refused(row.number, "skipped", OWN_NMS))
                continue
            try:
                rows[row.number] = self._suppressor(row)
            except DetbenchError as error:
                self._tell(Refused(row.number, "failed", str(error)))
        return rows

    def _suppressor(self, row: JobRow) -> Suppressor | None:
        if isinstance(self.detector, StagedDetector):
            return self.detector.suppressor(row.setting.recipe_for(self.detector.recipe))
        return None

    def _read(self, path: str) -> Pixels:
        image, corruption = read_image(path), self.setting.corruption
        return corrupted(image, corruption) if corruption else image

    def _warm_up(self) -> None:
        images = [self._read(path) for path in self.job.chunks[0].paths[: self.setting.batch]]
        started = time.perf_counter()
        call = self._clock.call(images)
        self._conditions.first_call_ms = 1000 * (time.perf_counter() - started)
        self._warm_shapes.add(shapes_of(call.inputs) or shapes_of(images))
        if torch := sys.modules.get("torch"):  # some libraries reset it during their first call
            torch.set_num_threads(self.setting.threads)
        started = time.perf_counter()
        for _ in range(WARM_CALLS):
            if time.perf_counter() - started < WARM_S:
                self._clock.call(images)

    def _measure(self, chunk: JobChunk) -> Measured:
        job, batch, load_before = self.job, self.setting.batch, machine.Load.now()
        rows = {number: Gathered() for number in self._suppressors}
        candidates: list[Detections] = []
        transforms: list[list[float]] = []
        for start in range(0, len(chunk.paths), batch):
            paths = chunk.paths[start : start + batch]
            images, call = self._timed_call(paths, chunk.images[start], rows.values())
            self._images_done += len(paths)
            if has_nan(call.outputs):  # decoding would drop such scores without a word
                raise DetbenchError(f"On {Path(paths[0]).name}, the network gave NaN")
            for row, found in zip(rows.values(), call.found, strict=True):
                self._gather(row, found, images, paths)
            if job.keeps_candidates:
                candidates += [Detections.concatenate([boxes]) for boxes in call.candidates]
                transforms += [list(map(float, transform)) for transform in call.transforms]
            totals = ([call[-1] for call in row.calls] for row in rows.values())
            if chunk is job.chunks[0] and all(mostly_over(ms, job.give_up_ms) for ms in totals):
                self._has_given_up = True
                # A few calls are over too soon to show whether the machine is busy.
                time.sleep(max(0, load_before.seconds + machine.LOAD_WINDOW_S - time.monotonic()))
                break
        if chunk is job.chunks[-1] and job.extra_calls:
            self._time_more(job.extra_calls, rows.values())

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
                n: TimeChunk(conditions, row.calls, row.first_shape_ms) for n, row in rows.items()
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
                score_floor=self._lowest_floor,
            )
        return measured

    def _gather(
        self, row: Gathered, found: list[Detections], images: list[Pixels], paths: list[str]
    ) -> None:
        require_detections(found, paths)
        for path, image, boxes in zip(paths, images, found, strict=True):
            if fault := boxes.fault(len(self.detector.class_names), image.shape[:2]):
                raise DetbenchError(f"On {Path(path).name}, {fault}. Try `detbench plugin check`.")
            if self.job.keeps_boxes:
                row.found.append(Detections.concatenate([boxes]))  # a copy
                row.masks += [] if boxes.masks is None else map(encode_mask, boxes.masks)

    def _timed_call(
        self, paths: list[str], first_image: int, rows: Collection[Gathered]
    ) -> tuple[list[Pixels], Call]:
        """Call the detector in its steady state, and give each row its time."""
        if time.monotonic() - self._reported_at > min(REPORT_EVERY_S, self.job.timeout / 4):
            self._tell(Progress(self._images_done, may_compile=self.compiles))
            self._reported_at = time.monotonic()
        started, images = time.perf_counter(), [self._read(path) for path in paths]
        plans, call = self._plans(), self._clock.call(images)
        self._call_seconds.append(time.perf_counter() - started)
        if not self.job.is_timed or len(paths) < self.setting.batch:
            return images, call
        shapes, has_planned = shapes_of(call.inputs) or shapes_of(images), self._plans() > plans
        if has_planned or shapes not in self._warm_shapes:
            self._warm_shapes.add(shapes)
            for row, seconds in zip(rows, call.seconds, strict=True):
                row.first_shape_ms.append(1000 * seconds[-1])
            for _ in range(WARM_CALLS if has_planned else 1):  # CUDA graphs need three
                images = [self._read(path) for path in paths]  # a plugin may write into them
                call = self._clock.call(images)
        for row, seconds in zip(rows, call.seconds, strict=True):
            row.calls.append([first_image, len(paths), *(1000 * s for s in seconds)])
        return images, call

    def _time_more(self, extra: ExtraCalls, rows: Collection[Gathered]) -> None:
        each_s, batch = statistics.median(self._call_seconds), self.setting.batch
        count = next((calls for calls, seconds in extra.offers if calls * each_s <= seconds), 0)
        batches = len(extra.images.paths) // batch
        for number in range(count):
            start = number % batches * batch
            paths = extra.images.paths[start : start + batch]
            self._timed_call(paths, extra.images.images[start], rows)
            if number % CALLS_PER_COLLECTION == 0:
                gc.collect()

    def _describe(self) -> Described:
        prepared, torch = self._loaded.prepared, sys.modules.get("torch")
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
        recipes = {n: s.recipe if s else self._tile_recipe for n, s in self._suppressors.items()}
        return Described(
            {n: replace(shared, execution=replace(execution, recipe=r)) for n, r in recipes.items()}
        )


def _verified_fingerprint(job: Job, registry: Registry) -> Fingerprint:
    """Refuse to run anything but what was planned: a file may have changed, or be elsewhere."""
    fingerprint_of = Fingerprinter(registry, job.task)
    for row in job.rows:
        if changed := row.fingerprint.changes(fingerprint_of(row.setting), row.setting.detector):
            raise DetbenchError(f"Not as when the run was planned: {some_of(changed)}")
    return fingerprint_of(job.setting)
