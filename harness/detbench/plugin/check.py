"""Find the classic mistakes in a detector plugin, and say which one it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from PIL import Image

from detbench.core.arrays import Floats, Pixels
from detbench.core.boxes import xywh_to_xyxy, xyxy_to_xywh
from detbench.core.dataset import LEFT_OUT, Dataset, Predictions
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError, summary_of
from detbench.core.images import read_image
from detbench.datasets.classes import match_classes
from detbench.metrics.misreading import better_reading, detector_readings
from detbench.plugin.box_readings import Evidence, Read, diagnose
from detbench.plugin.detector import Detector, require_detections

IMAGES, MOVED_IMAGES, BOXES = 8, 4, 5
CONVINCING = 0.45  # mean IoU
NOTABLY_BETTER = 1.25  # times the AP50; a detector given BGR still finds a good deal
SHRINK, MARGIN = 0.75, (0.4, 0.1)  # of the moved copy; margins are shares of its width and height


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
            detector, _predict(detector, [np.full((360, 480, 3), 114, np.uint8)]), findings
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


def _surest(found: Detections) -> Floats:
    return found.xyxy[:BOXES][found.scores[:BOXES] >= found.scores[:1] / 2].astype(np.float64)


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
    return canvas[:, ::-1], np.array([left, top] * 2, float)


def _fixed(xyxy: Floats, read: Read) -> Floats:
    return xyxy


def _moved_back(raw: Floats, size: tuple[int, int], offset: Floats, read: Read) -> Floats:
    unmirrored = read(raw, size)[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [size[0], 0] * 2
    back: Floats = (unmirrored - offset) / SHRINK
    return back


def _check_boxes(
    detector: Detector,
    dataset: Dataset,
    images: Sequence[Pixels],
    found: Sequence[Detections],
    findings: Findings,
) -> None:
    """Against the labels; or, where those say little, against its own boxes on moved copies."""
    seen = [
        (at, _surest(boxes), images[at].shape[1::-1])
        for at, boxes in enumerate(found)
        if len(boxes)
    ]
    truth, image = xywh_to_xyxy(dataset.objects.xywh), dataset.objects.image
    fault, fit = diagnose(
        [Evidence(raw, size, partial(_fixed, truth[image == at])) for at, raw, size in seen]
    )
    if fit < CONVINCING:
        evidence = []
        for at, raw, size in seen[:MOVED_IMAGES]:
            canvas, offset = _moved(images[at])
            again = _predict(detector, [canvas])[0].xyxy[: 4 * BOXES].astype(np.float64)
            evidence.append(
                Evidence(raw, size, partial(_moved_back, again, canvas.shape[1::-1], offset))
            )
        fault, fit = diagnose(evidence)
    whole = Detections.concatenate(found)
    if fault and fit >= CONVINCING:
        findings.faults.append(f"The boxes are {fault}.")
    elif len(whole) and np.abs(whole.xyxy).max() <= 2:
        findings.faults.append("The boxes are normalised to 0..1, not in pixels.")
    elif (whole.xyxy[:, 2:] < whole.xyxy[:, :2]).any():
        findings.faults.append("Some boxes have x2 < x1 or y2 < y1. Are they xywh or centre boxes?")
    elif fit < CONVINCING:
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
        *detector_readings(as_given, names, dataset),
    ]
    if better := better_reading(as_given.renumbered(labels=lookup), others, NOTABLY_BETTER):
        findings.faults.append(str(better))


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
