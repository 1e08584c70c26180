"""Carry out a plan: hand out the missing chunks, score what comes back, keep the tables current."""

import errno
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import pandas as pd
from filelock import FileLock, Timeout

from detbench.analysis.bootstrap import Resampled
from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.datasets.predictions import load_predictions
from detbench.run import scoring
from detbench.run.chunks import chunk_path
from detbench.run.columns import as_table, detector_names, setting_names, write_table
from detbench.run.config import RunConfig
from detbench.run.folder import Run
from detbench.run.plan import read_data
from detbench.run.process import LOG, run_job
from detbench.run.records import PREDICTIONS, Cell, Job, Message

UNFINISHED = "Not finished: use `detbench run --resume`."
Progress = Callable[[Job, Message], None]


class Executor(Protocol):
    def __call__(self, jobs: list[Job], on_progress: Progress) -> Iterator[tuple[Job, Message]]:
        """Run jobs, leaving their chunks in their folders, and yield each with its ending."""


def run_locally(jobs: list[Job], on_progress: Progress) -> Iterator[tuple[Job, Message]]:
    """One at a time, so that the caller's scoring never overlaps a timed call."""
    for job in jobs:
        yield job, run_job(job, lambda message, job=job: on_progress(job, message))  # type: ignore[misc]


def file_predictions(config: RunConfig, dataset: Dataset, cell: Cell) -> Predictions:
    """The file may cover photos that `--limit` leaves out."""
    whole = read_data(config, limit=None, photos=False) if config.limit else dataset
    return load_predictions(cell.weights_path, whole).within(dataset)


