"""One setting and what was measured of it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from detbench.core.arrays import Floats
from detbench.core.dataset import Dataset
from detbench.metrics.bootstrap import Resampled
from detbench.metrics.evaluation import Evaluation, evaluate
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
    """`ok`, `untrained`, `skipped` or `failed`."""
    images: int
    accuracy: Accuracy
    latency: Latency
    memory: Memory
    execution: Execution
    caveats: tuple[Caveat, ...]
    stored: StoredRow
    label: Label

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
    def has_candidates(self) -> bool:
        """Whether its NMS can be replayed."""
        return self.is_scored and not self.setting.is_file and self.stored.has_candidates()

    @property
    def runtime(self) -> str:
        """The setting's runtime, or `own` if the detector turned out to bring one."""
        has_loaded = bool(self.execution.hardware)
        return "own" if has_loaded and not self.execution.provider else self.setting.runtime

    def evaluate(self) -> Evaluation:
        """Score the stored boxes again, for metrics by class and further intervals."""
        return evaluate(self.dataset, self.stored.predictions())

    @cached_property
    def resampled(self) -> Resampled:
        """Its AP in each resample. Subtract another row's for a paired difference."""
        return self.evaluate().resampled()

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
