"""A search's measurements, made by the same workers and kept in the same store as a run's."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from detbench.core.errors import DetbenchError
from detbench.data.ids import UNKNOWN, find_ids
from detbench.decide.nms_sweep import Grid, sweep_row
from detbench.decide.search.measurer import Candidate, Refusal
from detbench.metrics.evaluation import Evaluation, evaluate
from detbench.metrics.latency import FEWEST_REPEATS, Timing
from detbench.models.fingerprint import Fingerprinter
from detbench.models.registry import Registry
from detbench.runs import runner as running
from detbench.runs.planning.revision import merge_rows
from detbench.runs.planning.start import Work
from detbench.runs.row import Row
from detbench.runs.runner import Runner, ShowProgress, pass_names
from detbench.runs.scoring import predictions_in
from detbench.runs.store.config import MOST_REPEATS
from detbench.runs.store.measurement import SAMPLING
from detbench.runs.store.stored_row import StoredRow
from detbench.runs.timings import disturbances
from detbench.runs.workers.executor import Executor


class FolderMeasurer:
    """A `Measurer` on a locked run folder."""

    def __init__(
        self,
        work: Work,
        registry: Registry,
        executor: Executor,
        seconds: float,
        show_progress: ShowProgress,
        on_leader: Callable[[Candidate | None, int], None],
        is_resumed: bool,
    ) -> None:
        self._work = work
        self._folder = folder = work.folder
        self._registry = registry
        self._executor = executor
        self.timing_images = len(folder.dataset) + len(work.spare_images)
        self._is_resumed = is_resumed
        self._timed_now: set[int] = set()
        self._retimed: set[int] = set()
        self._show_progress, self.show = show_progress, on_leader
        self._deadline, self.images = time.monotonic() + seconds, len(folder.dataset)
        self._names = pass_names(folder.rows())
        self._refusals: dict[int, Refusal] = {}
        self._scored: dict[int, int] = {}
        self._timings: dict[int, Timing] = {}

    def candidates(self) -> list[Candidate]:
        """The rows that the latest command asked for, of those that can win."""
        rows = map(self._row_numbered, self._folder.manifest.invocations[-1].requested)
        return [
            self._candidate(row)
            for row in rows
            if not (row.plan.refusal or row.plan.setting.is_file or row.plan.setting.is_untrained)
            and not row.is_read_only
            and not row.plan.setting.corruption
        ]

    def _candidate(self, row: StoredRow) -> Candidate:
        setting, registry = row.plan.setting, self._registry
        runtime, usual = (
            registry.runtime(setting.runtime),
            registry.detector(setting.detector).runtime,
        )
        return Candidate(
            row.plan.number,
            setting,
            exports=bool(runtime.export),
            is_preferred=setting.device.partition(":")[0] in runtime.preferred_on,
            is_plain=runtime is registry.runtime(usual) and setting.precision == "fp32",
            licence=row.plan.licence,
        )

    def row(self, candidate: Candidate) -> StoredRow:
        return self._row_numbered(candidate.number)

    def _row_numbered(self, number: int) -> StoredRow:
        return self._folder.row(self._folder.manifest.rows[number - 1])

    def _runner(self, rows: Sequence[StoredRow]) -> Runner:
        work = self._work._replace(rows=list(rows), files={})
        return Runner(work, self._executor, self._show_progress, lambda _: None, self._names)

    def measure(self, give_up_ms: Mapping[Candidate, float], images: int, seconds: float) -> None:
        """Rows that differ only in NMS come along, since they cost no network pass."""
        by_pass = {
            self.row(candidate).plan.network_pass: ms for candidate, ms in give_up_ms.items()
        }
        rows = [
            self._folder.row(plan)
            for plan in self._folder.manifest.rows
            if plan.network_pass in by_pass and plan.number not in self._refusals
        ]
        runner = self._runner(rows)
        self._timed_now.update(row.plan.number for row in rows)
        runner.sample(images, by_pass, time.monotonic() + seconds)
        self._note(runner, rows)

    def _note(self, runner: Runner, rows: Sequence[StoredRow]) -> None:
        for number, ending in runner.stopped.items():
            is_size_ours = self._row_numbered(number).plan.setting.size not in (
                None,
                *self._folder.manifest.config.axis("size"),
            )
            cause = "sizes" if ending.cause == "detector" and is_size_ours else ending.cause
            self._refusals[number] = Refusal(ending.reason, cause)
        for row in rows:
            self._scored.pop(row.plan.number, None)
            self._timings.pop(row.plan.number, None)

    def scored(self, candidate: Candidate) -> int:
        if candidate.number not in self._scored:
            missing = self.row(candidate).measurement.missing_boxes()
            self._scored[candidate.number] = min(missing, default=self.images)
        return self._scored[candidate.number]

    def evaluation(self, candidate: Candidate, images: int) -> Evaluation:
        folder, row = self._folder, self.row(candidate)
        ids = [folder.dataset.image_ids[image] for image in folder.image_order[:images]]
        places = find_ids(ids, folder.judged_dataset.image_ids)
        prefix = folder.judged_dataset.select(places[places != UNKNOWN])
        found = predictions_in(row, list(row.measurement.boxes(images)))
        return evaluate(prefix, found, max_detections=folder.manifest.data.max_detections)

    def timing(self, candidate: Candidate) -> Timing:
        """Of the calls that chose it; or of an earlier run's, if that had finished it."""
        if candidate.number not in self._timings:
            row = self.row(candidate)
            is_of_run = not any(
                row.measurement.times(SAMPLING)
            ) and not row.measurement.missing_times(1)
            self._timings[candidate.number] = _timing_of(row, [1 if is_of_run else SAMPLING])
        return self._timings[candidate.number]

    def forget_doubtful_timing(self, candidate: Candidate) -> bool:
        row = self.row(candidate)
        if not running.RETIMINGS or candidate.number in self._retimed or row.plan.repeats:
            return False
        is_older = not self._is_resumed and candidate.number not in self._timed_now
        if not is_older and not self.timing(candidate).is_disturbed:
            return False
        self._retimed.add(candidate.number)
        row.measurement.forget_times(SAMPLING)
        del self._timings[candidate.number]
        return True

    def refusal(self, candidate: Candidate) -> Refusal | None:
        return self._refusals.get(candidate.number)

    def input_size(self, candidate: Candidate) -> int | None:
        return self.row(candidate).description().execution.size

    def time_afresh(self, candidate: Candidate, calls: int) -> Timing:
        plan = self.row(candidate).plan
        processes = max(FEWEST_REPEATS, self._folder.manifest.config.repeats)
        if not plan.repeats:
            plan = replace(plan, timed_calls=math.ceil(calls / FEWEST_REPEATS), repeats=processes)
        each = plan.timed_calls or max(1, self.images // plan.setting.batch)
        self._folder.replan(
            replace(plan, repeats=min(MOST_REPEATS, max(plan.repeats, math.ceil(calls / each))))
        )
        row = self.finish(candidate)
        return _timing_of(row, [] if self.refusal(candidate) else range(1, row.plan.repeats + 1))

    def finish(self, candidate: Candidate) -> StoredRow:
        """Give its row the figures that its plan asks for."""
        if not (row := self.row(candidate)).is_finished():
            runner = self._runner([row])
            runner.run()
            self._note(runner, [row])
        return row

    def better_recipe(self, candidate: Candidate) -> Candidate | None:
        folder, row = self._folder, Row.of(self.row(candidate))
        if folder.manifest.config.axis("nms") or not row.has_candidates:
            return None
        record = row.stored.sweep()
        if record is None or (record.clear and record.recipe is None):
            with suppress(DetbenchError):  # too few images to hold any out
                record = sweep_row(row, Grid(), self._registry, _ignore).record
        if record is None or not record.nms:
            return None
        nms = record.nms
        setting = replace(row.setting, nms=nms)
        planned = replace(
            row.plan,
            request=replace(row.plan.request, nms=nms),
            setting=setting,
            fingerprint=Fingerprinter(self._registry, folder.task)(setting),
            repeats=0,
            timed_calls=0,
        )
        [plan] = merge_rows(folder, [planned])
        folder.replan(plan)
        self._names = pass_names(folder.rows())
        return self._candidate(folder.row(plan))

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()


def _ignore(share: float) -> None:
    """A sweep is over too soon for a bar of its own."""


def _timing_of(row: StoredRow, repeats: Sequence[int]) -> Timing:
    """Gather the calls of some repeats of a row, straight from its chunks."""
    chunks = [(repeat, chunk) for repeat in repeats for chunk in row.measurement.times(repeat)]
    calls = [(call[-1], call[0], repeat) for repeat, chunk in chunks for call in chunk.calls]
    call_ms, images, processes = np.reshape(calls, (-1, 3)).T
    peaks = [(chunk.conditions.peak_mb, chunk.conditions.gpu_peak_mb) for _, chunk in chunks]
    peak_mb, gpu_peak_mb = np.fmax.reduce([(math.nan, math.nan), *peaks]).tolist()
    return Timing(
        call_ms=call_ms,
        images=images.astype(int),
        processes=processes.astype(int),
        batch=row.plan.setting.batch,
        peak_mb=peak_mb,
        gpu_peak_mb=0.0 if row.plan.setting.device == "cpu" else gpu_peak_mb,
        is_disturbed=bool(chunks) and any(disturbances(row, repeat) for repeat in repeats),
    )
