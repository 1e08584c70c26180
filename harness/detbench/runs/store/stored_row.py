"""Read and write the files that a run folder holds about one row.

A row is one detector under one setting. Its results are in `rows/N`. They are computed from chunks,
which are a worker's raw boxes and call times for a few images each.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from detbench.core.arrays import Ints
from detbench.core.dataset import Predictions, numbered_categories
from detbench.core.errors import DetbenchError
from detbench.core.files import read_record, replacing, write_record
from detbench.data.predictions.data_frames import frame_table, read_parquet, to_frame
from detbench.data.predictions.raw_table import to_predictions
from detbench.data.spreadsheets import Sheet
from detbench.models.imports import Import
from detbench.runs.store.chunks import Description
from detbench.runs.store.manifest import PlannedRow
from detbench.runs.store.measurement import Measurement
from detbench.runs.store.migrations import with_download_caveats
from detbench.runs.store.outcome import Caveat, Outcome
from detbench.runs.store.sweep_record import SweepRecord
from detbench.suppression.replay import Candidates

if TYPE_CHECKING:
    from detbench.runs.store.folder import RunFolder

UNFINISHED = Caveat("status", "Not finished: use `detbench run --resume`.")
UNTRIED = Caveat("status", "Not tried by the search.")


class StoredRow:
    """The files in `rows/N`, and access to the row's chunks through `measurement`."""

    is_read_only = False
    """Whether the row has an older format, so that nothing more can be measured for it."""
    hash_scheme = 2
    """The version of the fingerprint's hashes. Hashes of different versions cannot be compared."""

    def __init__(self, run: "RunFolder", plan: PlannedRow) -> None:
        self.run = run
        self.plan = plan
        self.path = run.path / "rows" / str(plan.number)
        self.chunk_folder = run.chunk_folder(plan.network_pass)
        self.recipe_path = self.path / "recipe.toml"
        self.calibration_path = self.path / "calibration.txt"
        self.card_path = self.path / "card.toml"

    @cached_property
    def measurement(self) -> Measurement:
        return Measurement(self.chunk_folder, self.plan, self.run.image_order)

    def outcome(self) -> Outcome:
        """Return the row's status and figures. If it has no figures, a caveat says why."""
        return with_download_caveats(self._read_outcome())

    def _read_outcome(self) -> Outcome:
        """Read outcome.json, unless it is missing or was written for another fingerprint."""
        plan = self.plan
        path = self.path / "outcome.json"
        key = plan.fingerprint.key
        images = self.run.manifest.data.images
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
        """Return whether the row is scored, and timed in `repeats` repeats or all it planned."""
        outcome = self.outcome()
        if outcome.completed_repeats < min(repeats, self.plan.repeats):
            return False
        has_predictions = (self.path / "predictions.parquet").exists()
        return outcome.status == "untrained" or (outcome.status == "ok" and has_predictions)

    def is_finished(self) -> bool:
        """Return whether the row was skipped, or has its figures and every chunk behind them."""
        if not self.has_figures(self.plan.repeats):
            return self.outcome().status == "skipped"
        if self.plan.setting.is_file:
            return True
        repeats = range(1, self.plan.repeats + 1)
        lacks_times = any(map(self.measurement.missing_times, repeats))
        return not (lacks_times or self.measurement.missing_boxes())

    def description(self) -> Description:
        """Return what the worker reported about the loaded detector. Raise if that is lost."""
        description = self.measurement.description()
        if description is None:
            raise DetbenchError(
                f"{self.chunk_folder}: has lost the chunks of row {self.plan.number}. Resume the "
                "run to make them again."
            )
        return description

    def detector_classes(self) -> list[str]:
        """Return the detector's class names, or an empty list if the chunks were deleted."""
        return self.description().class_names if self.chunk_folder.is_dir() else []

    def imports(self) -> dict[str, Import]:
        """Return the modules that the row's plugin imported, as far as they were recorded."""
        description = self.measurement.description()
        return description.imports if description else {}

    def has_candidates(self) -> bool:
        """Return whether the row keeps its boxes from before NMS."""
        return self.measurement.has_candidates()

    def candidates(self, images: Ints) -> Candidates:
        """Return the boxes from before NMS for the images at these dataset positions."""
        return self.measurement.candidates(images)

    def predictions(self, is_swept: bool = False) -> Predictions:
        """Read the final boxes or, with `is_swept`, those of the NMS that a sweep chose."""
        path = self._predictions_path(is_swept)
        frame = read_parquet(path)
        frame = frame.drop(columns=["category_name", "segmentation"], errors="ignore")
        dataset = self.run.dataset
        # The file's category ids are class indices, not the ids of the original label files.
        numbered = replace(dataset, categories=numbered_categories(dataset.class_names))
        predictions = to_predictions(frame_table(Sheet(frame, path)), numbered, path)
        return replace(predictions, dataset=dataset)

    def save_predictions(self, predictions: Predictions, is_swept: bool = False) -> None:
        """Write the final boxes or, with `is_swept`, those of the NMS that a sweep chose."""
        with replacing(self._predictions_path(is_swept)) as scratch:
            to_frame(predictions).to_parquet(scratch, index=False)

    def _predictions_path(self, is_swept: bool) -> Path:
        return self.path / ("swept.parquet" if is_swept else "predictions.parquet")

    def calls(self) -> pd.DataFrame:
        """Read the table of timed calls, which also has each call's repeat and hardware."""
        return read_parquet(self.path / "timings.parquet")

    def save_calls(self, calls: pd.DataFrame) -> None:
        with replacing(self.path / "timings.parquet") as scratch:
            calls.to_parquet(scratch, index=False)

    def sweep(self) -> SweepRecord | None:
        """Read the record of the row's latest NMS sweep, or return `None` if it has had none."""
        path = self.path / "sweep.json"
        return read_record(path, SweepRecord) if path.exists() else None

    def save_sweep(self, record: SweepRecord) -> None:
        write_record(self.path / "sweep.json", record)
