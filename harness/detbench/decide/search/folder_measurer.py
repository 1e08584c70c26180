"""Make a search's measurements with the same workers, and in the same store, as a plain run's.

Each candidate is a *row* of the run: one setting with its results. Rows that differ only in NMS
share one *network pass* over the images. A *repeat* is one timing of a row in a process of its own,
and the calls that are timed while candidates race are stored as the repeat `SAMPLING`.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from detbench.core.errors import DetbenchError
from detbench.data.ids import UNKNOWN, find_ids
from detbench.decide.nms_sweep import sweep_row
from detbench.decide.nms_trials import Grid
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
    """A `Measurer` that works in a locked run folder. See that protocol for what its methods do."""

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
        """Start the clock on a deadline that is `seconds` from now.

        `is_resumed` means that the times already in the folder belong to this same search.
        """
        self._work = work
        self._folder = folder = work.folder
        self._registry = registry
        self._executor = executor
        self.timing_image_count = len(folder.dataset) + len(work.spare_images)
        self._is_resumed = is_resumed
        self._timed_in_this_search: set[int] = set()
        self._retimed: set[int] = set()
        self._show_progress = show_progress
        self.show = on_leader
        self._deadline = time.monotonic() + seconds
        self.image_count = len(folder.dataset)
        self._pass_names = pass_names(folder.rows())
        # These are keyed by row number. The last two cache what was read from the folder.
        self._refusals: dict[int, Refusal] = {}
        self._scored: dict[int, int] = {}
        self._timings: dict[int, Timing] = {}

    def candidates(self) -> list[Candidate]:
        """Return the rows that the latest command asked for, except any that cannot win."""
        rows = map(self._row_numbered, self._folder.manifest.invocations[-1].requested)
        return [
            self._candidate(row)
            for row in rows
            if not (row.plan.refusal or row.plan.setting.is_file or row.plan.setting.is_untrained)
            and not row.is_read_only
            and not row.plan.setting.corruption
        ]

    def _candidate(self, row: StoredRow) -> Candidate:
        """Describe a stored row as a candidate."""
        setting = row.plan.setting
        runtime = self._registry.runtime(setting.runtime)
        default_runtime = self._registry.runtime(self._registry.detector(setting.detector).runtime)
        return Candidate(
            row.plan.number,
            setting,
            exports=bool(runtime.export),
            is_preferred=setting.device.partition(":")[0] in runtime.preferred_on,
            is_plain=runtime is default_runtime and setting.precision == "fp32",
            licence=row.plan.licence,
        )

    def row(self, candidate: Candidate) -> StoredRow:
        return self._row_numbered(candidate.number)

    def _row_numbered(self, number: int) -> StoredRow:
        return self._folder.row(self._folder.manifest.rows[number - 1])

    def _runner(self, rows: Sequence[StoredRow]) -> Runner:
        work = self._work._replace(rows=list(rows), files={})
        return Runner(work, self._executor, self._show_progress, lambda _: None, self._pass_names)

    def measure(self, give_up_ms: Mapping[Candidate, float], images: int, seconds: float) -> None:
        """Measure the candidates, and any rows that share their network passes."""
        give_up_ms_by_pass = {
            self.row(candidate).plan.network_pass: ms for candidate, ms in give_up_ms.items()
        }
        rows = [
            self._folder.row(plan)
            for plan in self._folder.manifest.rows
            if plan.network_pass in give_up_ms_by_pass and plan.number not in self._refusals
        ]
        runner = self._runner(rows)
        self._timed_in_this_search.update(row.plan.number for row in rows)
        runner.sample(images, give_up_ms_by_pass, time.monotonic() + seconds)
        self._record_results(runner, rows)

    def _record_results(self, runner: Runner, rows: Sequence[StoredRow]) -> None:
        """Record the rows that a runner stopped, and drop the cached figures of all that it ran."""
        for number, ending in runner.stopped.items():
            size = self._row_numbered(number).plan.setting.size
            is_filled_in_size = size not in (None, *self._folder.manifest.config.axis("size"))
            # A detector that refuses a size which the search chose is taken to have a fixed size.
            cause = "sizes" if ending.cause == "detector" and is_filled_in_size else ending.cause
            self._refusals[number] = Refusal(ending.reason, cause)
        for row in rows:
            self._scored.pop(row.plan.number, None)
            self._timings.pop(row.plan.number, None)

    def scored(self, candidate: Candidate) -> int:
        if candidate.number not in self._scored:
            missing = self.row(candidate).measurement.missing_boxes()
            self._scored[candidate.number] = min(missing, default=self.image_count)
        return self._scored[candidate.number]

    def evaluation(self, candidate: Candidate, images: int) -> Evaluation:
        """Evaluate the first `images` images, less any that are also in a training split."""
        folder = self._folder
        row = self.row(candidate)
        ids = [folder.dataset.image_ids[image] for image in folder.image_order[:images]]
        positions = find_ids(ids, folder.judged_dataset.image_ids)
        stage = folder.judged_dataset.select(positions[positions != UNKNOWN])
        predictions = predictions_in(row, list(row.measurement.boxes(images)))
        return evaluate(stage, predictions, max_detections=folder.manifest.data.max_detections)

    def timing(self, candidate: Candidate) -> Timing:
        """Return the calls timed in the race, or in an earlier run that finished the row."""
        if candidate.number not in self._timings:
            row = self.row(candidate)
            was_raced = any(row.measurement.times(SAMPLING))
            repeat = SAMPLING if was_raced or row.measurement.missing_times(1) else 1
            self._timings[candidate.number] = _timing_of(row, [repeat])
        return self._timings[candidate.number]

    def forget_doubtful_timing(self, candidate: Candidate) -> bool:
        row = self.row(candidate)
        if not running.RETIMINGS or candidate.number in self._retimed or row.plan.repeats:
            return False
        is_older = not self._is_resumed and candidate.number not in self._timed_in_this_search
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
        """Plan enough repeats for `calls` calls, up to a maximum, and run any that are missing."""
        plan = self.row(candidate).plan
        processes = max(FEWEST_REPEATS, self._folder.manifest.config.repeats)
        if not plan.repeats:
            plan = replace(plan, timed_calls=math.ceil(calls / FEWEST_REPEATS), repeats=processes)
        calls_per_repeat = plan.timed_calls or max(1, self.image_count // plan.setting.batch)
        repeats = max(plan.repeats, math.ceil(calls / calls_per_repeat))
        self._folder.replan(replace(plan, repeats=min(MOST_REPEATS, repeats)))
        row = self.finish(candidate)
        return _timing_of(row, [] if self.refusal(candidate) else range(1, row.plan.repeats + 1))

    def finish(self, candidate: Candidate) -> StoredRow:
        """Measure whatever the plan of a candidate's row still lacks, and return the row."""
        if not (row := self.row(candidate)).is_finished():
            runner = self._runner([row])
            runner.run()
            self._record_results(runner, [row])
        return row

    def better_recipe(self, candidate: Candidate) -> Candidate | None:
        """Sweep the candidate's NMS, and add a row for the best settings if they clearly gain.

        This does nothing if the user chose the NMS, or if the row stored no boxes from before NMS.
        """
        folder = self._folder
        row = Row.of(self.row(candidate))
        if folder.manifest.config.axis("nms") or not row.has_candidates:
            return None
        record = row.stored.sweep()
        if record is None or (record.clear and record.recipe is None):
            with suppress(DetbenchError):  # There may be too few images to hold any out.
                # A sweep is over too soon to need a progress bar.
                record = sweep_row(row, Grid(), self._registry, lambda _: None).record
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
        self._pass_names = pass_names(folder.rows())
        return self._candidate(folder.row(plan))

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()


def _timing_of(row: StoredRow, repeats: Sequence[int]) -> Timing:
    """Read the timed calls and the peak memory of some repeats of a row from its stored chunks."""
    chunks = [(repeat, chunk) for repeat in repeats for chunk in row.measurement.times(repeat)]
    # A stored call starts with its image and ends with its total time.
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
