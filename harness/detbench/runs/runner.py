"""Run the jobs that a run's rows still need, and score each row as its results arrive.

A row is one detector under one setting. Rows that differ only in NMS share a network pass, and a
job is one worker process's work for one pass. A repeat is one timing of a row in a fresh process.
Results are stored in chunks of a few images, each identified by its start in the image order.
Candidates are the boxes before NMS. Spare images are not scored, and serve only for timing.
"""

import dataclasses
import errno
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from detbench.core.dataset import LEFT_OUT
from detbench.core.errors import DetbenchError, summary_of
from detbench.runs.baselines import relate_rows
from detbench.runs.planning.start import Work
from detbench.runs.row import Row
from detbench.runs.row_names import labelled
from detbench.runs.scoring import measured_predictions, score
from detbench.runs.store.measurement import SAMPLING
from detbench.runs.store.outcome import Caveat, Outcome, Status
from detbench.runs.store.stored_row import StoredRow
from detbench.runs.timings import disturbances, with_timings
from detbench.runs.workers.executor import Executor
from detbench.runs.workers.messages import (
    Described,
    Ended,
    ExtraCalls,
    Job,
    JobChunk,
    JobRow,
    Measured,
    Message,
    Printed,
    Progress,
    Refused,
)

# Each target is a number of timed calls, and the seconds that the extra calls may take to reach it.
# The worker takes the first target that fits its seconds. 500 calls are enough to report p99, and
# 100 to give an upper bound on p95. The middle target and the seconds are set by judgement.
CALL_TARGETS = ((500, 3.0), (200, 10.0), (100, 20.0))
# A disturbed repeat (see `disturbances`) is timed again up to this many times. Set by judgement.
RETIMINGS = 2
# A repeat that took longer than this is not timed again. Set by judgement.
MAX_RETIMED_S = 300


class JobProgress(NamedTuple):
    """How far one job has got."""

    place: str
    """Its place among the run's jobs, such as `2/5, repeat 1`."""
    name: str
    share_done: float
    status: str
    has_failed: bool


ShowProgress = Callable[[JobProgress], None]


class _TimeIsUp(Exception):
    """A search's deadline has passed, so the remaining jobs are abandoned."""


