"""What tools mean by the COCO files that they write, where that is not what COCO means."""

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
from detbench.data.shapes import box_of_mask, turned_box

EVERYWHERE = 1e6  # pixels


class Attributes(msgspec.Struct):
    """CVAT's, which always have `occluded`."""

    rotation: float | None = None
    occluded: Any = None
    is_crowd: Any = None


def mended(dataset: Dataset, content: Any, path: Path) -> Dataset:
    """`dataset` is the `CocoFile` `content` as COCO would read it."""
    rows, objects, notes = content.annotations, dataset.objects, list[str]()
    attributes = {at: _attributes(row.attributes) for at, row in enumerate(rows) if row.attributes}
    objects = _with_true_areas(objects, notes)
    if turned := _turned_boxes(rows, attributes, objects.xywh, path):
        at, xywh, area = list(turned), objects.xywh.copy(), objects.area.copy()
        xywh[at] = list(turned.values())
        area[at] = xywh[at, 2] * xywh[at, 3]
        objects = replace(objects, xywh=xywh, area=area)
        notes.append(f"Rotated boxes are scored by their upright hulls: {len(turned):,}.")
    objects = _without_false_crowds(objects, attributes, notes)
    if objects.difficult.any():
        marked = objects.difficult
        objects = replace(objects, difficult=np.zeros_like(marked), difficult_in_voc=marked)
        notes.append(f"Only the VOC protocols excuse the {marked.sum():,} marked `difficult`.")
    if any(row.score for row in rows[:: max(1, len(rows) // 100)]):
        notes.append("The labels have scores, as a model's output does.")
    dataset = replace(dataset, objects=objects, categories=_with_parent(dataset, content))
    if dataset.federated:
        dataset = replace(dataset, objects=_with_lvis_crowds(dataset, content.images, path))
        notes.append("As in LVIS, each class is scored only in the images checked for it.")
    return replace(dataset, notes=tuple(notes))


def _attributes(raw: msgspec.Raw) -> Attributes:
    try:
        return msgspec.json.decode(raw, type=Attributes, strict=False)
    except msgspec.ValidationError:  # another tool's, such as a list of tags
        return Attributes()


def _with_true_areas(objects: Objects, notes: list[str]) -> Objects:
    of_boxes = objects.xywh[:, 2] * objects.xywh[:, 3]
    if len(objects) < 2 or np.ptp(of_boxes) == 0:
        return objects
    if np.ptp(objects.area) > 0 and not objects.area.max() <= 1 < of_boxes.max():
        return objects
    notes.append("`area` is no area in pixels here, so sizes are width times height.")
    return replace(objects, area=of_boxes)


def _turned_boxes(
    rows: Sequence[Any], attributes: dict[int, Attributes], xywh: Floats, path: Path
) -> dict[int, Sequence[float]]:
    turned: dict[int, Sequence[float]] = {
        at: turned_box(xywh[at].tolist(), given.rotation)
        for at, given in attributes.items()
        if given.rotation and not rows[at].iscrowd  # a mask's box is upright already
    }
    for at in [at for at, row in enumerate(rows) if row.rotation or row.angle]:
        try:
            turned[at] = box_of_mask(rows[at].segmentation)
        except ValueError:
            raise DetbenchError(
                f"{path}: annotation {at + 1} has a rotation, whose unit and pivot differ between "
                "tools. Export polygons, or give it in degrees as attributes.rotation."
            ) from None
    return turned


def _without_false_crowds(
    objects: Objects, attributes: dict[int, Attributes], notes: list[str]
) -> Objects:
    """Some tools, CVAT among them, set iscrowd on every run-length mask."""
    if objects.masks is None:
        return objects
    are_all, single = objects.crowd.all(), []
    for at in np.flatnonzero(objects.crowd).tolist():
        given = attributes.get(at, Attributes())
        is_from_cvat = given.occluded is not None and not given.is_crowd
        if (are_all or is_from_cvat) and bytes(objects.masks[at]).startswith(b"{"):
            single.append(at)
    if not single:
        return objects
    crowd = objects.crowd.copy()
    crowd[single] = False
    masks = counted(len(single), "run-length mask")
    notes.append(f"Scored as single objects despite iscrowd, which CVAT sets on all: {masks}.")
    return replace(objects, crowd=crowd)


def _with_parent(dataset: Dataset, content: Any) -> tuple[Category, ...]:
    if len(dataset.categories) < 2:
        return dataset.categories
    first, *others = dataset.categories
    heads_all = all(category.supercategory == first.name for category in content.categories[1:])
    return first._replace(is_parent=heads_all and 0 not in dataset.objects.label), *others


def _with_lvis_crowds(dataset: Dataset, images: Sequence[dict[str, Any]], path: Path) -> Objects:
    """Say what was checked with crowds, which excuse the unmatched boxes that lie in them.

    A class that is known to be absent gets an empty one. A class that is not labelled
    exhaustively gets one that covers everything.
    """
    regions = {
        "neg_category_ids": [0.0] * 4,
        "not_exhaustive_category_ids": [-EVERYWHERE] * 2 + [2 * EVERYWHERE] * 2,
    }
    image, numbers, xywh, masks = [], [], [], []
    for at, (entry, (width, height)) in enumerate(zip(images, dataset.sizes.tolist(), strict=True)):
        for key, region in regions.items():
            if not isinstance(listed := entry.get(key) or [], list):
                raise DetbenchError(f"{path}: image {entry['id']!r}: {key} is not a list")
            outline = [0, 0, width, 0, width, height, 0, height] if any(region) else [0] * 6
            image += [at] * len(listed)
            numbers += listed
            xywh += [region] * len(listed)
            masks += [msgspec.Raw(msgspec.json.encode([outline]))] * len(listed)
    label = find_ids(list(map(str, numbers)), [str(c.id) for c in dataset.categories])
    crowds = Objects.plain(image, label, xywh)
    crowds = replace(crowds, crowd=~crowds.crowd, masks=np.fromiter(masks, object, len(masks)))
    return dataset.objects.followed_by(crowds.take(label != UNKNOWN))
