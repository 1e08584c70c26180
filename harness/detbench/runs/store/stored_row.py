"""Everything that a run folder holds about one row."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import pandas as pd

from detbench.core.arrays import Ints
from detbench.core.dataset import Dataset, Predictions, numbered_categories
from detbench.core.errors import DetbenchError
from detbench.core.files import read_record, replacing, write_record
from detbench.data.predictions.frames import frame_table, read_parquet, to_frame
from detbench.data.predictions.raw_table import to_predictions
from detbench.data.spreadsheets import Sheet
from detbench.models.imports import Import
from detbench.models.setting import Task
from detbench.runs.store.chunks import Description
from detbench.runs.store.manifest import Manifest, PlannedRow
from detbench.runs.store.measurement import Measurement
from detbench.runs.store.outcome import Caveat, Outcome
from detbench.runs.store.requirements import Requirements
from detbench.runs.store.sweep_record import SweepRecord
from detbench.suppression.replay import Candidates

UNFINISHED = Caveat("status", "Not finished: use `detbench run --resume`.")
UNTRIED = Caveat("status", "Not tried by the search.")


class Folder(Protocol):
    """What a row needs of its run folder."""

    path: Path
    manifest: Manifest

    @property
    def dataset(self) -> Dataset: ...

    @property
    def judged_dataset(self) -> Dataset: ...

    @property
    def task(self) -> Task: ...

    @property
    def image_order(self) -> Ints: ...

    def chunk_folder(self, network_pass: int) -> Path: ...

    @property
    def requirements(self) -> Requirements: ...

    def save_requirements(self) -> None: ...

    def row(self, plan: PlannedRow) -> "StoredRow": ...


class StoredRow:
    """Reads and writes `rows/N`, and leads to the row's chunks."""

    is_read_only = False
    """Whether its figures stay as they are, so that no more of it can be measured."""
    hash_scheme = 2
    """The hashes in two rows' fingerprints can be compared only if this is the same."""

    def __init__(self, run: Folder, plan: PlannedRow) -> None:
        self.run, self.plan = run, plan
        self.path = run.path / "rows" / str(plan.number)
        self.chunk_folder = run.chunk_folder(plan.network_pass)
        self.recipe_path = self.path / "recipe.toml"
        self.calibration_path = self.path / "calibration.txt"
        self.card_path = self.path / "card.toml"

    @cached_property
    def measurement(self) -> Measurement:
        return Measurement(self.chunk_folder, self.plan, self.run.image_order)

    def stands_for(self, planned: PlannedRow) -> bool:
        """Whether this is the same measurement as a newly planned row."""
        return self.plan.fingerprint.key == planned.fingerprint.key

    def outcome(self) -> Outcome:
        """The stored figures, if they are for this very fingerprint; or why there are none."""
        plan, path = self.plan, self.path / "outcome.json"
        key, images = plan.fingerprint.key, self.run.manifest.data.images
        if plan.refusal:
            return Outcome(key=key, status=plan.refusal, images=images, caveats=tuple(plan.caveats))
        if path.exists() and (stored := read_record(path, Outcome)).key == key:
            return stored
        if plan.is_searched:
            return Outcome(key=key, status="dropped", images=0, caveats=(*plan.caveats, UNTRIED))
        return Outcome(key=key, status="failed", images=images, caveats=(UNFINISHED,))

    def save_outcome(self, outcome: Outcome) -> None:
        write_record(self.path / "outcome.json", outcome)

    def has_figures(self, repeats: int = 0) -> bool:
        """Whether it has been scored, and its times are of at least this many repeats."""
        outcome = self.outcome()
        if outcome.completed_repeats < min(repeats, self.plan.repeats):
            return False
        has_predictions = (self.path / "predictions.parquet").exists()
        return outcome.status == "untrained" or (outcome.status == "ok" and has_predictions)

    def is_finished(self) -> bool:
        """Whether it has its figures, and all that they were made from."""
        if not self.has_figures(self.plan.repeats):
            return self.outcome().status == "skipped"
        if self.plan.setting.is_file:
            return True
        repeats = range(1, self.plan.repeats + 1)
        missing = self.measurement.missing_boxes(), *map(self.measurement.missing_times, repeats)
        return not any(missing)

    def description(self) -> Description:
        description = self.measurement.description()
        if description is None:
            raise DetbenchError(
                f"{self.chunk_folder}: has lost the chunks of row {self.plan.number}. Resume the "
                "run to make them again."
            )
        return description

    def detector_classes(self) -> list[str]:
        """The detector's class names; none if its chunks have been deleted."""
        return self.description().class_names if self.chunk_folder.is_dir() else []

    def imports(self) -> dict[str, Import]:
        """What its plugin imported, as far as that is stored."""
        description = self.measurement.description()
        return description.imports if description else {}

    def has_candidates(self) -> bool:
        return self.measurement.has_candidates()

    def candidates(self, images: Ints) -> Candidates:
        return self.measurement.candidates(images)

    def predictions(self, is_swept: bool = False) -> Predictions:
        """Read its final boxes or, with `is_swept`, those of the recipe that its sweep chose."""
        frame = read_parquet(path := self._predictions_path(is_swept))
        frame = frame.drop(columns=["category_name", "segmentation"], errors="ignore")
        dataset = self.run.dataset  # the file's category ids are its labels
        numbered = replace(dataset, categories=numbered_categories(dataset.class_names))
        return replace(
            to_predictions(frame_table(Sheet(frame, path)), numbered, path), dataset=dataset
        )

    def save_predictions(self, predictions: Predictions, is_swept: bool = False) -> None:
        with replacing(self._predictions_path(is_swept)) as scratch:
            to_frame(predictions).to_parquet(scratch, index=False)

    def _predictions_path(self, is_swept: bool) -> Path:
        return self.path / ("swept.parquet" if is_swept else "predictions.parquet")

    def calls(self) -> pd.DataFrame:
        """Every timed call, with its repeat and hardware."""
        return read_parquet(self.path / "timings.parquet")

    def save_calls(self, calls: pd.DataFrame) -> None:
        with replacing(self.path / "timings.parquet") as scratch:
            calls.to_parquet(scratch, index=False)

    def sweep(self) -> SweepRecord | None:
        """The row's latest sweep, if it has had one."""
        path = self.path / "sweep.json"
        return read_record(path, SweepRecord) if path.exists() else None

    def save_sweep(self, record: SweepRecord) -> None:
        write_record(self.path / "sweep.json", record)
