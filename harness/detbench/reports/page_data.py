"""What the page's script draws for one row: curves, and boxes on a few images."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.core.images import read_image
from detbench.metrics.evaluation import FALSE_ALARM, IGNORED, Evaluation
from detbench.metrics.thresholds import RankedBoxes
from detbench.runs.row import Row

CURVE_CLASSES = 100
EXAMPLES, IMAGE_SIDE, MOST_BOXES = 3, 720, 400
FIRST_IMAGES, A_HANDFUL = 16, 8


def commonest_classes(dataset: Dataset) -> list[int]:
    counts = dataset.objects_per_class()
    order = np.argsort(-counts, kind="stable")[:CURVE_CLASSES]
    return [int(label) for label in order if counts[label]]


def curves_of(evaluation: Evaluation) -> dict[str, Any]:
    labels, precision = commonest_classes(evaluation.dataset), evaluation.curves.precision[:, 0, 0]
    curves = np.vstack([np.nanmean(precision, 0), precision[labels]])
    return {
        "curves": (1000 * curves).round().astype(int).tolist(),
        "bins": RankedBoxes.of(evaluation).calibration()[1],
    }


@dataclass
class Confident:
    """A row's boxes from its threshold up."""

    boxes: Predictions
    partners: Ints

    @classmethod
    def of(cls, evaluation: Evaluation, thresholds: Floats) -> "Confident":
        """Keep the boxes whose scores reach their class's entry in `thresholds`."""
        found = evaluation.predictions
        shown = (found.scores >= thresholds[found.label]) & (evaluation.partners != IGNORED)
        return cls(evaluation.predictions.take(shown), evaluation.partners[shown])

    def missed(self) -> Bools:
        missed = self.boxes.dataset.objects.required.copy()
        missed[self.partners[self.partners >= 0]] = False
        return missed

    def per_image(self, objects: Bools) -> tuple[Ints, Ints]:
        """How many of these objects each image has, and how many false alarms."""
        dataset, is_false = self.boxes.dataset, self.partners == FALSE_ALARM
        images = dataset.objects.image[objects], self.boxes.image[is_false]
        first, second = (np.bincount(of, minlength=len(dataset)) for of in images)
        return first, second

    def drawn(self, image: int) -> list[list[Any]]:
        """x, y, width, height, kind and label, of each box and each missed object."""
        dataset, boxes = self.boxes.dataset, self.boxes
        rows = np.flatnonzero(boxes.image == image)[:MOST_BOXES]
        missed = np.flatnonzero((dataset.objects.image == image) & self.missed())[:MOST_BOXES]
        kinds = [*np.where(self.partners[rows] >= 0, "found", "false").tolist()]
        kinds += ["missed"] * len(missed)
        xywh = np.vstack([boxes.xywh[rows], dataset.objects.xywh[missed]]).round(1).tolist()
        labels = *boxes.label[rows], *dataset.objects.label[missed]
        return [
            [*box, kind, dataset.class_names[label]]
            for box, kind, label in zip(xywh, kinds, labels, strict=True)
        ]


def telling_images(first: Confident, second: Confident | None) -> list[int]:
    """Those on which two rows disagree most; and then, those on which the first errs most."""
    missed, false = first.per_image(first.missed())
    apart = np.zeros_like(missed)
    if second:
        by_one, their_false = second.per_image(first.missed() != second.missed())
        apart = by_one + np.abs(false - their_false)
    return list(np.lexsort([-(missed + false), -apart])[:EXAMPLES].tolist())


def thumbnail(dataset: Dataset, image: int, with_pixels: bool) -> dict[str, Any]:
    """Its name and size; and its pixels, smaller, if they are wanted and can still be read."""
    boxes = dataset.objects.xywh[dataset.objects.image == image]
    extent = (boxes[:, :2] + boxes[:, 2:]).max(0, initial=1)
    size = dataset.sizes[image] if dataset.sizes[image].all() else extent
    entry: dict[str, Any] = {"name": str(dataset.image_ids[image]), "size": size.tolist()}
    if not with_pixels:
        return entry
    entry["name"] = Path(dataset.files[image]).name or entry["name"]
    try:
        picture = Image.fromarray(read_image(dataset.path_of(image)))
    except DetbenchError:
        return entry
    entry["size"], packed = picture.size, io.BytesIO()
    picture.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
    picture.save(packed, "JPEG", quality=78)
    return entry | {"jpeg": base64.b64encode(packed.getvalue()).decode()}


def image_to_explore(row: Row) -> int:
    """One with a handful of objects, among the first that ran, which are quick to read."""
    first = row.stored.run.image_order[:FIRST_IMAGES]
    counts = np.bincount(row.dataset.objects.image, minlength=len(row.dataset))[first]
    return int(first[np.abs(counts - A_HANDFUL).argmin()])


def candidates_of(row: Row, image: int) -> dict[str, Any] | None:
    """The best on an image, exactly as they were stored."""
    [found], [transform], _ = row.stored.candidates(np.array([image]))
    best = found[np.argsort(-found.scores, kind="stable")[:MOST_BOXES]]
    names, recipe = row.stored.description().class_names, row.execution.recipe
    if not len(best):
        return None
    return {
        "transform": transform.tolist(),
        "single": best.xyxy.dtype == np.float32,
        "xyxy": best.xyxy.tolist(),
        "scores": best.scores.tolist(),
        "labels": best.labels.tolist(),
        "names": {label: names[label] for label in set(best.labels.tolist())},
        "total": len(found),
        "iou": recipe and recipe.iou,
    }
