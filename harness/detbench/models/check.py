"""`plugin check`: find the classic mistakes in a detector, and say which mistake it is.

The mistakes are invalid values, a wrong box format, BGR input, shifted labels, and results that
vary between calls or with the rest of the batch. A wrong format is found by reinterpreting the
boxes in each common format (a `BoxReading`), and seeing whether one scores far better than the
boxes as given.
"""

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

# Except for `GREY`, these values are set by judgement.
IMAGE_COUNT = 8  # the most images that a detector is checked on
COMPARED_BOXES = 5  # how many of an image's best boxes must be found again
SAME_BOX_TOLERANCE = 0.005  # corner shift over the longer side, plus change in score
GREY = 114  # the level that YOLO pads with
BLANK_SHAPE = (360, 480, 3)  # the height, width and channels of the empty grey test image
MOVED_SCALE = 0.75  # the scale of the moved copy of an image
MOVED_MARGINS = (0.4, 0.1)  # its left and top margins, as fractions of its width and height

Reinterpret = Callable[[misreading.BoxReading], Predictions]
"""Returns a detector's boxes as read in one format, with the objects to score them against."""


@dataclass
class Findings:
    """The outcome of `check_plugin`. The detector passes if `faults` is empty."""

    dataset: str
    images: int
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_detector(load: Callable[[], Detector], dataset: Dataset) -> Findings:
    """Load a detector and try it on a few images, with labels if the dataset has any.

    A crash is reported as a fault. Only a `DetbenchError` from loading is raised, because it means
    that the user's input is wrong.
    """
    labelled = np.unique(dataset.objects.image)[:IMAGE_COUNT]
    dataset = dataset.select(labelled) if len(labelled) else dataset.sample(IMAGE_COUNT)
    images = [read_image(dataset.path_of(image)) for image in range(len(dataset))]
    findings = Findings(dataset.name, len(images))
    step = "loading"
    try:
        detector = load()
        step = "predicting"
        checker = _Checker(detector, dataset, images, findings)
        if not checker.check_values(checker.detections):
            return findings
        checker.check_box_format()
        if not findings.faults:
            checker.check_colours_and_labels()
        step = "predicting on an empty scene"
        checker.check_values(checker.predict([np.full(BLANK_SHAPE, GREY, np.uint8)]))
        step = "predicting on a batch of two"
        checker.check_repeatability()
    except Exception as error:
        if step == "loading" and isinstance(error, DetbenchError):
            raise
        findings.faults.append(f"The detector crashes while {step}: {summary_of(error)}")
    return findings


