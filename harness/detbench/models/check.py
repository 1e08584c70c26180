"""Find the classic mistakes in a detector plugin, and say which one it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from detbench.core.arrays import Floats, Ints, Pixels
from detbench.core.boxes import xywh_to_xyxy, xyxy_to_xywh
from detbench.core.dataset import LEFT_OUT, Dataset, Objects, Predictions, numbered_categories
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError, summary_of
from detbench.core.images import read_image
from detbench.data.classes import match_classes
from detbench.metrics import misreading
from detbench.metrics.evaluation import evaluate
from detbench.models.detector import Detector, require_detections

IMAGES = 8  # chosen
BOXES = 5  # chosen: how many of an image's best boxes must be found again
GREY = 114  # the level that YOLO pads with
SHRINK = 0.75  # chosen: the scale of the moved copy
MARGIN = (0.4, 0.1)  # chosen: its offset, as shares of its width and height


@dataclass
class Findings:
    """The outcome of `check_plugin`. It passes if `faults` is empty."""

    dataset: str
    images: int
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_detector(load: Callable[[], Detector], dataset: Dataset) -> Findings:
    """Load a detector and try it on a few images."""
    labelled = np.unique(dataset.objects.image)[:IMAGES]
    dataset = dataset.select(labelled) if len(labelled) else dataset.sample(IMAGES)
    images = [read_image(dataset.path_of(image)) for image in range(len(dataset))]
    findings, doing = Findings(dataset.name, len(images)), "loading"
    try:
        detector = load()
        doing = "predicting"
        found = [_predict(detector, [image])[0] for image in images]
        if not _check_values(detector, found, findings):
            return findings
        _check_boxes(detector, dataset, images, found, findings)
        if not findings.faults:
            _check_alternatives(detector, dataset, images, found, findings)
        doing = "predicting on an empty scene"
        _check_values(
            detector, _predict(detector, [np.full((360, 480, 3), GREY, np.uint8)]), findings
        )
        doing = "predicting on a batch of two"
        _check_neighbours(
            detector, images[int(np.argmax([len(boxes) for boxes in found]))], findings
        )
    except Exception as error:
        if doing == "loading" and isinstance(error, DetbenchError):
            raise
        findings.faults.append(f"It crashes while {doing}: {summary_of(error)}")
    return findings


def _predict(detector: Detector, images: Sequence[Pixels]) -> list[Detections]:
    found = detector.predict([image.copy() for image in images])
    require_detections(found, images)
    return [boxes[np.argsort(-boxes.scores, kind="stable")] for boxes in found]


def _check_values(detector: Detector, found: Sequence[Detections], findings: Findings) -> bool:
    whole = Detections.concatenate(found)
    whole.xyxy[:, 2:] += np.abs(whole.xyxy[:, :2]) + np.abs(whole.xyxy[:, 2:])  # layout comes later
    if fault := whole.fault(len(detector.class_names)):
        findings.faults.append(f"{fault[0].upper()}{fault[1:]}.")
    return not fault


def _surest(found: Detections) -> Detections:
    return found[found.scores >= found.scores.max(initial=0) / 2]


def _moved(image: Pixels) -> tuple[Pixels, Floats]:
    """A smaller, mirrored copy, off centre on a canvas of another shape; and its offset there."""
    small = np.asarray(
        Image.fromarray(image).resize([round(side * SHRINK) for side in image.shape[1::-1]])
    )
    left, top = (
        round(side * share) for side, share in zip(small.shape[1::-1], MARGIN, strict=True)
    )
    canvas = np.empty((small.shape[0] + top, small.shape[1] + left, 3), np.uint8)
    canvas[:], canvas[top:, left:] = np.median(image, (0, 1)), small
    return canvas[:, ::-1], np.array([left, top], float)


def _sizes(images: Sequence[Pixels]) -> Ints:
    return np.array([image.shape[1::-1] for image in images])


def _without_classes(found: Predictions, objects: Objects) -> Predictions:
    """Put boxes and objects in one class, so that only the geometry is scored."""
    dataset = replace(
        found.dataset,
        class_names=("object",),
        categories=numbered_categories(["object"]),
        objects=replace(objects, label=np.zeros_like(objects.label)),
        federated=False,
    )
    return replace(found, label=np.zeros_like(found.label), dataset=dataset)


def _read(found: Predictions, sizes: Ints, read: misreading.BoxReading) -> Predictions:
    return replace(found, xywh=read(xywh_to_xyxy(found.xywh), sizes[found.image]))


def _against_labels(
    dataset: Dataset, images: Sequence[Pixels], found: Sequence[Detections]
) -> Callable[[misreading.BoxReading], Predictions]:
    boxes = _without_classes(_as_predictions(found, dataset), dataset.objects)
    return lambda read: _read(boxes, _sizes(images), read)


def _against_moved_copies(
    detector: Detector,
    dataset: Dataset,
    images: Sequence[Pixels],
    found: Sequence[Detections],
    is_blank: bool = False,
) -> Callable[[misreading.BoxReading], Predictions]:
    """Let the detector's surest boxes stand in for labels, to be found again in moved copies."""
    canvases, offsets = zip(*map(_moved, images), strict=True)
    if is_blank:
        canvases = tuple(np.full_like(canvas, GREY) for canvas in canvases)
    surest = _as_predictions([_surest(boxes) for boxes in found], dataset)
    again = _as_predictions([_predict(detector, [canvas])[0] for canvas in canvases], dataset)

    def under(read: misreading.BoxReading) -> Predictions:
        labels = _read(surest, _sizes(images), read)
        xywh = _read(again, _sizes(canvases), read).xywh.copy()
        xywh[:, 0] = _sizes(canvases)[again.image, 0] - xywh[:, 0] - xywh[:, 2]
        xywh[:, :2] -= np.array(offsets)[again.image]
        objects = Objects.plain(labels.image, labels.label, labels.xywh)
        return _without_classes(replace(again, xywh=xywh / SHRINK), objects)

    return under


