"""Whether two rows' figures may be set beside each other."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.runs.row import Row
from detbench.runs.store.manifest import Manifest


class Obstacle(Enum):
    """Why a figure cannot be compared."""

    OTHER_IMAGES = auto()
    OTHER_LABELS = auto()
    OTHER_SAMPLE = auto()
    """The earlier run took the first images, where `--limit` now takes a seeded sample."""
    OTHER_CAP = auto()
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
    """Whether two rows ran on other images."""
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
    """What keeps two rows' accuracy from being compared, if anything."""
    one, other = first.manifest.data, second.manifest.data
    if one is other:
        return None
    if obstacle := image_obstacle(first, second):
        return obstacle
    if one.labels_sha256 != other.labels_sha256:
        return Obstacle.OTHER_LABELS
    return Obstacle.OTHER_CAP if one.max_detections != other.max_detections else None


def require_same_data(rows: Sequence[Row], purpose: str) -> None:
    """Refuse rows that were not all scored on the same images and labels."""
    # A run of predictions alone has no hash of its images, so it cannot stand for the rest.
    reference = max(rows, key=lambda row: bool(row.manifest.data.images_sha256))
    for row in rows:
        if obstacle := data_obstacle(reference, row):
            names = {Obstacle.OTHER_LABELS: "labels or classes", Obstacle.OTHER_CAP: "caps on AP"}
            what = names.get(obstacle, "images")
            raise DetbenchError(
                f"{reference.run_folder} and {row.run_folder} cannot {purpose}: the {what} differ"
            )


def rival_hardware(rows: Iterable[Row]) -> tuple[Row, Row] | None:
    """Two timed rows from different machines, if any are. One machine's CPU and GPUs agree."""
    first_on: dict[str, Row] = {}
    for row in rows:
        if not row.latency.samples:
            continue
        host = first_on.setdefault("", row)
        if _processor(host) != _processor(row):
            return host, row
        same_device = first_on.setdefault(row.setting.device, row)
        if same_device.execution.hardware != row.execution.hardware:
            return same_device, row
    return None


def _processor(row: Row) -> str:
    return row.execution.hardware.partition(" + ")[0]


def on_common_images(rows: Sequence[Row]) -> list[Row]:
    """The same rows, all judged on the images and groups of the run that knew most about them.

    Runs on the same data can differ in that: one may be older, or have had no training split at
    hand. The rows must have the same data.
    """
    bases = list({id(row.judged_images): row.judged_images for row in rows}.values())
    if all(_are_same(bases[0], other) for other in bases[1:]):
        return list(rows)
    strictest = min(
        bases, key=lambda judged_images: (len(judged_images), _group_count(judged_images))
    )
    return [replace(row, shared_images=strictest) for row in rows]


def _group_count(judged_images: Dataset) -> float:
    return judged_images.grouping.size if judged_images.grouping else np.inf


def _are_same(judged_images: Dataset, other: Dataset) -> bool:
    if judged_images.grouping is None or other.grouping is None:
        return False
    same_groups = np.array_equal(judged_images.grouping.groups, other.grouping.groups)
    return same_groups and list(judged_images.image_ids) == list(other.image_ids)


def current_rows(rows: Sequence[Row]) -> list[Row]:
    """Leave out the rows that are replaced or excluded, unless that is all of them."""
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