class Runner:
    def __init__(self, run: Run, report: Callable[[str, float, str], None]) -> None:
        self.run, self.config, self.cells = run, run.manifest.config, run.manifest.cells
        self._report = report
        self._lines = {
            cell.first_row + index: scoring.planned_line(run, cell, index)
            for cell in self.cells
            for index in range(len(cell.nms))
        }
        plan = self.table().assign(nms="")
        named = zip(self._lines, detector_names(plan), setting_names(plan), strict=True)
        self._names = {row: f"{detector} {setting}".strip() for row, detector, setting in named}
        self._resampled: dict[int, Resampled] = {}
        self._per_class: dict[int, pd.DataFrame] = {}
        self._accuracy_notes: dict[int, str] = {}
        self._stopped = {cell.number for cell in self.cells if cell.verdict}

    def carry_out(self, execute: Executor) -> None:
        lock = FileLock(self.run.folder / ".lock", timeout=0)
        try:
            with lock:
                for scratch in self.run.folder.glob("**/.????????-*"):  # left by a kill
                    scratch.unlink()
                self._write()
                for repeat in range(self.config.repeats):
                    self._repeat(repeat, execute)
        except Timeout:
            raise DetbenchError(f"{self.run.folder}: another detbench is running in it") from None

    def _repeat(self, repeat: int, execute: Executor) -> None:
        cells = [cell for cell in self.cells if cell.number not in self._stopped]
        jobs = [job for cell in cells if (job := self._job(cell, repeat)).chunks]
        for cell in cells:
            if all(job.cell is not cell for job in jobs):
                self._collect(cell, repeat)
        for job, ending in execute(jobs, self._show_progress):
            if ending.kind == "disk":
                raise OSError(errno.ENOSPC, f"The disk is full ({ending.text})")
            if ending.kind == "done":
                self._collect(job.cell, repeat)
            else:
                self._stop(job.cell, ending)
            status = ending.kind if ending.kind == "done" else f"{ending.kind}: {ending.text}"
            self._report(self._task(job), 1, status)

    def _job(self, cell: Cell, repeat: int) -> Job:
        dataset, folder = self.run.dataset, self.run.cell_folder(cell)
        chunks = {
            photos.start: [str(dataset.path_of(image)) for image in photos]
            for photos in cell.chunks(len(dataset))
            if cell.needs_worker and not chunk_path(folder, repeat, photos.start).exists()
        }
        counts_flops = repeat == 0 and cell is next(c for c in self.cells if c.model == cell.model)
        return Job(
            cell=cell,
            repeat=repeat,
            chunks=chunks,
            folder=str(folder.absolute()),
            config=self.config,
            class_names=list(dataset.class_names),
            known_names=[each.name for each in dataset.categories if each.label >= 0],
            calibration=self.run.manifest.calibration if cell.precision == "int8" else [],
            count_flops_on=str(dataset.path_of(0)) if counts_flops and self.config.timing else None,
        )

    def _task(self, job: Job) -> str:
        name = self._names[job.cell.first_row]
        repeat = f", repeat {job.repeat + 1}" * (self.config.repeats > 1)
        return f"[{job.cell.number}/{len(self.cells)}{repeat}] {name}"

    def _show_progress(self, job: Job, message: Message) -> None:
        total = sum(map(len, job.chunks.values()))
        status = message.text or f"{message.photos} of {total} photos"
        self._report(self._task(job), min(message.photos / total, 0.999), status)

    def _stop(self, cell: Cell, ending: Message) -> None:
        self._stopped.add(cell.number)
        log = self.run.cell_folder(cell) / LOG
        see = f" See {Path(*log.parts[-3:])}." if ending.kind == "failed" and log.exists() else ""
        for index in range(len(cell.nms)):
            note = f"{ending.text.rstrip('.')}.{see}"
            self._lines[cell.first_row + index] |= {"status": ending.kind, "note": note}
        self._write()

    def _collect(self, cell: Cell, repeat: int) -> None:
        try:
            for index in range(len(cell.nms)):
                self._collect_row(cell, index, repeat)
        except DetbenchError as error:
            self._stop(cell, Message("failed", str(error)))
        self._write()

    def _collect_row(self, cell: Cell, index: int, repeat: int) -> None:
        number = cell.first_row + index
        line = self._lines[number]
        if cell.detector == PREDICTIONS:
            if repeat == 0:
                self._score(number, file_predictions(self.config, self.run.dataset, cell))
            return
        facts = next(self.run.chunks(cell)).facts()
        if not facts.recipes and cell.nms[index] != "native":
            line |= {"status": "skipped", "note": "A plain detector does its own NMS."}
            return
        index = index if facts.recipes else 0
        if cell.untrained:
            line |= {"status": "untrained", "images": cell.chunks(len(self.run.dataset))[-1].stop}
        elif repeat == 0:
            self._score(number, scoring.stored_predictions(self.run, cell, index, facts))
        measured = scoring.measured(self.run, cell, index, number, repeat + 1)
        notes = cell.note, self._accuracy_notes.get(number), measured.pop("note", "")
        line |= measured | {"note": " ".join(filter(None, notes))}

    def _score(self, number: int, predictions: Predictions) -> None:
        line, self._resampled[number], per_class = scoring.score(self.run, number, predictions)
        self._lines[number] |= line
        self._accuracy_notes[number] = line["note"]
        self._per_class[number] = per_class[per_class["objects"] > 0]

    def table(self) -> pd.DataFrame:
        unfinished = {"status": "failed", "note": UNFINISHED}
        return as_table(
            [line if line["status"] else line | unfinished for line in self._lines.values()]
        )

    def _write(self) -> None:
        self._relate_rows()
        write_table(self.run.folder / "results.csv", self.table())
        if self._per_class:
            parts = dict(sorted(self._per_class.items()))
            per_class = pd.concat(parts, names=["row"]).reset_index(level="row")
            per_class.insert(
                1, "detector", [self._lines[row]["detector"] for row in per_class["row"]]
            )
            write_table(self.run.folder / "per_class.csv", per_class)

    def _relate_rows(self) -> None:
        """Fill in what a row takes from the same model's plain fp32 torch row."""
        plain: dict[object, Cell] = {}
        flops = {c.model: f for c in self.cells if (f := self._lines[c.first_row].get("gflops"))}
        for cell in sorted(self.cells, key=lambda cell: cell.batch or 1):
            if (cell.runtime, cell.precision) == (
                "torch",
                "fp32",
            ) and cell.first_row in self._resampled:
                plain.setdefault(cell.model, cell)
        for cell in self.cells:
            for index in range(len(cell.nms)):
                line, base = self._lines[cell.first_row + index], plain.get(cell.model, cell)
                if line["status"] in ("ok", "untrained"):
                    line["gflops"] = flops.get(cell.model)
                pair = [self._resampled.get(each.first_row + index) for each in (cell, base)]
                if base is not cell and pair[0] and pair[1]:
                    names = "AP_change", "AP_change_low", "AP_change_high"
                    line |= dict(zip(names, (pair[0] - pair[1]).interval(), strict=True))
