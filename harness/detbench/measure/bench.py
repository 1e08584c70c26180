"""What a worker does: load a job's detector, run it on the images, and hand over chunks."""

import gc
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from detbench.core import machine
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError, some_of
from detbench.core.images import read_image
from detbench.datasets.classes import class_key
from detbench.measure.messages import (
    Described,
    Job,
    JobChunk,
    JobRow,
    Measured,
    Message,
    Progress,
    Refused,
)
from detbench.measure.timing import choose_clock
from detbench.metrics.masks import encode_mask
from detbench.plugin.detector import Call, StagedDetector, require_detections
from detbench.plugin.fingerprint import Fingerprint, Fingerprinter
from detbench.plugin.loading import OWN_NMS, load
from detbench.plugin.registry import Registry
from detbench.plugin.setting import NATIVE
from detbench.store.chunks import BoxChunk, Conditions, Description, TimeChunk
from detbench.store.outcome import Execution
from detbench.suppression.suppressor import Suppressor

WARM_CALLS, WARM_S = 3, 1.0  # after the first call: whichever is reached first
REPORT_EVERY_S = 0.5


@dataclass
class Gathered:
    """One row's share of a chunk, while it is being filled."""

    found: list[Detections] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)
    calls: list[list[float]] = field(default_factory=list)


class Bench:
    """One loaded detector, with a recipe for each of the job's rows."""

    def __init__(self, job: Job, tell: Callable[[Message], None]) -> None:
        self.job, self.setting, self._tell = job, job.setting, tell
        allocator, started = machine.keep_freed_memory(), time.perf_counter()
        registry = Registry(self.setting.plugins)
        importing_s = time.perf_counter() - started
        fingerprint = _verified_fingerprint(job, registry)
        started = time.perf_counter()
        self._loaded = load(self.setting, fingerprint, job.task, registry)
        self.detector = self._loaded.detector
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
        self._described: Described | None = None
        self._warm_shapes: set[object] = set()
        self._images_done, self._reported_at, self._gflops = 0, 0.0, math.nan

    @property
    def has_exported(self) -> bool:
        return self._loaded.prepared is not None and self._loaded.prepared.exported

    def run(self) -> None:
        if not self._suppressors:
            return
        if self.job.is_timed:
            self._tell(Progress(text="warming up"))
            self._warm_up()
        gc.freeze()
        gc.disable()  # a collection would land inside some timed call
        for chunk in self.job.chunks:
            measured = self._measure(chunk)
            if chunk is self.job.chunks[-1] and self.job.count_flops_on:
                flops = self.detector.count_flops(read_image(self.job.count_flops_on))
                self._gflops = flops / 1e9 if flops else math.nan
            if (described := self._describe()) != self._described:
                self._tell(described)
                self._described = described
            self._tell(measured)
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
            if not isinstance(self.detector, StagedDetector) and row.setting.nms != NATIVE:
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

    def _warm_up(self) -> None:
        images = [read_image(path) for path in self.job.chunks[0].paths[: self.setting.batch]]
        started = time.perf_counter()
        self._clock.call(images)
        self._conditions.first_call_ms = 1000 * (time.perf_counter() - started)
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
            call = self._timed_call(paths)
            for row, found, seconds in zip(rows.values(), call.found, call.seconds, strict=True):
                self._gather(row, found, paths)
                if len(paths) == batch:
                    row.calls.append([chunk.images[start], batch, *(1000 * s for s in seconds)])
            if job.keeps_candidates:
                candidates += [Detections.concatenate([boxes]) for boxes in call.candidates]
                transforms += [list(map(float, transform)) for transform in call.transforms]

        measured = Measured(chunk.start, {}, {}, None)
        if job.is_timed:
            on_device = self.detector.peak_device_bytes()
            conditions = replace(
                self._conditions,
                load=machine.Load.now().since(load_before),
                peak_mb=machine.peak_memory_mb(),
                gpu_peak_mb=on_device / 2**20 if on_device else math.nan,
            )
            measured.times = {n: TimeChunk(conditions, row.calls) for n, row in rows.items()}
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

    def _gather(self, row: Gathered, found: Sequence[Detections], paths: Sequence[str]) -> None:
        require_detections(found, paths)
        for path, boxes in zip(paths, found, strict=True):
            if fault := boxes.fault(len(self.detector.class_names)):
                raise DetbenchError(f"On {Path(path).name}, {fault}. Try `detbench plugin check`.")
            if self.job.keeps_boxes:
                row.found.append(Detections.concatenate([boxes]))  # a copy
                row.masks += [] if boxes.masks is None else map(encode_mask, boxes.masks)

    def _timed_call(self, paths: list[str]) -> Call:
        if time.monotonic() - self._reported_at > min(REPORT_EVERY_S, self.job.timeout / 4):
            self._tell(Progress(self._images_done))
            self._reported_at = time.monotonic()
        images = [read_image(path) for path in paths]
        shapes, prepared = tuple(image.shape for image in images), self._loaded.prepared
        warms_each_shape = self.job.is_timed and prepared and prepared.warm_each_shape
        if warms_each_shape and shapes not in self._warm_shapes:
            self._warm_shapes.add(shapes)
            calls = 1 if self.setting.device == "cpu" else WARM_CALLS  # CUDA graphs need three
            for _ in range(calls):
                self._clock.call(images)
        self._images_done += len(paths)
        return self._clock.call(images)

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
            parameters=None if parameters is None else int(parameters),
            gflops=self._gflops,
        )
        shared = Description(
            class_names=[str(name) for name in self.detector.class_names],
            execution=execution,
            has_candidates=self._clock.has_candidates,
            imports=self._loaded.imports.update(),
        )
        recipes = {n: s.recipe if s else None for n, s in self._suppressors.items()}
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