class Runner:
    """Measures and scores the unfinished rows of a run.

    Every row gets its first repeat before any gets its second, so that a slow spell of the machine
    affects all rows alike. `on_scored` is called with rows whose outcome has just been stored, and
    `names` gives each network pass a name for the progress display.
    """

    def __init__(
        self,
        work: Work,
        executor: Executor,
        show_progress: ShowProgress,
        on_scored: Callable[[Sequence[StoredRow]], None],
        names: Mapping[int, str] | None = None,
    ) -> None:
        """Prepare to finish the rows of `work`, leaving out those that cannot run."""
        self._folder = work.folder
        self._files = work.files
        self._executor = executor
        self._show_progress = show_progress
        self._on_scored = on_scored
        self._spare_images = work.spare_images
        self._active = {row.plan.number: row for row in work.rows if not row.plan.refusal}
        self._names = names or pass_names(work.rows)
        self._most_repeats = max([1, *(row.plan.repeats for row in self._active.values())])
        self._deadline = math.inf
        self.stopped: dict[int, Ended] = {}
        """For each row that was skipped or failed, by number, the reason."""

    @cached_property
    def _models_with_flops(self) -> set[object]:
        """The models whose FLOPs are stored or are being counted. Each is counted only once."""
        return {row.plan.model for row in self._folder.rows() if row.outcome().execution.gflops > 0}

    def run(self) -> None:
        """Score the files of predictions, run every repeat, and relate rows to their baselines."""
        for number, predictions in self._files.items():
            row = self._active.pop(number)
            row.save_outcome(score(row, predictions))
        for repeat in range(1, self._most_repeats + 1):
            self._run_repeat(repeat)
        relate_rows(self._folder.rows())

    def sample(self, images: int, give_up_ms: Mapping[int, float], deadline: float) -> None:
        """Store the boxes and times of the first `images` images for a search, without scoring.

        `give_up_ms` gives, for each network pass, the call time above which its worker stops early.
        The work stops soon after `deadline`, which is a value of `time.monotonic()`.
        """
        self._deadline = deadline
        passes = self._rows_by_pass(SAMPLING)
        jobs = []
        for number, rows in passes.items():
            missing = set().union(*(row.measurement.missing_boxes() for row in rows))
            boxes = missing.intersection(rows[0].measurement.starts_before(images))
            # Chunks are timed under the repeat number `SAMPLING`, which is 0. If the boxes are all
            # stored, the first chunk is still timed.
            job = self._build_job(rows, SAMPLING, boxes, boxes or {0})
            # Only a pass that lacks the boxes of its first chunk may be given up as too slow.
            jobs.append(replace(job, give_up_ms=give_up_ms[number] if 0 in boxes else math.inf))
        with suppress(_TimeIsUp):
            self._execute(jobs, passes)

    def _rows_by_pass(self, repeat: int) -> dict[int, list[StoredRow]]:
        """Group the active rows that take part in this repeat by their network pass."""
        passes: dict[int, list[StoredRow]] = defaultdict(list)
        for row in self._active.values():
            if repeat <= max(1, row.plan.repeats):
                passes[row.plan.network_pass].append(row)
        return passes

    def _run_repeat(self, repeat: int) -> None:
        """Run one repeat of every row, and then time the disturbed ones again."""
        passes = self._rows_by_pass(repeat)
        jobs = []
        for rows in passes.values():
            if job := self._remaining_job(rows, repeat):
                jobs.append(job)
            else:
                unscored = [row for row in rows if not row.has_figures(repeat)]
                self._save_outcomes(unscored, repeat, has_new_boxes=False)
        self._execute(jobs, passes)
        for job in jobs:
            for _ in range(RETIMINGS):
                if again := self._retiming_job(job, passes[job.network_pass]):
                    self._report(job, 1, "disturbed, so timing it again")
                    self._execute([again], passes)

    def _execute(self, jobs: Sequence[Job], passes: Mapping[int, Sequence[StoredRow]]) -> None:
        """Run jobs and handle each one's ending. Raise if the disk is full or time is up."""
        for job, ending in self._executor.execute(jobs, self._receive):
            if ending.status == "disk full":
                raise OSError(errno.ENOSPC, f"The disk is full ({ending.reason})")
            self._finish(job, ending, passes[job.network_pass])
            if time.monotonic() > self._deadline:
                raise _TimeIsUp

    def _retiming_job(self, job: Job, rows: Sequence[StoredRow]) -> Job | None:
        """Return a job that times a repeat again, if it was disturbed and is short enough."""
        rows = [row for row in rows if row.plan.number in self._active]
        if not job.is_timed or not any(disturbances(row, job.repeat) for row in rows):
            return None
        chunks = rows[0].measurement.times(job.repeat)
        if sum(chunk.conditions.load.seconds for chunk in chunks) > MAX_RETIMED_S:
            return None
        timed_starts = set(rows[0].measurement.timed_starts)
        return self._build_job(rows, job.repeat, boxes=set(), times=timed_starts)

    def _remaining_job(self, rows: Sequence[StoredRow], repeat: int) -> Job | None:
        """Return a job for the chunks that the rows of one pass still lack, or `None`."""
        boxes: set[int] = set()
        times: set[int] = set()
        for row in rows:
            if repeat == 1:
                boxes |= row.measurement.missing_boxes()
            if row.plan.repeats:
                times |= row.measurement.missing_times(repeat)
        return self._build_job(rows, repeat, boxes, times) if boxes or times else None

    def _build_job(
        self, rows: Sequence[StoredRow], repeat: int, boxes: set[int], times: set[int]
    ) -> Job:
        """Build the job for the rows of one network pass.

        `boxes` and `times` hold the starts of the chunks that need boxes and that need timing.
        """
        dataset = self._folder.dataset
        plan = rows[0].plan
        measurement = rows[0].measurement
        order = self._image_order(rows[0], repeat)
        chunks = [
            self._chunk(start, order[start : start + len(measurement.images_at(start))])
            for start in sorted(boxes | times)
        ]
        times_last_chunk = repeat != SAMPLING and measurement.timed_starts[-1] in times
        # Counting FLOPs loads the whole framework, for a figure that no search uses.
        # Only a search sets `timed_calls`, which is a fixed number of calls for each repeat.
        is_search = repeat == SAMPLING or plan.timed_calls
        can_count_flops = times and not is_search and not plan.setting.tile
        count_flops_on = None
        if can_count_flops and plan.model not in self._models_with_flops:
            self._models_with_flops.add(plan.model)
            count_flops_on = str(dataset.path_of(0))
        return Job(
            network_pass=plan.network_pass,
            rows=[JobRow(row.plan.number, row.plan.setting, row.plan.fingerprint) for row in rows],
            task=self._folder.task,
            scored_names=[
                category.name for category in dataset.categories if category.label != LEFT_OUT
            ],
            chunks=chunks,
            repeat=repeat,
            is_timed=bool(times),
            keeps_boxes=bool(boxes),
            keeps_candidates=bool(boxes) and plan.keeps_candidates,
            timeout=self._folder.manifest.config.timeout,
            extra_calls=self._extra_calls(rows[0], repeat) if times_last_chunk else None,
            count_flops_on=count_flops_on,
        )

    def _image_order(self, row: StoredRow, repeat: int) -> list[int]:
        """Return all the images that a repeat may time, in order, as dataset positions.

        Unscored images are numbered after the scored ones. Each repeat moves on to images that no
        earlier repeat has timed, as far as it can, because only distinct images can bound a tail
        latency.
        """
        scored = row.measurement.images
        spare = len(self._folder.dataset) + np.arange(len(self._spare_images))
        earlier_repeats = max(0, repeat - 1)
        if row.plan.timed_calls:
            # A search times only the start of the order, so the whole order is rotated by the
            # number of images that one repeat times.
            shift = max(row.measurement.timed_images, row.plan.timed_calls * row.plan.setting.batch)
            order = np.roll(np.append(scored, spare), -earlier_repeats * shift)
        else:
            # Every repeat times all the scored images, so only the spare ones are rotated. A step
            # of `len(scored)` covers the fewest that `_extra_calls` asks of a later repeat.
            order = np.append(scored, np.roll(spare, -earlier_repeats * len(scored)))
        return list(order.tolist())

    def _chunk(self, start: int, images: list[int]) -> JobChunk:
        """Pair the positions from `_image_order` with their images' paths."""
        dataset = self._folder.dataset
        spare = self._spare_images
        paths = [
            str(dataset.path_of(image)) if image < len(dataset) else spare[image - len(dataset)]
            for image in images
        ]
        return JobChunk(start, images, paths)

    def _extra_calls(self, row: StoredRow, repeat: int) -> ExtraCalls | None:
        """Plan the calls that a repeat times after its chunks, if the chunks are too few.

        The calls and seconds of `CALL_TARGETS` are divided among the row's repeats. Rows with
        random weights or corrupted images get no extra calls.
        """
        plan = row.plan
        timed_images = row.measurement.timed_images
        calls = timed_images // plan.setting.batch
        repeats = max(1, plan.repeats)
        targets = [
            (math.ceil(total_calls / repeats) - calls, seconds / repeats)
            for total_calls, seconds in CALL_TARGETS
        ]
        if plan.timed_calls:
            targets = [(plan.timed_calls - calls, math.inf)]
        elif repeat > 1 and self._spare_images:
            # A later repeat always times some unscored images, however long that takes.
            fewest_calls = min(calls, len(self._spare_images))
            larger_targets = [target for target in targets if target[0] > fewest_calls]
            targets = [*larger_targets, (fewest_calls, math.inf)]
        skips_extra_calls = plan.setting.is_untrained or plan.setting.corruption
        if skips_extra_calls or not any(more_calls > 0 for more_calls, _ in targets):
            return None
        order = self._image_order(row, repeat)
        order = order[timed_images:] + order[:timed_images]  # the images not yet timed go first
        at_least_a_batch = order * math.ceil(plan.setting.batch / len(order))
        return ExtraCalls(self._chunk(0, at_least_a_batch), targets)

    def _receive(self, job: Job, message: Message) -> None:
        """Handle one message from a job's worker: show it, log it or store its chunks."""
        rows = {
            row.number: self._active[row.number] for row in job.rows if row.number in self._active
        }
        match message:
            case Progress(images, text):
                share = min(images / job.image_count, 0.999)
                status = text or f"{images} of {job.image_count} images"
                self._report(job, share, status)
            case Printed(text):
                self._folder.append_log(job.network_pass, text)
            case Refused(number, status, reason) if number in rows:
                self._stop(rows[number], Ended(status, reason))
            case Described(descriptions):
                for number, description in descriptions.items():
                    rows[number].measurement.describe(description)
            case Measured(start, boxes_by_row, times_by_row, candidates):
                for number, box_chunk in boxes_by_row.items():
                    rows[number].measurement.add("boxes", start, box_chunk)
                for number, time_chunk in times_by_row.items():
                    rows[number].measurement.add(f"repeat{job.repeat}", start, time_chunk)
                if candidates:
                    # The rows of a pass share one file of candidates, so any row can store it.
                    rows[min(boxes_by_row)].measurement.add("candidates", start, candidates)
                # The deadline never interrupts a job at chunk 0. `_execute` checks it again when
                # the job ends.
                if start > 0 and time.monotonic() > self._deadline:
                    raise _TimeIsUp

    def _finish(self, job: Job, ending: Ended, rows: Sequence[StoredRow]) -> None:
        """Score the rows of a job that has ended, or record why it was skipped or failed."""
        rows = [row for row in rows if row.plan.number in self._active]
        if ending.status == "done":
            if job.repeat != SAMPLING:
                self._save_outcomes(rows, job.repeat, job.keeps_boxes)
            self._report(job, 1, "done")
            return
        for row in rows:
            self._stop(row, ending)
        self._on_scored(rows)
        self._report(job, 1, f"{ending.status}: {ending.reason}", ending.status == "failed")

    def _save_outcomes(self, rows: Sequence[StoredRow], repeat: int, has_new_boxes: bool) -> None:
        """Compute and store each row's outcome. An error fails only its own row."""
        for row in rows:
            try:
                row.save_outcome(self._compute_outcome(row, repeat, has_new_boxes))
            except (DetbenchError, ArithmeticError, ValueError, MemoryError) as error:
                self._stop(row, Ended("failed", summary_of(error)))
        self._on_scored(rows)

    def _compute_outcome(self, row: StoredRow, repeat: int, has_new_boxes: bool) -> Outcome:
        """Score a row if it has new boxes or no figures, and add its timings up to this repeat."""
        plan = row.plan
        outcome = row.outcome()
        if repeat == 1 and (has_new_boxes or not row.has_figures()):
            if plan.setting.is_untrained:
                images = len(row.measurement.images)
                outcome = Outcome(key=plan.fingerprint.key, status="untrained", images=images)
            else:
                outcome = score(row, measured_predictions(row))
            description = row.description()
            notes = (Caveat("weights", note) for note in description.notes)
            caveats = (*plan.caveats, *notes, *outcome.caveats)
            outcome = replace(outcome, execution=description.execution, caveats=caveats)
        return with_timings(outcome, row, range(1, repeat + 1)) if plan.repeats else outcome

    def _stop(self, row: StoredRow, ending: Ended) -> None:
        """Take a row out of the run, and store it as skipped or failed with the reason."""
        del self._active[row.plan.number]
        self.stopped[row.plan.number] = ending
        status: Status = "skipped" if ending.status == "skipped" else "failed"
        text = f"{ending.reason.rstrip('.')}."
        log = self._folder.log_path(row.plan.network_pass)
        if status == "failed" and log.exists():
            text += f" See {log.relative_to(self._folder.path)}."
        row.save_outcome(replace(row.outcome(), status=status, caveats=(Caveat("status", text),)))

    def _report(self, job: Job, share_done: float, status: str, has_failed: bool = False) -> None:
        """Pass a job's progress to the display."""
        place = f"{list(self._names).index(job.network_pass) + 1}/{len(self._names)}"
        if self._most_repeats > 1:
            place += f", repeat {job.repeat}"
        name = self._names[job.network_pass]
        self._show_progress(JobProgress(place, name, share_done, status, has_failed))


def pass_names(rows: Sequence[StoredRow]) -> dict[int, str]:
    """Return a name for each network pass, by number. The names leave out the NMS."""
    row_per_pass = {row.plan.network_pass: Row.of(row) for row in rows}
    without_nms = [
        dataclasses.replace(row, setting=row.setting.without_nms) for row in row_per_pass.values()
    ]
    return {row.plan.network_pass: row.name for row in labelled(without_nms)}
