"""A run folder: making one, and reading one. Everything after the workers starts from here."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from detbench.analysis.bootstrap import Resampled, resample
from detbench.analysis.replay import Candidates
from detbench.core.arrays import Floats
from detbench.core.dataset import Dataset, numbered_categories
from detbench.core.errors import DetbenchError
from detbench.core.files import read_record
from detbench.datasets.coco import read_coco
from detbench.datasets.frames import read_frame
from detbench.datasets.predictions import load_predictions
from detbench.metrics.evaluation import Evaluation, evaluate
from detbench.run.chunks import Chunk, chunk_path
from detbench.run.columns import SETTINGS, detector_names, read_table, setting_names
from detbench.run.records import FORMAT, Cell, Manifest

RESULTS = Path("results")


class _Versioned(msgspec.Struct):
    format: int


def new_folder(out: Path | None) -> Path:
    """A folder that holds no earlier run. If there is a `results`, its `latest` leads here."""
    if out is None:
        stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
        RESULTS.mkdir(exist_ok=True)
        for attempt in count(1):
            out = RESULTS / (stamp if attempt == 1 else f"{stamp}-{attempt}")
            try:
                out.mkdir()
                break
            except FileExistsError:
                continue
    assert out is not None
    out.mkdir(parents=True, exist_ok=True)
    latest = RESULTS / "latest"
    if RESULTS.is_dir() and (latest.is_symlink() or not latest.exists()):
        link = RESULTS / f".latest-{os.getpid()}"
        try:
            link.symlink_to(
                os.path.relpath(out.resolve(), RESULTS.resolve()), target_is_directory=True
            )
            link.replace(latest)
        except OSError:  # Windows allows links only in developer mode
            pass
    return out


def require_empty(out: Path | None) -> None:
    if out and out.exists() and any(not each.name.startswith(".") for each in out.iterdir()):
        advice = "Give --resume to finish it" if (out / "manifest.json").exists() else "Empty it"
        raise DetbenchError(f"{out}: is not empty. {advice}, or give another --out.")


def read_manifest(folder: Path) -> Manifest:
    path = folder / "manifest.json"
    if not path.is_file():
        cause = (
            "has no manifest.json, so it is no run folder" if folder.is_dir() else "no such folder"
        )
        raise DetbenchError(f"{folder}: {cause}")
    if (version := read_record(path, _Versioned).format) > FORMAT:
        raise DetbenchError(
            f"{folder}: has format {version}, and this detbench reads up to {FORMAT}. Upgrade "
            "detbench."
        )
    return read_record(path, Manifest)


def read_results(run: str | os.PathLike[str]) -> pd.DataFrame:
    """The table of a run folder, or of a published folder that holds only `results.csv`."""
    path = Path(run).expanduser()
    if (path / "manifest.json").exists():
        read_manifest(path)
    return read_table(path if path.suffix == ".csv" else path / "results.csv")


class Run:
    def __init__(self, folder: Path, manifest: Manifest | None = None) -> None:
        self.folder, self.manifest = folder, manifest or read_manifest(folder)

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @cached_property
    def dataset(self) -> Dataset:
        data = self.manifest.data
        labels = read_coco(self.folder / "dataset.json", Path(data.image_root))
        if len(labels) != data.images or any(
            c.label >= len(labels.class_names) for c in data.categories
        ):
            raise DetbenchError(f"{self.folder}: dataset.json does not match manifest.json")
        return replace(labels, name=data.name, split=data.split, categories=tuple(data.categories))

    @cached_property
    def table(self) -> pd.DataFrame:
        return read_table(self.folder / "results.csv")

    @cached_property
    def rows(self) -> list["Row"]:
        cells = {c.first_row + at: c for c in self.manifest.cells for at in range(len(c.nms))}
        if strays := set(self.table["row"]).difference(cells):
            raise DetbenchError(
                f"{self.folder}: results.csv has row {min(strays)}, the manifest not"
            )
        lines = self.table.astype(object).where(self.table.notna(), None).to_dict("records")
        named = zip(lines, detector_names(self.table), setting_names(self.table), strict=True)
        return [Row(self, cells[line["row"]], line, *names) for line, *names in named]

    @property
    def calibration_list(self) -> Path:
        return self.folder / "calibration.txt"

    def cell_folder(self, cell: Cell) -> Path:
        return self.folder / "cells" / str(cell.number)

    def row_folder(self, number: int) -> Path:
        return self.folder / "rows" / str(number)

    def chunks(self, cell: Cell, repeat: int = 0) -> Iterator[Chunk]:
        for photos in cell.chunks(self.manifest.data.images):
            yield Chunk(chunk_path(self.cell_folder(cell), repeat, photos.start))


@dataclass(eq=False)
class Row:
    """One line of results.csv, and what is stored behind it."""

    run: Run
    cell: Cell
    values: dict[Any, Any]
    detector: str
    setting: str
    """Those of its settings that tell it from the other rows."""

    @property
    def name(self) -> str:
        return f"{self.detector} {self.setting}".strip()

    def __getitem__(self, column: str) -> Any:
        return self.values[column]

    @property
    def scored(self) -> bool:
        return self["status"] == "ok" and self["AP"] is not None

    @property
    def folder(self) -> Path:
        return self.run.row_folder(self["row"])

    def evaluate(self) -> Evaluation:
        return evaluate_stored(self.folder, self.run.dataset)

    @cached_property
    def resampled(self) -> Resampled:
        return resample(self.evaluate())

    def latencies(self) -> list[Floats]:
        """Milliseconds per call, one array per repeat, on the row's own hardware."""
        if self["p50_ms"] is None:
            return []
        calls = read_table(self.folder / "timings.csv", ["repeat", "total_ms", "hardware"])
        calls = calls[calls["hardware"] == self["hardware"]]
        return [own.to_numpy(float) for _, own in calls.groupby("repeat")["total_ms"]]

    @property
    def has_candidates(self) -> bool:
        return self.scored and self["nms_method"] != "" and self.run.manifest.config.candidates

    def candidates(self) -> Candidates:
        parts = [chunk.candidates() for chunk in self.run.chunks(self.cell)]
        photos = [photo for part in parts for photo in part.photos]
        return Candidates(photos, np.concatenate([part.transforms for part in parts]))


def evaluate_stored(row_folder: Path, dataset: Dataset) -> Evaluation:
    """Score a row's stored predictions. Their category ids are the dataset's labels."""
    frame = read_frame(row_folder / "predictions.parquet")
    frame = frame.drop(columns=["category_name", "segmentation"], errors="ignore")
    numbered = replace(dataset, categories=numbered_categories(dataset.class_names))
    return evaluate(numbered, load_predictions(frame, numbered))


def open_rows(written: str) -> list[Row]:
    """Read `RUN`, `RUN:3` or `RUN:detr-r50,openvino`."""
    folder, words = written, ""
    if ":" in written and not Path(written).expanduser().exists():
        cuts = [
            at for at, letter in enumerate(written) if letter == ":" and Path(written[:at]).is_dir()
        ]
        cut = cuts[-1] if cuts else written.rindex(":")
        folder, words = written[:cut], written[cut + 1 :]
    rows = Run(Path(folder).expanduser()).rows
    for word in filter(None, words.split(",")):
        columns = ["row"] if word.isdecimal() else SETTINGS
        rows = [row for row in rows if any(str(row[column]) == word for column in columns)]
        if not rows:
            raise DetbenchError(
                f"{folder}: no row matches {words!r}. Give its number, or its settings."
            )
    return rows
