"""A row of a run: one detector under one setting, with everything that was measured for it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from detbench.core.arrays import Floats
from detbench.core.dataset import Dataset
from detbench.metrics.bootstrap import Resampled
from detbench.metrics.evaluation import Evaluation, defined, evaluate
from detbench.metrics.latency import Timing
from detbench.models.detector import Detector
from detbench.models.setting import Setting
from detbench.models.weights import weights_digest
from detbench.runs.store.manifest import Manifest, PlannedRow
from detbench.runs.store.outcome import Accuracy, Caveat, Execution, Latency, Memory, Status
from detbench.runs.store.stored_row import StoredRow
from detbench.suppression.methods import BUILT_IN_METHODS


class Label(NamedTuple):
    """The parts of a row's name, which distinguish it from the rows that it is shown with."""

    detector: str = ""
    setting: str = ""
    nms: str = ""
    run: str = ""
    """The run's short name. It is set only among rows of several runs."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Row:
    """The results of one detector under one setting. A figure that was not measured is NaN.

    Accuracy is in fractions, latency in milliseconds per call, and memory in MB.

    Example:
        >>> row = detbench.open_run("results/latest").rows[0]
        >>> row.setting.detector, row.accuracy.ap.value, row.latency.p50.high, row.memory.peak_mb
    """

    number: int
    setting: Setting
    status: Status
    """`ok`, `untrained`, `skipped`, `failed`, or `dropped` by a search."""
    images: int
    accuracy: Accuracy
    latency: Latency
    memory: Memory
    execution: Execution
    caveats: tuple[Caveat, ...]
    stored: StoredRow
    label: Label
    shared_images: Dataset | None = None
    """The images to judge it on instead of its own run's, when it is compared across runs."""

    @classmethod
    def of(cls, stored: StoredRow) -> "Row":
        """Read a stored row's results. Its label is the detector's name until it is `labelled`."""
        outcome = stored.outcome()
        return cls(
            number=stored.plan.number,
            setting=stored.plan.setting,
            status=outcome.status,
            images=outcome.images,
            accuracy=outcome.accuracy,
            latency=outcome.latency,
            memory=outcome.memory,
            execution=outcome.execution,
            caveats=outcome.caveats,
            stored=stored,
            label=Label(stored.plan.setting.detector),
        )

    def __repr__(self) -> str:
        ap = self.accuracy.ap.value
        p50 = self.latency.p50.value
        return f"<Row {self.number}, {self.name}: {self.status}, AP {ap:.3f}, p50 {p50:.3g} ms>"

    @property
    def name(self) -> str:
        return f"{self.label.detector} {self.label.setting}".strip()

    @property
    def reference(self) -> str:
        """The row's number, written as `RUN:NUMBER` among rows of several runs."""
        return f"{self.label.run}:{self.number}" if self.label.run else str(self.number)

    @property
    def run_folder(self) -> Path:
        return self.stored.run.path

    @property
    def plan(self) -> PlannedRow:
        return self.stored.plan

    @property
    def manifest(self) -> Manifest:
        return self.stored.run.manifest

    @property
    def dataset(self) -> Dataset:
        return self.stored.run.dataset

    @property
    def is_scored(self) -> bool:
        return self.status == "ok" and self.accuracy.ap.is_known

    @property
    def can_ship(self) -> bool:
        """Whether the row was scored on uncorrupted images, and so may be chosen."""
        return self.is_scored and not self.setting.corruption

    @property
    def has_candidates(self) -> bool:
        """Whether the boxes from before NMS are stored, so that NMS can be replayed."""
        return self.is_scored and not self.setting.is_file and self.stored.has_candidates()

    @property
    def runtime(self) -> str:
        """The setting's runtime, or `own` if the detector turned out to bring one."""
        has_loaded = bool(self.execution.hardware)
        return "own" if has_loaded and not self.execution.provider else self.setting.runtime

    @property
    def judged_images(self) -> Dataset:
        """The images that decisions are based on: normally those with no copy in training."""
        return self.shared_images or self.stored.run.judged_dataset

    @property
    def cannot_export(self) -> str:
        """Why the row cannot be exported as a bundle, or an empty string if it can."""
        recipe = self.execution.recipe
        if self.setting.is_file:
            return "It is a file of predictions"
        if recipe and all(method.name != recipe.method for method in BUILT_IN_METHODS):
            return f"Its NMS method, {recipe.method}, is a plugin's"
        if self.execution.cannot_export is not None:
            return self.execution.cannot_export
        # Older folders did not record it. Their built-in detectors nearly all had a model card.
        is_built_in = self.execution.provider and not self.setting.plugins
        return "" if is_built_in else Detector.cannot_export

    def evaluate(self, dataset: Dataset | None = None, is_swept: bool = False) -> Evaluation:
        """Score the stored boxes again, on all the images or some, for further metrics.

        With `is_swept`, they are the boxes of the better NMS that the row's sweep found.
        """
        predictions = self.stored.predictions(is_swept)
        max_detections = self.manifest.data.max_detections
        return evaluate(dataset or self.dataset, predictions, max_detections=max_detections)

    @cached_property
    def resampled(self) -> Resampled:
        """The AP on `judged_images` in each bootstrap resample.

        Subtract another row's `resampled` to get a paired difference.
        """
        return self.evaluate(self.judged_images).resampled()

    @cached_property
    def judged(self) -> Accuracy:
        """The accuracy on `judged_images`. It equals `accuracy` if those are all the images."""
        is_as_stored = self.shared_images is None and not self.stored.is_read_only
        if not self.is_scored or (is_as_stored and not self.manifest.data.leaks):
            return self.accuracy
        metrics = defined(self.evaluate(self.judged_images).metrics)
        ap = self.resampled.ap_interval()._replace(value=metrics["AP"])
        ap = ap._replace(low=max(ap.low - self.accuracy.selection_bias, 0.0))
        return replace(self.accuracy, ap=ap, metrics=metrics)

    @cached_property
    def timing(self) -> Timing:
        """The timed calls on the row's main hardware, or no calls if too few for a median."""
        calls = np.zeros((0, 3))
        if self.latency.p50.is_known:
            table = self.stored.calls()
            table = table[table["hardware"] == self.execution.hardware]
            calls = table[["total_ms", "image", "repeat"]].to_numpy(float)
        return Timing(
            call_ms=calls[:, 0],
            images=calls[:, 1].astype(int),
            processes=calls[:, 2].astype(int),
            batch=self.setting.batch,
            peak_mb=self.memory.peak_mb,
            gpu_peak_mb=0.0 if self.setting.device == "cpu" else self.memory.gpu_peak_mb,
            is_disturbed=self.latency.is_disturbed,
        )

    def call_times(self) -> list[Floats]:
        """Return the milliseconds of each call on a scored image, in one array per repeat."""
        call_ms, images, processes, *_ = self.timing
        is_scored = images < len(self.dataset)
        repeats = np.unique(processes[is_scored])
        return [call_ms[is_scored & (processes == repeat)] for repeat in repeats]

    def has_its_weights(self) -> bool:
        """Return whether the weights that were measured are still at their path, unchanged."""
        path = self.setting.weights_path
        return not path or (Path(path).exists() and not self.weights_have_changed())

    def weights_have_changed(self) -> bool:
        """Return whether the weight files still exist, but differ from those that were measured."""
        files = [Path(file) for file in self.plan.weight_files]
        if not files or not all(file.is_file() for file in files):
            return False
        now = weights_digest(Path(self.setting.weights_path), files)
        return now != self.plan.fingerprint.weights
