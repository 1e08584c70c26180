"""Measure what a run's rows are missing, and score each as it comes back."""

import dataclasses
import errno
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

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

# The calls that a row should have, and the seconds that more of them may take. 500 show a p99, and
# 90 can just prove a p95.
CALL_TARGETS = ((500, 3.0), (200, 10.0), (100, 20.0))
RETIMINGS, MOST_RETIMED_S = 2, 300
ShowProgress = Callable[[str, float, str], None]
"""Takes a task's name, the share of it that is done, and its status."""


class _TimeIsUp(Exception):
    pass


class Runner:
    """Finishes some rows. Repeats take turns, so that a slow spell hits every row alike."""

    def __init__(
        self,
        work: Work,
        executor: Executor,
        show_progress: ShowProgress,
        on_scored: Callable[[Sequence[StoredRow]], None],
        names: Mapping[int, str] | None = None,
    ) -> None:
        self._folder, self._files, self._executor = work.folder, work.files, executor
        self._show_progress, self._on_scored = show_progress, on_scored
        self._spare_images = work.spare_images
        self._active = {row.plan.number: row for row in work.rows if not row.plan.refusal}
        self._names = names or pass_names(work.rows)
        self._most_repeats = max([1, *(row.plan.repeats for row in self._active.values())])
        self._deadline = math.inf
        self.stopped: dict[int, Ended] = {}
        """Why each row that was skipped or failed was."""

    @cached_property
    def _counted_models(self) -> set[object]:
        return {row.plan.model for row in self._folder.rows() if row.outcome().execution.gflops > 0}

    def run(self) -> None:
        for number, predictions in self._files.items():
            row = self._active.pop(number)
            row.save_outcome(score(row, predictions))
        for repeat in range(1, self._most_repeats + 1):
            self._run_repeat(repeat)
        relate_rows(self._folder.rows())

    def sample(self, images: int, give_up_ms: Mapping[int, float], deadline: float) -> None:
        """Have the first images' boxes and times stored, and score nothing.

        `give_up_ms` is by network pass. It stops soon after the monotonic clock's `deadline`.
        """
        passes, jobs, self._deadline = self._passes(SAMPLING), [], deadline
        for number, rows in passes.items():
            missing = set().union(*(row.measurement.missing_boxes() for row in rows))
            boxes = missing.intersection(rows[0].measurement.starts_before(images))
            job = self._job_for(rows, SAMPLING, boxes, boxes or {0})
            jobs.append(replace(job, give_up_ms=give_up_ms[number] if 0 in boxes else math.inf))
        with suppress(_TimeIsUp):
            self._execute(jobs, passes)

    def _passes(self, repeat: int) -> dict[int, list[StoredRow]]:
        passes: dict[int, list[StoredRow]] = defaultdict(list)
        for row in self._active.values():
            if repeat <= max(1, row.plan.repeats):
                passes[row.plan.network_pass].append(row)
        return passes

    def _run_repeat(self, repeat: int) -> None:
        passes, jobs = self._passes(repeat), []
        for rows in passes.values():
            if job := self._job(rows, repeat):
                jobs.append(job)
            else:
                behind = [row for row in rows if not row.has_figures(repeat)]
                self._collect(behind, repeat, has_new_boxes=False)
        self._execute(jobs, passes)
        for job in jobs:
            for _ in range(RETIMINGS):
                if again := self._retiming(job, passes[job.network_pass]):
                    self._show_progress(self._task(job), 1, "disturbed, so timing it again")
                    self._execute([again], passes)

    def _execute(self, jobs: Sequence[Job], passes: Mapping[int, Sequence[StoredRow]]) -> None:
        for job, ending in self._executor.execute(jobs, self._receive):
            if ending.status == "disk full":
                raise OSError(errno.ENOSPC, f"The disk is full ({ending.reason})")
            self._finish(job, ending, passes[job.network_pass])
            if time.monotonic() > self._deadline:
                raise _TimeIsUp

    def _retiming(self, job: Job, rows: Sequence[StoredRow]) -> Job | None:
        """A job that times a repeat again, if it was disturbed and is not too long for that."""
        rows = [row for row in rows if row.plan.number in self._active]
        if not job.is_timed or not any(disturbances(row, job.repeat) for row in rows):
            return None
        chunks = rows[0].measurement.times(job.repeat)
        if sum(chunk.conditions.load.seconds for chunk in chunks) > MOST_RETIMED_S:
            return None
        return self._job_for(
            rows, job.repeat, boxes=set(), times=set(rows[0].measurement.timed_starts)
        )

    def _job(self, rows: Sequence[StoredRow], repeat: int) -> Job | None:
        """The chunks that these rows of one network pass still need, if any."""
        boxes: set[int] = set()
        times: set[int] = set()
        for row in rows:
            if repeat == 1:
                boxes |= row.measurement.missing_boxes()
            if row.plan.repeats:
                times |= row.measurement.missing_times(repeat)
        return self._job_for(rows, repeat, boxes, times) if boxes or times else None

    def _job_for(
        self, rows: Sequence[StoredRow], repeat: int, boxes: set[int], times: set[int]
    ) -> Job:
        dataset, first, measurement = self._folder.dataset, rows[0].plan, rows[0].measurement
        order = self._image_order(rows[0], repeat)
        spans = [(start, len(measurement.images_at(start))) for start in sorted(boxes | times)]
        has_the_end = repeat != SAMPLING and measurement.timed_starts[-1] in times
        # That loads the whole framework, for a figure that no search uses.
        counts_flops = bool(times) and repeat != SAMPLING and not first.timed_calls
        counts_flops = counts_flops and not first.setting.tile
        if counts_flops := counts_flops and first.model not in self._counted_models:
            self._counted_models.add(first.model)
        return Job(
            network_pass=first.network_pass,
            rows=[JobRow(row.plan.number, row.plan.setting, row.plan.fingerprint) for row in rows],
            task=self._folder.task,
            scored_names=[c.name for c in dataset.categories if c.label != LEFT_OUT],
            chunks=[self._chunk(start, order[start : start + count]) for start, count in spans],
            repeat=repeat,
            is_timed=bool(times),
            keeps_boxes=bool(boxes),
            keeps_candidates=bool(boxes) and first.keeps_candidates,
            timeout=self._folder.manifest.config.timeout,
            extra_calls=self._extra_calls(rows[0], repeat) if has_the_end else None,
            count_flops_on=str(dataset.path_of(0)) if counts_flops else None,
        )

    def _image_order(self, row: StoredRow, repeat: int) -> list[int]:
        """Return all the images that a repeat may time, in order. Spare ones follow the scored.

        Each repeat moves on to images that no earlier one has timed, as far as it can, because only
        distinct images prove a tail latency.
        """
        scored = row.measurement.images
        spare = len(self._folder.dataset) + np.arange(len(self._spare_images))
        earlier_repeats = max(0, repeat - 1)
        if row.plan.timed_calls:
            each = max(row.measurement.timed_images, row.plan.timed_calls * row.plan.setting.batch)
            return list(np.roll(np.append(scored, spare), -earlier_repeats * each).tolist())
        return list(np.append(scored, np.roll(spare, -earlier_repeats * len(scored))).tolist())

    def _chunk(self, start: int, images: list[int]) -> JobChunk:
        dataset, spare = self._folder.dataset, self._spare_images
        paths = [
            str(dataset.path_of(image)) if image < len(dataset) else spare[image - len(dataset)]
            for image in images
        ]
        return JobChunk(start, images, paths)

    def _extra_calls(self, row: StoredRow, repeat: int) -> ExtraCalls | None:
        """Plan the calls that a repeat times after its chunks, if the chunks are too few."""
        plan = row.plan
        timed_images = row.measurement.timed_images
        calls = timed_images // plan.setting.batch
        repeats = max(1, plan.repeats)
        offers = [(math.ceil(target / repeats) - calls, s / repeats) for target, s in CALL_TARGETS]
        if plan.timed_calls:
            offers = [(plan.timed_calls - calls, math.inf)]
        elif repeat > 1 and self._spare_images:
            least = min(calls, len(self._spare_images))
            offers = [*(offer for offer in offers if offer[0] > least), (least, math.inf)]
        is_brief = plan.setting.is_untrained or plan.setting.corruption
        if is_brief or not any(more > 0 for more, _ in offers):
            return None
        order = self._image_order(row, repeat)
        order = order[timed_images:] + order[:timed_images]
        return ExtraCalls(
            self._chunk(0, order * math.ceil(plan.setting.batch / len(order))), offers
        )

    def _receive(self, job: Job, message: Message) -> None:
        rows = {
            row.number: self._active[row.number] for row in job.rows if row.number in self._active
        }
        match message:
            case Progress(images, text):
                share = min(images / job.image_count, 0.999)
                status = text or f"{images} of {job.image_count} images"
                self._show_progress(self._task(job), share, status)
            case Printed(text):
                self._folder.append_log(job.network_pass, text)
            case Refused(number, status, reason) if number in rows:
                self._stop(rows[number], Ended(status, reason))
            case Described(descriptions):
                for number, description in descriptions.items():
                    rows[number].measurement.describe(description)
            case Measured(start, boxes, times, candidates):
                for number, box_chunk in boxes.items():
                    rows[number].measurement.add("boxes", start, box_chunk)
                for number, time_chunk in times.items():
                    rows[number].measurement.add(f"repeat{job.repeat}", start, time_chunk)
                if candidates:
                    rows[min(boxes)].measurement.add("candidates", start, candidates)
                if start > 0 and time.monotonic() > self._deadline:
                    raise _TimeIsUp

    def _finish(self, job: Job, ending: Ended, rows: Sequence[StoredRow]) -> None:
        rows = [row for row in rows if row.plan.number in self._active]
        if ending.status == "done":
            if job.repeat != SAMPLING:
                self._collect(rows, job.repeat, job.keeps_boxes)
            self._show_progress(self._task(job), 1, "done")
            return
        for row in rows:
            self._stop(row, ending)
        self._on_scored(rows)
        self._show_progress(self._task(job), 1, f"{ending.status}: {ending.reason}")

    def _collect(self, rows: Sequence[StoredRow], repeat: int, has_new_boxes: bool) -> None:
        for row in rows:
            try:
                row.save_outcome(self._outcome(row, repeat, has_new_boxes))
            except (DetbenchError, ArithmeticError, ValueError, MemoryError) as error:
                self._stop(row, Ended("failed", summary_of(error)))
        self._on_scored(rows)

    def _outcome(self, row: StoredRow, repeat: int, has_new_boxes: bool) -> Outcome:
        plan, outcome = row.plan, row.outcome()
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
        del self._active[row.plan.number]
        self.stopped[row.plan.number] = ending
        status: Status = "skipped" if ending.status == "skipped" else "failed"
        text = f"{ending.reason.rstrip('.')}."
        log = self._folder.log_path(row.plan.network_pass)
        if status == "failed" and log.exists():
            text += f" See {log.relative_to(self._folder.path)}."
        row.save_outcome(replace(row.outcome(), status=status, caveats=(Caveat("status", text),)))

    def _task(self, job: Job) -> str:
        place = f"{list(self._names).index(job.network_pass) + 1}/{len(self._names)}"
        if self._most_repeats > 1:
            place += f", repeat {job.repeat}"
        return f"[{place}] {self._names[job.network_pass]}"


def pass_names(rows: Sequence[StoredRow]) -> dict[int, str]:
    """A name for each network pass, without its NMS."""
    first_rows = {row.plan.network_pass: Row.of(row) for row in rows}
    plain = [
        dataclasses.replace(row, setting=row.setting.without_nms) for row in first_rows.values()
    ]
    return {row.plan.network_pass: row.name for row in labelled(plain)}
