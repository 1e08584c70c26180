"""What the page shows about one row, and about the photos where two rows disagree."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from detbench.analysis.error_types import NOTHING, confusions, find_errors
from detbench.analysis.readings import readings
from detbench.analysis.thresholds import Goal, Outcomes
from detbench.core.arrays import Bools, Ints
from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.core.images import read_image
from detbench.metrics.evaluation import FALSE_ALARM, IGNORED
from detbench.run.folder import Row

CURVE_CLASSES, CONFUSION_CLASSES = 100, 8
DISAGREEMENTS, PHOTO_SIDE, MOST_BOXES = 4, 720, 1000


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


class Photos:
    """Embeds each photo once, smaller, and only if photos are wanted and can still be read."""

    def __init__(self, dataset: Dataset, wanted: bool) -> None:
        self._dataset, self._wanted = dataset, wanted
        self.embedded: dict[int, dict[str, Any]] = {}

    def add(self, image: int) -> int:
        if image not in self.embedded:
            own = self._dataset.objects.xywh[self._dataset.objects.image == image]
            extent = (own[:, :2] + own[:, 2:]).max(0, initial=1)
            size = self._dataset.sizes[image] if self._dataset.sizes[image].all() else extent
            entry = {"name": str(self._dataset.image_ids[image]), "size": size.tolist()}
            self.embedded[image] = entry | (self._pixels(image) if self._wanted else {})
        return image

    def _pixels(self, image: int) -> dict[str, Any]:
        try:
            photo = Image.fromarray(read_image(self._dataset.path_of(image)))
        except DetbenchError:
            return {}
        size, packed = photo.size, io.BytesIO()
        photo.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        photo.save(packed, "JPEG", quality=78)
        return {"size": size, "jpeg": base64.b64encode(packed.getvalue()).decode()}


def disagreements(first: Shown, second: Shown, photos: Photos) -> list[dict[str, Any]]:
    """The photos with most objects that only one finds, plus the gap in false alarms."""
    dataset = first.boxes.dataset
    objects = dataset.objects
    apart = np.bincount(objects.image[first.found() != second.found()], minlength=len(dataset))
    apart += np.abs(first.false_alarms() - second.false_alarms())

    def drawn(side: Shown, image: int) -> list[list[Any]]:
        own = np.flatnonzero(side.boxes.image == image)[:MOST_BOXES]
        missed = np.flatnonzero((objects.image == image) & objects.required & ~side.found())
        kinds = np.where(side.partners[own] >= 0, "hit", "false").tolist() + ["missed"] * len(
            missed
        )
        xywh = np.vstack([side.boxes.xywh[own], objects.xywh[missed]]).round(1).tolist()
        names = [
            dataset.class_names[label] for label in (*side.boxes.label[own], *objects.label[missed])
        ]
        return [[*box, kind, name] for box, kind, name in zip(xywh, kinds, names, strict=True)]

    worst = [
        int(image) for image in np.argsort(-apart, kind="stable")[:DISAGREEMENTS] if apart[image]
    ]
    return [
        {"photo": photos.add(at), "sides": [drawn(first, at), drawn(second, at)]} for at in worst
    ]


def explorer(row: Row, photos: Photos) -> dict[str, Any]:
    """The best candidates on a photo with a handful of objects, exactly as they were stored."""
    dataset = row.run.dataset
    counts = np.bincount(dataset.objects.image, minlength=len(dataset))
    image = int(np.abs(counts - 8).argmin())
    pieces = zip(row.cell.chunks(len(dataset)), row.run.chunks(row.cell), strict=True)
    span, chunk = next((span, chunk) for span, chunk in pieces if image in span)
    stored = chunk.candidates()
    found = stored.photos[image - span.start]
    best = found[np.argsort(-found.scores, kind="stable")[:MOST_BOXES]]
    names = chunk.facts().class_names
    return {
        "name": row.detector,
        "row": row["row"],
        "photo": photos.add(image),
        "position": image,
        "transform": stored.transforms[image - span.start].tolist(),
        "single": best.xyxy.dtype == np.float32,
        "xyxy": best.xyxy.tolist(),
        "scores": best.scores.tolist(),
        "labels": best.labels.tolist(),
        "names": {label: names[label] for label in set(best.labels.tolist())},
        "total": len(found),
        "iou": row["nms_iou"],
    }