def _judge_box_format(
    under: Callable[[misreading.BoxReading], Predictions],
    readings: Mapping[str, misreading.BoxReading],
) -> tuple[str, bool]:
    """Return the reading that shows a fault, if any does, and whether any format is confirmed."""
    as_given = under(lambda xyxy, sizes: xyxy_to_xywh(xyxy))
    others = ((text, under(read)) for text, read in readings.items())
    better = misreading.better_reading(as_given, others)
    if better and better.is_strong:
        return better.text, True
    return "", (evaluate(as_given.dataset, as_given).metrics["AP50"] or 0.0) >= misreading.VERY_LOW


def _check_boxes(
    detector: Detector,
    dataset: Dataset,
    images: Sequence[Pixels],
    found: Sequence[Detections],
    findings: Findings,
) -> None:
    """Judge boxes against the labels or, where those say little, against moved copies."""
    raw = Detections.concatenate(found).xyxy.astype(np.float64)
    readings = dict([*misreading.box_readings(raw), *misreading.resize_readings()])
    fault, is_confirmed = _judge_box_format(_against_labels(dataset, images, found), readings)
    if not is_confirmed:
        moved = _against_moved_copies(detector, dataset, images, found)
        fault, is_confirmed = _judge_box_format(moved, readings)
        if fault:
            # Boxes that ignore the image can agree by accident, but then do so on blank copies too.
            read = readings[fault]
            blank = _against_moved_copies(detector, dataset, images, found, is_blank=True)
            better = misreading.better_reading(blank(read), [(fault, moved(read))])
            if not (better and better.is_strong):
                fault, is_confirmed = "", False
    if fault:
        findings.faults.append(fault)
    elif len(raw) and np.abs(raw).max() <= misreading.LARGEST_FRACTION:
        findings.faults.append("The boxes are normalised to 0..1, not in pixels.")
    elif (raw[:, 2:] < raw[:, :2]).any():
        findings.faults.append("Some boxes have x2 < x1 or y2 < y1. Are they xywh or centre boxes?")
    elif not is_confirmed:
        findings.notes.append(
            "It finds too little here to confirm its box layout. Give your own images with --data."
        )


def _check_alternatives(
    detector: Detector,
    dataset: Dataset,
    images: Sequence[Pixels],
    found: Sequence[Detections],
    findings: Findings,
) -> None:
    names = list(detector.class_names)
    lookup = match_classes(names, dataset)
    if (lookup == LEFT_OUT).all():
        findings.notes.append(
            f"It shares no class with {dataset.name}, so BGR and labels were not tried."
        )
        return
    swapped = [_predict(detector, [image[..., ::-1]])[0] for image in images]
    as_given, as_bgr = (_as_predictions(boxes, dataset) for boxes in (found, swapped))
    others = [
        ("It seems to expect BGR, but is given RGB.", as_bgr.renumbered(labels=lookup)),
        *misreading.detector_readings(as_given, names, dataset),
    ]
    better = misreading.better_reading(as_given.renumbered(labels=lookup), others)
    if better and better.is_strong:
        findings.faults.append(str(better))
    elif better:
        findings.notes.append(f"{better} That is only a guess, on {len(images)} images.")


def _as_predictions(found: Sequence[Detections], dataset: Dataset) -> Predictions:
    whole = Detections.concatenate(found)
    return Predictions(
        image=np.arange(len(found), dtype=np.int32).repeat([len(boxes) for boxes in found]),
        label=whole.labels,
        xywh=xyxy_to_xywh(whole.xyxy.astype(np.float64)),
        scores=whole.scores.astype(np.float64),
        dataset=dataset,
    )


def _check_neighbours(detector: Detector, image: Pixels, findings: Findings) -> None:
    """Neighbours have the same size, since vendors' own padding does change results."""

    def same(first: Detections, second: Detections) -> bool:
        if not len(first) or not len(second):
            return len(first) == len(second)
        apart = np.abs(first.xyxy[:BOXES, None] - second.xyxy).max(2) / max(image.shape)
        apart += np.abs(first.scores[:BOXES, None] - second.scores)
        return bool(apart.min(1).max() < 0.005)

    [alone], [again] = (_predict(detector, [image]) for _ in range(2))
    other = image[::-1] // 3
    beside = _predict(detector, [image, other])[0], _predict(detector, [other, image])[1]
    if not same(alone, again):
        findings.faults.append(
            "The same image gives other boxes each time. Is the model in eval mode?"
        )
    elif not all(same(alone, boxes) and same(boxes, alone) for boxes in beside):
        findings.faults.append(
            "An image's boxes depend on its batch neighbours. Is the model in eval mode?"
        )
