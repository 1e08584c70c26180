"""What the page shows about one row, and about the images where two rows disagree."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from detbench.analysis.error_types import NOTHING, confusions, find_errors
from detbench.analysis.thresholds import Goal, Outcomes
from detbench.core.arrays import Bools, Ints
from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.core.images import read_image
from detbench.metrics.evaluation import FALSE_ALARM, IGNORED
from detbench.render.readings import readings
from detbench.results.row import Row

CURVE_CLASSES, CONFUSION_CLASSES = 100, 8
DISAGREEMENTS, IMAGE_SIDE, MOST_BOXES = 4, 720, 1000


def commonest_classes(dataset: Dataset, most: int) -> list[int]:
    counts = dataset.objects_per_class()
    return [int(label) for label in np.argsort(-counts, kind="stable")[:most] if counts[label]]


@dataclass
class Shown:
    """A row's boxes at its best-F1 threshold."""

    row: Row
    boxes: Predictions
    partners: Ints

    def found(self) -> Bools:
        found = np.zeros(len(self.boxes.dataset.objects), bool)
        found[self.partners[self.partners >= 0]] = True
        return found

    def false_alarms(self) -> Ints:
        return np.bincount(
            self.boxes.image[self.partners == FALSE_ALARM], minlength=len(self.boxes.dataset)
        )


def analyse(row: Row) -> tuple[dict[str, Any], Shown]:
    evaluation = row.evaluate()
    errors, outcomes = find_errors(evaluation), Outcomes.of(evaluation)
    threshold = float(np.nan_to_num(outcomes.threshold(Goal()), nan=-np.inf, neginf=-np.inf))
    calibration_error, bins = outcomes.calibration()
    labels = commonest_classes(evaluation.dataset, CURVE_CLASSES)
    precision = evaluation.curves.precision[:, 0, 0]
    curves = np.vstack([np.nanmean(precision, 0), precision[labels]])

    named = labels[:CONFUSION_CLASSES]
    place = {label: at for at, label in enumerate(named)} | {NOTHING: len(named) + 1}
    matrix = np.zeros((len(named) + 2,) * 2, int)  # then all other classes, then nothing
    for (truth, predicted), count in confusions(evaluation, errors, threshold).items():
        matrix[place.get(truth, len(named)), place.get(predicted, len(named))] += count
    details = {
        "curves": (1000 * curves).round().astype(int).tolist(),
        "class_ap50": [evaluation.metrics["AP50"], *evaluation.by_class["AP50"][labels].tolist()],
        "errors": errors.gain,
        "error_counts": errors.counts,
        "threshold": threshold,
        "operating": outcomes.at(threshold),
        "confusion": matrix.tolist(),
        "ece": calibration_error,
        "bins": bins,
        "readings": readings(evaluation, errors, calibration_error),
    }
    shown = (evaluation.predictions.scores >= threshold) & (evaluation.partners != IGNORED)
    return details, Shown(row, evaluation.predictions.take(shown), evaluation.partners[shown])


class Thumbnails:
    """Embeds each image once, smaller, and only if images are wanted and can still be read."""

    def __init__(self, dataset: Dataset, wanted: bool) -> None:
        self._dataset, self._wanted = dataset, wanted
        self.embedded: dict[int, dict[str, Any]] = {}

    def add(self, image: int) -> int:
        if image not in self.embedded:
            boxes = self._dataset.objects.xywh[self._dataset.objects.image == image]
            extent = (boxes[:, :2] + boxes[:, 2:]).max(0, initial=1)
            size = self._dataset.sizes[image] if self._dataset.sizes[image].all() else extent
            entry = {"name": str(self._dataset.image_ids[image]), "size": size.tolist()}
            self.embedded[image] = entry | (self._pixels(image) if self._wanted else {})
        return image

    def _pixels(self, image: int) -> dict[str, Any]:
        try:
            picture = Image.fromarray(read_image(self._dataset.path_of(image)))
        except DetbenchError:
            return {}
        size, packed = picture.size, io.BytesIO()
        picture.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
        picture.save(packed, "JPEG", quality=78)
        return {"size": size, "jpeg": base64.b64encode(packed.getvalue()).decode()}


def disagreements(first: Shown, second: Shown, images: Thumbnails) -> list[dict[str, Any]]:
    """The images with most objects that only one finds, plus the gap in false alarms."""
    dataset = first.boxes.dataset
    objects = dataset.objects
    apart = np.bincount(objects.image[first.found() != second.found()], minlength=len(dataset))
    apart += np.abs(first.false_alarms() - second.false_alarms())

    def drawn(side: Shown, image: int) -> list[list[Any]]:
        rows = np.flatnonzero(side.boxes.image == image)[:MOST_BOXES]
        missed = np.flatnonzero((objects.image == image) & objects.required & ~side.found())
        kinds = np.where(side.partners[rows] >= 0, "hit", "false").tolist() + ["missed"] * len(
            missed
        )
        xywh = np.vstack([side.boxes.xywh[rows], objects.xywh[missed]]).round(1).tolist()
        names = [
            dataset.class_names[label]
            for label in (*side.boxes.label[rows], *objects.label[missed])
        ]
        return [[*box, kind, name] for box, kind, name in zip(xywh, kinds, names, strict=True)]

    worst = [
        int(image) for image in np.argsort(-apart, kind="stable")[:DISAGREEMENTS] if apart[image]
    ]
    return [
        {"image": images.add(at), "sides": [drawn(first, at), drawn(second, at)]} for at in worst
    ]


def explorer(row: Row, images: Thumbnails) -> dict[str, Any]:
    """The best candidates on an image with a handful of objects, exactly as they were stored."""
    dataset = row.dataset
    counts = np.bincount(dataset.objects.image, minlength=len(dataset))
    image = int(np.abs(counts - 8).argmin())
    [found], [transform], _ = row.stored.candidates(np.array([image]))
    best = found[np.argsort(-found.scores, kind="stable")[:MOST_BOXES]]
    names, recipe = row.stored.description().class_names, row.execution.recipe
    return {
        "name": row.label.detector,
        "row": row.number,
        "image": images.add(image),
        "position": image,
        "transform": transform.tolist(),
        "single": best.xyxy.dtype == np.float32,
        "xyxy": best.xyxy.tolist(),
        "scores": best.scores.tolist(),
        "labels": best.labels.tolist(),
        "names": {label: names[label] for label in set(best.labels.tolist())},
        "total": len(found),
        "iou": recipe and recipe.iou,
    }
