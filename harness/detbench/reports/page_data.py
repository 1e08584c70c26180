"""Prepare what report.html draws: precision-recall curves, thumbnails, and the boxes on them.

A *row* is one setting with its results. An `image` is an index into a dataset. Boxes are
`(x, y, width, height)` in the original image's pixels, unless they are named `xyxy`.
"""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.boxes import xywh_to_xyxy
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.core.images import read_image
from detbench.metrics.evaluation import FALSE_ALARM, IGNORED, Evaluation
from detbench.metrics.suspect_labels import Suspect
from detbench.metrics.thresholds import RankedBoxes
from detbench.runs.row import Row

# These are all set by judgement. The first five keep the page small.
MAX_CURVE_CLASSES = 100
EXAMPLE_IMAGES = 3
MAX_BOXES_PER_IMAGE = 400
THUMBNAIL_SIDE_PX = 720
CROP_SIDE_PX = 240
MIN_CROP_WINDOW_PX = 64
CROP_WINDOW_FACTOR = 1.6  # times the extent of a suspect label's boxes
EXPLORER_CHOICES = 16  # The NMS explorer's image is one of the first that ran.
EXPLORER_OBJECTS = 8  # It should have about this many objects.


def commonest_classes(dataset: Dataset) -> list[int]:
    """Return the labels of the classes that get a curve, the commonest first."""
    counts = dataset.objects_per_class()
    order = np.argsort(-counts, kind="stable")[:MAX_CURVE_CLASSES]
    return [int(label) for label in order if counts[label]]


def curves_of(evaluation: Evaluation) -> dict[str, Any]:
    """Return the precision-recall curves at IoU 0.5, and the bins of a reliability diagram.

    The first curve is the mean over classes, and the others follow `commonest_classes`. Each holds
    the precision, in thousandths, at 101 evenly spaced recalls. Each bin holds the mean `score`,
    the `precision` and the `count` of the boxes in one range of scores.
    """
    # The axes are (class, object size, IoU threshold, recall). Take all sizes, and IoU 0.5.
    precision = evaluation.curves.precision[:, 0, 0]
    labels = commonest_classes(evaluation.dataset)
    curves = np.vstack([np.nanmean(precision, 0), precision[labels]])
    _calibration_error, bins = RankedBoxes.of(evaluation).calibration()
    return {
        "curves": (1000 * curves).round().astype(int).tolist(),
        "bins": bins,
    }


class KeptDetections:
    """A row's detections at or above its score thresholds, and the objects that they miss.

    Attributes:
        boxes: The detections, less any that the evaluation ignores.
        is_missed: For each labelled object, whether it should have been found and was not.
    """

    def __init__(self, evaluation: Evaluation, thresholds: Floats) -> None:
        """Keep the detections whose scores reach their class's entry in `thresholds`."""
        predictions = evaluation.predictions
        is_kept = predictions.scores >= thresholds[predictions.label]
        is_kept &= evaluation.partners != IGNORED
        self.boxes = predictions.take(is_kept)
        self._dataset = predictions.dataset
        self._matched_object = evaluation.partners[is_kept]  # An index, or `FALSE_ALARM`.
        self.is_missed = self._dataset.objects.required.copy()
        self.is_missed[self._matched_object[self._matched_object >= 0]] = False

    def objects_per_image(self, is_counted: Bools) -> Ints:
        """Count the objects in each image for which `is_counted` is true."""
        return np.bincount(self._dataset.objects.image[is_counted], minlength=len(self._dataset))

    def false_alarms_per_image(self) -> Ints:
        images = self.boxes.image[self._matched_object == FALSE_ALARM]
        return np.bincount(images, minlength=len(self._dataset))

    def boxes_on(self, image: int) -> list[list[Any]]:
        """Return `[x, y, width, height, kind, class name]` for each detection and missed object.

        `kind` is "found", "false" or "missed".
        """
        objects = self._dataset.objects
        detected = np.flatnonzero(self.boxes.image == image)[:MAX_BOXES_PER_IMAGE]
        missed = np.flatnonzero((objects.image == image) & self.is_missed)[:MAX_BOXES_PER_IMAGE]
        kinds = np.where(self._matched_object[detected] >= 0, "found", "false").tolist()
        kinds += ["missed"] * len(missed)
        xywh = np.vstack([self.boxes.xywh[detected], objects.xywh[missed]]).round(1).tolist()
        labels = *self.boxes.label[detected], *objects.label[missed]
        return [
            [*box, kind, self._dataset.class_names[label]]
            for box, kind, label in zip(xywh, kinds, labels, strict=True)
        ]


def example_images(best: KeptDetections, rival: KeptDetections | None) -> list[int]:
    """Return the images on which two rows disagree most, and then where `best` errs most."""
    false_alarms = best.false_alarms_per_image()
    errors = best.objects_per_image(best.is_missed) + false_alarms
    disagreements = np.zeros_like(errors)
    if rival:
        disagreements = best.objects_per_image(best.is_missed != rival.is_missed)
        disagreements += np.abs(false_alarms - rival.false_alarms_per_image())
    return list(np.lexsort([-errors, -disagreements])[:EXAMPLE_IMAGES].tolist())


