"""Count what a dataset holds and list what looks wrong in it, for `detbench inspect`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec
import numpy as np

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

# Set by judgement: a box may leave its image by this much, which allows for rounding and for VOC's
# counting of pixels from 1.
SLACK_PX = 1


class ClassCounts(msgspec.Struct, frozen=True):
    """How often one class occurs. All counts but `ignored` are of objects that must be found."""

    name: str
    objects: int
    images: int = msgspec.field(name="photos")
    small: int
    """Objects with an area under 32² pixels. `medium` is under 96², and `large` is the rest."""
    medium: int
    large: int
    ignored: int
    """Crowds and difficult objects."""


class Copy(msgspec.Struct, frozen=True):
    """An image that has a copy in a split that training uses."""

    image: str
    split: str
    """The split that holds the copy."""
    copy: str
    """The copy's file name."""


class Inspection(msgspec.Struct, Tabular, frozen=True):
    """The result of `detbench.inspect`."""

    name: str
    split: str
    format: str
    notes: tuple[str, ...]
    """What was repaired or skipped while the labels were read."""
    images: int = msgspec.field(name="photos")
    objects: int
    groups: int
    """The number of groups of related images, such as videos. An unrelated image is one group."""
    group_sources: tuple[str, ...]
    """What the groups were formed from, such as a field's name or `near-duplicates`."""
    copies: list[Copy]
    classes: list[ClassCounts]
    findings: dict[str, list[str]]
    """For each kind of problem, the image of every case."""
    anchors: list[list[float]]
    """The widths and heights of clustered anchor boxes, in the images' own pixels."""
    anchor_fit: float | None
    """The mean IoU between an object's shape and its best anchor."""
    suspect_labels: list[Suspect] | None = None
    """Labels that may be wrong, the likeliest first. This is `None` unless a run was given."""

    @property
    def table(self) -> "pd.DataFrame":
        """A table with the counts of each class."""
        import pandas as pd

        return pd.DataFrame(map(msgspec.structs.asdict, self.classes))


def inspect_dataset(
    dataset: Dataset, max_detections: int, leaks: Mapping[int, Leak], suspects: list[Suspect] | None
) -> Inspection:
    """Count a dataset's objects, cluster their shapes into anchors, and list its problems.

    Args:
        dataset: The labels to inspect.
        max_detections: An image with more objects of one class than this is reported.
        leaks: The copies in training splits, by the position of the image in `dataset`.
        suspects: The labels that detectors disagree with, if any were run.
    """
    objects = dataset.objects
    shapes = objects.xywh[objects.required, 2:]
    anchors = cluster_anchors(shapes)
    grouping = grouping_of(dataset)
    return Inspection(
        name=dataset.name,
        split=dataset.split,
        format=dataset.format,
        notes=dataset.notes,
        images=len(dataset),
        objects=len(objects),
        groups=grouping.size,
        group_sources=grouping.sources,
        copies=[Copy(dataset.files[image], *leak) for image, leak in leaks.items()],
        classes=_class_counts(dataset),
        findings=_findings(dataset, max_detections),
        anchors=anchors.round(1).tolist(),
        anchor_fit=float(shape_iou(shapes, anchors).max(1).mean()) if len(anchors) else None,
        suspect_labels=suspects,
    )


def _class_counts(dataset: Dataset) -> list[ClassCounts]:
    """Count each class's objects, images, sizes and ignored objects."""
    objects = dataset.objects
    labels = objects.label[objects.required]
    size = np.digitize(objects.area[objects.required], (32**2, 96**2))
    # Each entry lists the labels to be counted for one field of `ClassCounts`, in its order.
    labels_by_field = (
        labels,
        dataset.class_counts()[1],
        *(labels[size == i] for i in range(3)),
        objects.label[~objects.required],
    )
    classes = len(dataset.class_names)
    columns = (np.bincount(each, minlength=classes).tolist() for each in labels_by_field)
    return list(map(ClassCounts, dataset.class_names, *columns))


def _findings(dataset: Dataset, max_detections: int) -> dict[str, list[str]]:
    """Return, for each kind of problem, the file name or id of the image of every case."""
    objects = dataset.objects.take(~dataset.objects.crowd)
    xyxy = xywh_to_xyxy(objects.xywh)
    image_sizes = dataset.sizes[objects.image]  # 0 where the size is unknown
    is_past_end = (xyxy[:, 2:] > image_sizes + SLACK_PX) & (image_sizes > 0)
    is_outside = (is_past_end | (xyxy[:, :2] < -SLACK_PX)).any(1)

    # Sorting puts each duplicate right after its original.
    rows = np.column_stack([objects.image, objects.label, objects.xywh])
    rows = rows[np.lexsort(rows.T[::-1])]
    is_duplicate = (rows[1:] == rows[:-1]).all(1)

    counted_images, _, counts = dataset.class_counts()
    too_dense = np.unique(counted_images[counts > max_detections])
    cases = {
        "backgrounds": np.setdiff1d(np.arange(len(dataset)), objects.image),
        "zero-size boxes": objects.image[(objects.xywh[:, 2:] == 0).any(1)],
        "duplicate boxes": rows[1:, 0][is_duplicate].astype(int),
        "boxes outside the image": objects.image[is_outside],
        f"images with over {max_detections} objects of a class": too_dense,
    }
    return {
        kind: [dataset.files[image] or str(dataset.image_ids[image]) for image in images]
        for kind, images in cases.items()
    } | {"missing or unusable images": image_faults(dataset)}
