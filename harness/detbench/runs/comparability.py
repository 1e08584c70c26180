"""Decide whether the figures of two rows (detectors under a setting each) can be compared."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.runs.row import Row
from detbench.runs.store.manifest import Manifest


class Obstacle(Enum):
    """A reason why a figure cannot be compared between two rows."""

    OTHER_IMAGES = auto()
    OTHER_LABELS = auto()
    OTHER_SAMPLE = auto()
    """The earlier run took the first images, where `--limit` now takes a seeded sample."""
    OTHER_CAP = auto()
    """The runs' AP counts different maximum numbers of detections."""
    ALL_COPIES = auto()
    """Nearly every image is also in a split that training uses."""
    OTHER_HARDWARE = auto()
    DISTURBED = auto()
    """A row's timing is flagged."""
    FEW_CALLS = auto()
    FEW_GROUPS = auto()
    NOT_TIMED = auto()
    FEW_IMAGES = auto()
    FEW_REPEATS = auto()


def image_obstacle(first: Row, second: Row) -> Obstacle | None:
    """Return how two rows' images differ, or `None` if they are the same.

    The images' hashes are compared. If a run has no hash, the image ids are compared instead.
    """
    hashes = {row.manifest.data.images_sha256 for row in (first, second)}
    if len(hashes) == 1 and "" not in hashes:
        return None
    if len(hashes - {""}) < 2 and list(first.dataset.image_ids) == list(second.dataset.image_ids):
        return None
    limits = {row.manifest.config.limit for row in (first, second)}
    is_sampled = {row.manifest.data.sampled_from is not None for row in (first, second)}
    is_new_sample = len(limits) == 1 and None not in limits and len(is_sampled) == 2
    return Obstacle.OTHER_SAMPLE if is_new_sample else Obstacle.OTHER_IMAGES


def data_obstacle(first: Row, second: Row) -> Obstacle | None:
    """Return why two rows' accuracy cannot be compared, or `None` if it can."""
    first_data = first.manifest.data
    second_data = second.manifest.data
    if first_data is second_data:
        return None
    if obstacle := image_obstacle(first, second):
        return obstacle
    if first_data.labels_sha256 != second_data.labels_sha256:
        return Obstacle.OTHER_LABELS
    return Obstacle.OTHER_CAP if first_data.max_detections != second_data.max_detections else None


def require_same_data(rows: Sequence[Row], purpose: str) -> None:
    """Raise unless all rows were scored on the same data. `purpose` follows "cannot"."""
    # A run of predictions alone has no hash of its images, so it cannot stand for the rest.
    reference = max(rows, key=lambda row: bool(row.manifest.data.images_sha256))
    for row in rows:
        if obstacle := data_obstacle(reference, row):
            names = {
                Obstacle.OTHER_LABELS: "labels or classes",
                Obstacle.OTHER_CAP: "maximum numbers of detections",
            }
            what = names.get(obstacle, "images")
            raise DetbenchError(
                f"{reference.run_folder} and {row.run_folder} cannot {purpose}: the {what} differ"
            )


def rival_hardware(rows: Iterable[Row]) -> tuple[Row, Row] | None:
    """Return two timed rows from different machines, or `None` if there is no such pair.

    A machine's CPU and its GPUs count as one machine.
    """
    first_on_device: dict[str, Row] = {}
    timed = [row for row in rows if row.latency.samples]
    for row in timed:
        if _processor(timed[0]) != _processor(row):
            return timed[0], row
        same_device = first_on_device.setdefault(row.setting.device, row)
        if same_device.execution.hardware != row.execution.hardware:
            return same_device, row
    return None


def _processor(row: Row) -> str:
    return row.execution.hardware.partition(" + ")[0]


def on_common_images(rows: Sequence[Row]) -> list[Row]:
    """Return the rows, all set to be judged on the same images and image groups.

    The rows must have the same data. Their runs can still differ in the training copies and groups
    that they found: a run may be older, or have had no training split. The strictest run is used,
    which has the fewest images and then the fewest groups.
    """
    datasets = list({id(row.judged_images): row.judged_images for row in rows}.values())
    if all(_have_same_groups(datasets[0], other) for other in datasets[1:]):
        return list(rows)
    strictest = min(datasets, key=lambda dataset: (len(dataset), _group_count(dataset)))
    return [replace(row, shared_images=strictest) for row in rows]


def _group_count(dataset: Dataset) -> float:
    return dataset.grouping.size if dataset.grouping else np.inf


def _have_same_groups(first: Dataset, second: Dataset) -> bool:
    """Return whether two datasets have the same images, in the same known groups."""
    if first.grouping is None or second.grouping is None:
        return False
    same_groups = np.array_equal(first.grouping.groups, second.grouping.groups)
    return same_groups and list(first.image_ids) == list(second.image_ids)


def current_rows(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that are neither replaced nor excluded, or all rows if none is left."""
    runs = {row.run_folder: row.stored.run for row in rows}
    set_aside = {
        folder: replaced_rows(run.manifest).union(run.requirements.excluded_rows)
        for folder, run in runs.items()
    }
    return [row for row in rows if row.number not in set_aside[row.run_folder]] or list(rows)


def replaced_rows(manifest: Manifest) -> set[int]:
    """Return the numbers of the rows whose model is no longer the one that its name stands for.

    A later command has found other weights at the same path, or has measured the same setting
    again because its code had changed.
    """
    plans = {plan.number: plan for plan in manifest.rows if not plan.refusal}
    latest_weights = {}
    latest_key = {}
    for command in manifest.invocations:
        for plan in filter(None, map(plans.get, command.requested)):
            latest_weights[plan.setting.detector, plan.setting.weights] = plan.fingerprint.weights
            latest_key[plan.setting] = plan.fingerprint.key

    replaced = set()
    for number, plan in plans.items():
        weights = latest_weights.get((plan.setting.detector, plan.setting.weights))
        has_other_weights = weights not in (None, plan.fingerprint.weights)
        if has_other_weights or latest_key.get(plan.setting) not in (None, plan.fingerprint.key):
            replaced.add(number)
    return replaced