class _Checker:
    """Runs a detector on a dataset's images. Each `check_` method then adds to `findings`."""

    def __init__(
        self, detector: Detector, dataset: Dataset, images: Sequence[Pixels], findings: Findings
    ) -> None:
        self._detector = detector
        self._dataset = dataset
        self._images = images
        self._faults = findings.faults
        self._notes = findings.notes
        self.detections = self._predict_each(images)

    def predict(self, batch: Sequence[Pixels]) -> list[Detections]:
        """Run the detector on copies of one batch, and sort each image's boxes best first."""
        detections = self._detector.predict([image.copy() for image in batch])
        require_detections(detections, batch)
        return [boxes[np.argsort(-boxes.scores, kind="stable")] for boxes in detections]

    def _predict_each(self, images: Sequence[Pixels]) -> list[Detections]:
        return [self.predict([image])[0] for image in images]

    def check_values(self, detections: Sequence[Detections]) -> bool:
        """Look for invalid values, such as NaN or unknown labels. Return whether there are none."""
        boxes = Detections.concatenate(detections)
        # Put the corners in order, so that `check_box_format` gets to diagnose a wrong format.
        boxes.xyxy[:, 2:] += np.abs(boxes.xyxy[:, :2]) + np.abs(boxes.xyxy[:, 2:])
        if fault := boxes.fault(len(self._detector.class_names)):
            self._faults.append(f"{fault[0].upper()}{fault[1:]}.")
        return not fault

    def check_box_format(self) -> None:
        """Check the box format against the labels or, if they settle nothing, on moved copies."""
        raw = Detections.concatenate(self.detections).xyxy.astype(np.float64)
        formats = dict([*misreading.box_readings(raw), *misreading.resize_readings()])
        fault, is_confirmed = _judge_box_format(self._against_labels, formats)
        if not is_confirmed:
            moved = self._against_moved_copies()
            fault, is_confirmed = _judge_box_format(moved, formats)
            if fault:
                # Boxes that ignore the image can agree by accident, but then do so on blanks too.
                suspected = formats[fault]
                blank = self._against_moved_copies(is_blank=True)
                better = misreading.better_reading(blank(suspected), [(fault, moved(suspected))])
                if not (better and better.is_strong):
                    fault = ""
                    is_confirmed = False
        if fault:
            self._faults.append(fault)
        elif len(raw) and np.abs(raw).max() <= misreading.LARGEST_FRACTION:
            self._faults.append("The boxes are normalised to 0..1, not in pixels.")
        elif (raw[:, 2:] < raw[:, :2]).any():
            self._faults.append(
                "Some boxes have x2 < x1 or y2 < y1. Are they xywh or centre boxes?"
            )
        elif not is_confirmed:
            self._notes.append(
                "The detector finds too little here to confirm its box format. "
                "Give your own images with --data."
            )

    def _against_labels(self, box_format: misreading.BoxReading) -> Predictions:
        """Read the boxes in one format, to be scored against the dataset's labels."""
        boxes = self._read_as(box_format, self.detections, self._images)
        return _class_agnostic(boxes, self._dataset.objects)

    def _against_moved_copies(self, is_blank: bool = False) -> Reinterpret:
        """Use the detector's confident boxes as labels, to be found again in moved copies.

        Only in the right format do the boxes move with the image. With `is_blank`, the copies are
        plain grey, as a control.
        """
        canvases, offsets = zip(*map(_moved_copy, self._images), strict=True)
        if is_blank:
            canvases = tuple(np.full_like(canvas, GREY) for canvas in canvases)
        confident = [
            boxes[boxes.scores >= boxes.scores.max(initial=0) / 2] for boxes in self.detections
        ]
        on_canvases = self._predict_each(canvases)

        def reinterpret(box_format: misreading.BoxReading) -> Predictions:
            labels = self._read_as(box_format, confident, self._images)
            moved = self._read_as(box_format, on_canvases, canvases)
            # Undo the mirroring, the offset and the scaling, in that order.
            xywh = moved.xywh.copy()
            xywh[:, 0] = _sizes(canvases)[moved.image, 0] - xywh[:, 0] - xywh[:, 2]
            xywh[:, :2] -= np.array(offsets)[moved.image]
            objects = Objects.plain(labels.image, labels.label, labels.xywh)
            return _class_agnostic(replace(moved, xywh=xywh / MOVED_SCALE), objects)

        return reinterpret

    def check_colours_and_labels(self) -> None:
        """Check whether BGR input, or another numbering of the classes, scores far better."""
        names = list(self._detector.class_names)
        dataset_labels = match_classes(names, self._dataset)
        if (dataset_labels == LEFT_OUT).all():
            self._notes.append(
                f"The detector shares no class with {self._dataset.name}, "
                "so its channel order and labels were not checked."
            )
            return
        as_given = self._as_predictions(self.detections)
        bgr_images = [image[..., ::-1] for image in self._images]
        as_bgr = self._as_predictions(self._predict_each(bgr_images))
        alternatives = [
            ("It seems to expect BGR, but is given RGB.", as_bgr.renumbered(labels=dataset_labels)),
            *misreading.detector_readings(as_given, names, self._dataset),
        ]
        better = misreading.better_reading(as_given.renumbered(labels=dataset_labels), alternatives)
        if better and better.is_strong:
            self._faults.append(str(better))
        elif better:
            self._notes.append(f"{better} That is only a guess, on {len(self._images)} images.")

    def check_repeatability(self) -> None:
        """Check that the image with the most boxes gives them again, alone and in a batch of two.

        The other image in the batch has the same size, because vendors' own padding of unequal
        images does change the results.
        """
        image = self._images[int(np.argmax([len(boxes) for boxes in self.detections]))]

        def is_repeated(first: Detections, second: Detections) -> bool:
            """Return whether each of the best boxes of `first` is also in `second`."""
            if not len(first) or not len(second):
                return len(first) == len(second)
            best = first[:COMPARED_BOXES]
            distances = np.abs(best.xyxy[:, None] - second.xyxy).max(2) / max(image.shape)
            distances += np.abs(best.scores[:, None] - second.scores)
            return bool(distances.min(1).max() < SAME_BOX_TOLERANCE)

        alone, again = self._predict_each([image, image])
        other = image[::-1] // 3  # upside down and darker
        batched = self.predict([image, other])[0], self.predict([other, image])[1]
        if not is_repeated(alone, again):
            self._faults.append(
                "The same image gives other boxes each time. Is the model in eval mode?"
            )
        elif not all(is_repeated(alone, boxes) and is_repeated(boxes, alone) for boxes in batched):
            self._faults.append(
                "An image's boxes depend on its batch neighbours. Is the model in eval mode?"
            )

    def _as_predictions(self, detections: Sequence[Detections]) -> Predictions:
        """Join each image's boxes into predictions for the dataset, keeping their labels."""
        boxes = Detections.concatenate(detections)
        return Predictions(
            image=np.arange(len(detections), dtype=np.int32).repeat(list(map(len, detections))),
            label=boxes.labels,
            xywh=xyxy_to_xywh(boxes.xyxy.astype(np.float64)),
            scores=boxes.scores.astype(np.float64),
            dataset=self._dataset,
        )

    def _read_as(
        self,
        box_format: misreading.BoxReading,
        detections: Sequence[Detections],
        images: Sequence[Pixels],
    ) -> Predictions:
        """Return the boxes that were found in `images`, as if their numbers were in this format."""
        given = self._as_predictions(detections)
        xywh = box_format(xywh_to_xyxy(given.xywh), _sizes(images)[given.image])
        return replace(given, xywh=xywh)


