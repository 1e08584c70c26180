"""What a dataset holds, and what looks wrong in it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from detbench.core.arrays import Bools
from detbench.core.boxes import xywh_to_xyxy
from detbench.core.dataset import Dataset
from detbench.core.grid import cluster_anchors, shape_iou
from detbench.core.tables import Tabular
from detbench.data.image_files import image_faults
from detbench.data.similarity.groups import grouping_of
from detbench.data.similarity.leaks import Leak
from detbench.metrics.suspect_labels import Suspect

if TYPE_CHECKING:
    import pandas as pd

_JSON_NAMES = {"images": "photos"}
SLACK_PIXELS = 1  # rounding, and VOC's counting from 1


class ClassCounts(msgspec.Struct, frozen=True, rename=_JSON_NAMES):
    name: str
    objects: int
    images: int
    small: int
    medium: int
    large: int
    ignored: int
    """Crowds and difficult objects."""


class Copy(msgspec.Struct, frozen=True):
    """An image that is also in a split that training uses."""

    image: str
    split: str
    copy: str


class Inspection(msgspec.Struct, Tabular, frozen=True, rename=_JSON_NAMES):
    """The outcome of `inspect`."""

    name: str
    split: str
    format: str
    notes: tuple[str, ...]
    """What the reader mended or passed over."""
    images: int
    objects: int
    groups: int
    """How many groups of images that are not independent, each lone image counting as one."""
    group_sources: tuple[str, ...]
    copies: list[Copy]
    classes: list[ClassCounts]
    findings: dict[str, list[str]]
    """For each kind of oddity, the image of every case."""
    anchors: list[list[float]]
    """Widths and heights in the images' own pixels."""
    anchor_fit: float | None
    """The mean shape IoU of an object with its best anchor."""
    suspect_labels: list[Suspect] | None = None
    """The likeliest first. `None` unless a run was given."""

    @property
    def table(self) -> "pd.DataFrame":
        """The counts of each class."""
        import pandas as pd

        return pd.DataFrame(map(msgspec.structs.asdict, self.classes))


def inspect_dataset(
    dataset: Dataset, max_detections: int, leaks: Mapping[int, Leak], suspects: list[Suspect] | None
) -> Inspection:
    """Count the objects and list the oddities."""
    objects = dataset.objects
    sizes = objects.xywh[objects.required, 2:]
    anchors = cluster_anchors(sizes)
    return Inspection(
        name=dataset.name,
        split=dataset.split,
        format=dataset.format,
        notes=dataset.notes,
        images=len(dataset),
        objects=len(objects),
        groups=grouping_of(dataset).size,
        group_sources=grouping_of(dataset).sources,
        copies=[Copy(dataset.files[image], *leak) for image, leak in leaks.items()],
        classes=_class_counts(dataset),
        findings=_findings(dataset, max_detections),
        anchors=anchors.round(1).tolist(),
        anchor_fit=float(shape_iou(sizes, anchors).max(1).mean()) if len(anchors) else None,
        suspect_labels=suspects,
    )


def _class_counts(dataset: Dataset) -> list[ClassCounts]:
    objects, classes = dataset.objects, len(dataset.class_names)
    required, area = objects.required, objects.area

    def count(rows: Bools) -> list[int]:
        return list(np.bincount(objects.label[rows], minlength=classes).tolist())

    columns = (
        count(required),
        np.bincount(dataset.class_counts()[1], minlength=classes).tolist(),
        count(required & (area < 32**2)),
        count(required & (area >= 32**2) & (area < 96**2)),
        count(required & (area >= 96**2)),
        count(~required),
    )
    return list(map(ClassCounts, dataset.class_names, *columns))


def _findings(dataset: Dataset, cap: int) -> dict[str, list[str]]:
    objects = dataset.objects.take(~dataset.objects.crowd)
    xyxy, bounds = xywh_to_xyxy(objects.xywh), dataset.sizes[objects.image]
    beyond = (xyxy[:, 2:] > bounds + SLACK_PIXELS) & (bounds > 0)
    outside = (beyond | (xyxy[:, :2] < -SLACK_PIXELS)).any(1)
    rows = np.column_stack([objects.image, objects.label, objects.xywh])
    rows = rows[np.lexsort(rows.T[::-1])]
    image_of, _, counts = dataset.class_counts()
    cases = {
        "backgrounds": np.setdiff1d(np.arange(len(dataset)), objects.image),
        "zero-size boxes": objects.image[(objects.xywh[:, 2:] == 0).any(1)],
        "duplicate boxes": rows[1:, 0][(rows[1:] == rows[:-1]).all(1)].astype(int),
        "boxes outside the image": objects.image[outside],
        f"images with over {cap} objects of a class": np.unique(image_of[counts > cap]),
    }
    named = {
        kind: [dataset.files[image] or str(dataset.image_ids[image]) for image in images]
        for kind, images in cases.items()
    }
    return named | {"missing or unusable images": image_faults(dataset)}