def thumbnail(dataset: Dataset, image: int, with_pixels: bool) -> dict[str, Any]:
    """Return an image's name and full size, and a small JPEG if it is wanted and can be read.

    If the size is unknown, the extent of the image's labels takes its place.
    """
    boxes = dataset.objects.xywh[dataset.objects.image == image]
    extent = xywh_to_xyxy(boxes)[:, 2:].max(0, initial=1)
    size = dataset.sizes[image] if dataset.sizes[image].all() else extent
    entry: dict[str, Any] = {"name": str(dataset.image_ids[image]), "size": size.tolist()}
    if with_pixels:
        entry["name"] = Path(dataset.files[image]).name or entry["name"]
        if picture := _read_picture(dataset, image):
            entry["size"] = picture.size
            picture.thumbnail((THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX))
            entry["jpeg"] = _base64_jpeg(picture, quality=78)
    return entry


def suspect_crop(suspect: Suspect, dataset: Dataset, with_pixels: bool) -> dict[str, Any]:
    """Return a square window around a suspect label, the labels that reach into it, and its JPEG.

    The JPEG is empty if it is not wanted, or if the image cannot be read.
    """
    image = dataset.image_ids.index(suspect.image_id)
    # `bbox` is the label, or the object that seems to lack one. `seen_bbox` is the detected box.
    xyxy = xywh_to_xyxy([suspect.bbox, suspect.seen_bbox])
    top_left = xyxy[:, :2].min(0)
    bottom_right = xyxy[:, 2:].max(0)
    side = round(max(MIN_CROP_WINDOW_PX, CROP_WINDOW_FACTOR * (bottom_right - top_left).max()))
    left, top = np.rint((top_left + bottom_right - side) / 2).astype(int).tolist()
    window = left, top, left + side, top + side

    labels = dataset.objects.xywh[dataset.objects.image == image]
    corners = xywh_to_xyxy(labels)
    is_near = (corners[:, 2:] > window[:2]).all(1) & (corners[:, :2] < window[2:]).all(1)
    jpeg = ""
    if with_pixels and (picture := _read_picture(dataset, image)):
        zoom = min(1, CROP_SIDE_PX / side)
        small = picture.resize([max(1, round(zoom * length)) for length in picture.size])
        x1, y1, x2, y2 = (round(zoom * edge) for edge in window)
        jpeg = _base64_jpeg(small.crop((x1, y1, x2, y2)), quality=85)
    near = labels[is_near].tolist()
    return {"suspect": suspect, "window": (left, top, side, side), "near": near, "jpeg": jpeg}


def _read_picture(dataset: Dataset, image: int) -> Image.Image | None:
    """Read an image, or return `None`, because a report must work after its images have moved."""
    try:
        return Image.fromarray(read_image(dataset.path_of(image)))
    except DetbenchError:
        return None


def _base64_jpeg(picture: Image.Image, quality: int) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=quality)
    return base64.b64encode(buffer.getvalue()).decode()


def image_to_explore(row: Row) -> int:
    """Choose the NMS explorer's image among the first that ran, whose boxes are quick to read.

    Boxes are stored in chunks, in the order in which the images ran.
    """
    choices = row.stored.run.image_order[:EXPLORER_CHOICES]
    counts = np.bincount(row.dataset.objects.image, minlength=len(row.dataset))[choices]
    return int(choices[np.abs(counts - EXPLORER_OBJECTS).argmin()])


def candidates_of(row: Row, image: int) -> dict[str, Any] | None:
    """Return an image's highest-scoring boxes from before NMS, or `None` if it has none.

    The boxes are exactly as stored, in the network's input pixels, so that the page's NMS keeps
    the same ones as detbench's. `transform` maps them back to the image.
    """
    [candidates], [transform], _ = row.stored.candidates(np.array([image]))
    best = candidates[np.argsort(-candidates.scores, kind="stable")[:MAX_BOXES_PER_IMAGE]]
    if not len(best):
        return None
    names = row.stored.description().class_names
    recipe = row.execution.recipe
    return {
        # The page reads its last four numbers: the scale in x and y, then the padding in x and y.
        "transform": transform.tolist(),
        # The page rounds its IoU arithmetic to float32 if the boxes have that type.
        "isFloat32": best.xyxy.dtype == np.float32,
        "xyxy": best.xyxy.tolist(),
        "scores": best.scores.tolist(),
        "labels": best.labels.tolist(),
        "names": {label: names[label] for label in set(best.labels.tolist())},
        "total": len(candidates),
        # There is no recipe if the detector does its own NMS.
        "iou": recipe and recipe.iou,
    }