def _judge_box_format(
    reinterpret: Reinterpret, formats: Mapping[str, misreading.BoxReading]
) -> tuple[str, bool]:
    """Compare the boxes as given with each of `formats`, which are keyed by their fault message.

    Return the message of a format that scores far better, or "" if none does. Also return whether
    the format is settled, either by that or because the boxes score well as given.
    """
    as_given = reinterpret(lambda xyxy, sizes: xyxy_to_xywh(xyxy))
    alternatives = ((message, reinterpret(box_format)) for message, box_format in formats.items())
    better = misreading.better_reading(as_given, alternatives)
    if better and better.is_strong:
        return better.text, True
    ap50 = evaluate(as_given.dataset, as_given).metrics["AP50"] or 0.0
    return "", ap50 >= misreading.SUSPECT_BELOW_AP50


def _moved_copy(image: Pixels) -> tuple[Pixels, Floats]:
    """Shrink an image, put it off centre on a canvas of another shape, and mirror the canvas.

    Return the canvas, and the image's (left, top) offset in pixels before the mirroring.
    """
    width, height = (round(side * MOVED_SCALE) for side in image.shape[1::-1])
    left = round(width * MOVED_MARGINS[0])
    top = round(height * MOVED_MARGINS[1])
    canvas = np.empty((height + top, width + left, 3), np.uint8)
    canvas[:] = np.median(image, (0, 1))
    canvas[top:, left:] = Image.fromarray(image).resize((width, height))
    return canvas[:, ::-1], np.array([left, top], float)


def _sizes(images: Sequence[Pixels]) -> Ints:
    """Return each image's width and height, as an (n, 2) array."""
    return np.array([image.shape[1::-1] for image in images])


def _class_agnostic(predictions: Predictions, objects: Objects) -> Predictions:
    """Put boxes and objects in one class, so that only the geometry is scored."""
    dataset = replace(
        predictions.dataset,
        class_names=("object",),
        categories=numbered_categories(["object"]),
        objects=replace(objects, label=np.zeros_like(objects.label)),
        federated=False,
    )
    return replace(predictions, label=np.zeros_like(predictions.label), dataset=dataset)
