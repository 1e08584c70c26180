"""One setting and what was measured of it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from detbench.core.arrays import Floats
from detbench.core.dataset import Dataset
from detbench.metrics.bootstrap import Resampled
from detbench.metrics.evaluation import Evaluation, defined, evaluate
from detbench.plugin.setting import Setting
from detbench.plugin.weights import weights_digest
from detbench.store.manifest import Manifest, PlannedRow
from detbench.store.outcome import Accuracy, Caveat, Execution, Latency, Memory, Status
from detbench.store.stored_row import StoredRow


class Label(NamedTuple):
    """The words that tell a row from those that it is shown with."""

    detector: str = ""
    setting: str = ""
    nms: str = ""
    run: str = ""
    """Set among rows of several runs."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Row:
    """One setting's results. A figure that was not measured is NaN.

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
    shared_basis: Dataset | None = None
    """Set when it is judged beside rows of another run, on that run's terms."""

    @classmethod
    def of(cls, stored: StoredRow) -> "Row":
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
        ap, p50 = self.accuracy.ap.value, self.latency.p50.value
        return f"<Row {self.number}, {self.name}: {self.status}, AP {ap:.3f}, p50 {p50:.3g} ms>"

    @property
    def name(self) -> str:
        return f"{self.label.detector} {self.label.setting}".strip()

    @property
    def reference(self) -> str:
        """Its number; among rows of several runs, with its run."""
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
        """Whether it was scored on the images as they are, and so may be chosen."""
        return self.is_scored and not self.setting.corruption

    @property
    def has_candidates(self) -> bool:
        """Whether its NMS can be replayed."""
        return self.is_scored and not self.setting.is_file and self.stored.has_candidates()

    @property
    def runtime(self) -> str:
        """The setting's runtime, or `own` if the detector turned out to bring one."""
        has_loaded = bool(self.execution.hardware)
        return "own" if has_loaded and not self.execution.provider else self.setting.runtime

    @property
    def basis(self) -> Dataset:
        """The images that verdicts rest on, with their groups."""
        return self.shared_basis or self.stored.run.judged_dataset

    def evaluate(self, dataset: Dataset | None = None) -> Evaluation:
        """Score the stored boxes again, on all the images or some, for further metrics."""
        cap = self.manifest.data.max_detections
        return evaluate(dataset or self.dataset, self.stored.predictions(), max_detections=cap)

    @cached_property
    def resampled(self) -> Resampled:
        """Its AP on `basis` in each resample. Subtract another row's for a paired difference."""
        return self.evaluate(self.basis).resampled()

    @cached_property
    def judged(self) -> Accuracy:
        """Its accuracy on `basis`, which is `accuracy` unless some images are also in training."""
        is_as_stored = self.shared_basis is None and self.plan.format_1_index is None
        if not self.is_scored or (is_as_stored and not self.manifest.data.leaks):
            return self.accuracy
        metrics = defined(self.evaluate(self.basis).metrics)
        ap = self.resampled.ap_interval()._replace(value=metrics["AP"])
        ap = ap._replace(low=max(ap.low - self.accuracy.optimism, 0.0))
        return replace(self.accuracy, ap=ap, metrics=metrics)

    def call_times(self) -> list[Floats]:
        """Milliseconds per call, one array per repeat, on the row's own hardware."""
        if not self.latency.p50.is_known:
            return []
        calls = self.stored.calls()
        calls = calls[calls["hardware"] == self.execution.hardware]
        return [times.to_numpy(float) for _, times in calls.groupby("repeat")["total_ms"]]

    def weights_have_changed(self) -> bool:
        """Whether its weights are still at their path, but are no longer those measured."""
        files = [Path(file) for file in self.plan.weight_files]
        if not files or not all(file.is_file() for file in files):
            return False
        now = weights_digest(Path(self.setting.weights_path), files)
        return now != self.plan.fingerprint.weights
