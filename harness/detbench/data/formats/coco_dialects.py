"""Correct for the tools and datasets whose COCO files mean something that standard COCO does not.

The dialects are meaningless areas, rotated boxes, CVAT's `iscrowd` on every mask, Pascal VOC's
`difficult`, Roboflow's parent category and LVIS's federated labels. Functions that take `notes`
append messages for the user to it.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detbench.core.arrays import Floats
from detbench.core.dataset import Category, Dataset, Objects
from detbench.core.errors import DetbenchError, counted
from detbench.data.ids import UNKNOWN, find_ids
from detbench.data.shapes import box_of_mask, box_of_rotated

BEYOND_ANY_IMAGE_PIXELS = 1e6  # Set by judgement: a box that reaches this far covers any image.
PROBED_ROWS = 100  # Set by judgement: about this many annotations are checked for a score.


class Attributes(msgspec.Struct):
    """An annotation's `attributes` as CVAT writes them. CVAT always includes `occluded`."""

    rotation: float | None = None
    occluded: Any = None
    is_crowd: Any = None


def correct_dialect(dataset: Dataset, content: Any, path: Path) -> Dataset:
    """Return the dataset with every dialect corrected, and with a note on each correction.

    `content` is the decoded `CocoFile`, and `dataset` is that file as standard COCO would read it.
    """
    rows = content.annotations
    notes: list[str] = []
    attributes = {
        index: _attributes(row.attributes) for index, row in enumerate(rows) if row.attributes
    }
    objects = _with_true_areas(dataset.objects, notes)
    if rotated := _rotated_boxes(rows, attributes, objects.xywh, path):
        indices = list(rotated)
        xywh = objects.xywh.copy()
        xywh[indices] = list(rotated.values())
        area = objects.area.copy()
        area[indices] = xywh[indices, 2] * xywh[indices, 3]
        objects = replace(objects, xywh=xywh, area=area)
        notes.append(f"Rotated boxes are scored by their upright hulls: {len(rotated):,}.")
    objects = _without_false_crowds(objects, attributes, notes)
    if objects.difficult.any():
        marked = objects.difficult
        objects = replace(objects, difficult=np.zeros_like(marked), difficult_in_voc=marked)
        notes.append(f"Only the VOC protocols excuse the {marked.sum():,} marked `difficult`.")
    if any(row.score for row in rows[:: max(1, len(rows) // PROBED_ROWS)]):
        notes.append("The labels have scores, as a model's output does.")
    dataset = replace(dataset, objects=objects, categories=_mark_parent_category(dataset, content))
    if dataset.federated:
        dataset = replace(dataset, objects=_with_lvis_crowds(dataset, content.images, path))
        notes.append("As in LVIS, each class is scored only in the images checked for it.")
    return replace(dataset, notes=tuple(notes))


def _attributes(raw: msgspec.Raw) -> Attributes:
    try:
        return msgspec.json.decode(raw, type=Attributes, strict=False)
    except msgspec.ValidationError:  # another tool's attributes, such as a list of tags
        return Attributes()


def _with_true_areas(objects: Objects, notes: list[str]) -> Objects:
    """Replace `area` by width times height if the file's areas are a constant or are fractions."""
    box_areas = objects.xywh[:, 2] * objects.xywh[:, 3]
    if len(objects) < 2 or np.ptp(box_areas) == 0:
        return objects
    is_constant = np.ptp(objects.area) == 0
    is_fraction = objects.area.max() <= 1 < box_areas.max()
    if not (is_constant or is_fraction):
        return objects
    notes.append("The file's `area` is not in pixels, so object sizes are width times height.")
    return replace(objects, area=box_areas)


def _rotated_boxes(
    rows: Sequence[Any], attributes: dict[int, Attributes], xywh: Floats, path: Path
) -> dict[int, Sequence[float]]:
    """Return the axis-aligned xywh box of each rotated annotation, keyed by row index.

    CVAT's `attributes.rotation` is in degrees about the centre. A top-level `rotation` or `angle`
    has no agreed meaning, so the box is then taken from the segmentation.
    """
    rotated: dict[int, Sequence[float]] = {
        index: box_of_rotated(xywh[index].tolist(), extras.rotation)
        for index, extras in attributes.items()
        if extras.rotation and not rows[index].iscrowd  # a mask's box is upright already
    }
    for index in [index for index, row in enumerate(rows) if row.rotation or row.angle]:
        try:
            rotated[index] = box_of_mask(rows[index].segmentation)
        except ValueError:
            raise DetbenchError(
                f"{path}: annotation {index + 1} has a rotation, whose unit and pivot differ "
                "between tools. Export polygons, or give it in degrees as attributes.rotation."
            ) from None
    return rotated


def _without_false_crowds(
    objects: Objects, attributes: dict[int, Attributes], notes: list[str]
) -> Objects:
    """Clear `iscrowd` on run-length masks that are really single objects.

    Some tools, CVAT among them, set it on every run-length mask. It is cleared if every object in
    the file is a crowd, or if the annotation has CVAT's attributes without `is_crowd`.
    """
    if objects.masks is None:
        return objects
    all_are_crowds = objects.crowd.all()
    single = []
    for index in np.flatnonzero(objects.crowd).tolist():
        extras = attributes.get(index, Attributes())
        is_from_cvat = extras.occluded is not None and not extras.is_crowd
        # A run-length mask is a JSON object, while polygons are a list.
        if (all_are_crowds or is_from_cvat) and bytes(objects.masks[index]).startswith(b"{"):
            single.append(index)
    if not single:
        return objects
    crowd = objects.crowd.copy()
    crowd[single] = False
    masks = counted(len(single), "run-length mask")
    notes.append(f"Scored as single objects despite iscrowd, which CVAT sets on all: {masks}.")
    return replace(objects, crowd=crowd)


def _mark_parent_category(dataset: Dataset, content: Any) -> tuple[Category, ...]:
    """Mark the first category as a parent if it has no objects and heads all the others.

    Roboflow's exports begin with such a category, as the `supercategory` of the real classes.
    """
    if len(dataset.categories) < 2:
        return dataset.categories
    first, *others = dataset.categories
    heads_all = all(category.supercategory == first.name for category in content.categories[1:])
    return first._replace(is_parent=heads_all and 0 not in dataset.objects.label), *others


def _with_lvis_crowds(dataset: Dataset, images: Sequence[dict[str, Any]], path: Path) -> Objects:
    """Return the objects, plus crowd regions that record which classes LVIS checked in each image.

    A federated dataset scores a class only in the images where it has a box. So a class that is
    known to be absent gets an empty crowd, which makes its false positives count. A class that is
    not labelled exhaustively gets a crowd over the whole image, which excuses its unmatched
    detections.
    """
    regions = {
        "neg_category_ids": [0.0] * 4,
        "not_exhaustive_category_ids": [-BEYOND_ANY_IMAGE_PIXELS] * 2
        + [2 * BEYOND_ANY_IMAGE_PIXELS] * 2,
    }
    image_indices = []
    category_ids = []
    xywh = []
    masks = []
    for index, (entry, (width, height)) in enumerate(
        zip(images, dataset.sizes.tolist(), strict=True)
    ):
        for key, region in regions.items():
            if not isinstance(listed := entry.get(key) or [], list):
                raise DetbenchError(f"{path}: image {entry['id']!r}: {key} is not a list")
            outline = [0, 0, width, 0, width, height, 0, height] if any(region) else [0] * 6
            image_indices += [index] * len(listed)
            category_ids += listed
            xywh += [region] * len(listed)
            masks += [msgspec.Raw(msgspec.json.encode([outline]))] * len(listed)
    labels = find_ids(list(map(str, category_ids)), [str(c.id) for c in dataset.categories])
    crowds = Objects.plain(image_indices, labels, xywh)
    crowds = replace(crowds, crowd=~crowds.crowd, masks=np.fromiter(masks, object, len(masks)))
    return dataset.objects.followed_by(crowds.take(labels != UNKNOWN))
