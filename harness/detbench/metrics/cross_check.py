"""Score the same boxes with pycocotools and measure the gap."""

import contextlib
import io
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detbench.core.arrays import Bools, Ints
from detbench.core.dataset import LEFT_OUT, Boxes, Predictions
from detbench.core.errors import DetbenchError
from detbench.metrics.curves import RECALL_DEPTHS
from detbench.metrics.evaluation import Evaluation, evaluate
from detbench.metrics.masks import run_lengths

TOLERANCE = 1e-9


class CrossCheck(NamedTuple):
    gap: float
    """The largest difference anywhere in the precision and recall arrays."""
    images: int

    @property
    def agrees(self) -> bool:
        return self.gap <= TOLERANCE


def cross_check(evaluation: Evaluation, *, quick: bool = False) -> CrossCheck:
    """Score the same boxes with pycocotools, and compare all its precisions and recalls.

    Args:
        evaluation: What `evaluate` gave, under the COCO protocol.
        quick: Check only a seeded part that takes pycocotools about a second.

    Example:
        >>> detbench.cross_check(detbench.evaluate("labels.json", "found.json")).gap
        0.0
    """
    return checked_within(evaluation, 1.0 if quick else None)


def checked_within(evaluation: Evaluation, seconds: float | None) -> CrossCheck:
    """On as much as pycocotools scores in about this long, or on everything."""
    protocol = evaluation.protocol
    if protocol.devkit:
        raise DetbenchError("pycocotools has no VOC protocol; cross-check with --protocol coco")
    sample = check_sample(evaluation.predictions, seconds) if seconds else evaluation.predictions
    if sample is not evaluation.predictions:
        evaluation = evaluate(
            sample.dataset,
            sample,
            iou_thresholds=protocol.thresholds,
            max_detections=protocol.max_detections,
            masks=evaluation.masks,
        )
    precision, recall = _pycocotools_arrays(evaluation)
    gaps = [
        np.abs(np.nan_to_num(ours, nan=-1) - theirs).max(initial=0)
        for ours, theirs in ((evaluation.precision, precision), (evaluation.recall, recall))
    ]
    return CrossCheck(float(max(gaps)), len(sample.dataset))


def _pycocotools_arrays(evaluation: Evaluation) -> tuple[Any, Any]:
    dataset, predictions = evaluation.dataset, evaluation.predictions
    objects, cap = dataset.objects, evaluation.protocol.max_detections
    # pycocotools has no `difficult`, but treats an area outside every range the same way.
    truth: dict[str, Any] = {
        "area": np.where(objects.difficult, -1, objects.area).tolist(),
        "iscrowd": objects.crowd.tolist(),
    }
    found: dict[str, Any] = {
        "area": predictions.xywh[:, 2:].prod(1).tolist(),
        "score": predictions.scores.tolist(),
    }
    if evaluation.masks:
        from pycocotools.mask import area

        truth["segmentation"] = run_lengths(objects, dataset, "annotation")
        found["segmentation"] = run_lengths(predictions, dataset, "prediction")
        found["area"] = [float(area(code)) for code in found["segmentation"]]

    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(
            _as_coco(evaluation, objects, truth),
            _as_coco(evaluation, predictions, found),
            "segm" if evaluation.masks else "bbox",
        )
        scorer.params.iouThrs = np.array(evaluation.protocol.thresholds)
        scorer.params.maxDets = [*(min(depth, cap) for depth in RECALL_DEPTHS), cap]
        scorer.evaluate()
        scorer.accumulate()
    return scorer.eval["precision"][..., -1], scorer.eval["recall"]


def _as_coco(evaluation: Evaluation, boxes: Boxes, extra: dict[str, Any]) -> COCO:
    columns = {
        "id": range(1, len(boxes) + 1),  # pycocotools takes a match with id 0 for no match
        "image_id": boxes.image.tolist(),
        "category_id": boxes.label.tolist(),
        "bbox": boxes.xywh.tolist(),
        **extra,
    }
    sizes = evaluation.dataset.sizes.tolist()
    content: Any = {
        "images": [{"id": i, "width": w, "height": h} for i, (w, h) in enumerate(sizes)],
        "categories": [{"id": label} for label in range(len(evaluation.dataset.class_names))],
        "annotations": [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ],
    }
    coco = COCO()
    coco.dataset = content
    coco.createIndex()
    return coco


MOST_CLASSES, MOST_OBJECTS, MOST_BOXES = 80, 100, 200  # the last two per image and class
# What pycocotools spends, in microseconds: on each image and class, box, and pair of boxes.
CLASS_COST, BOX_COST, PAIR_COST = 12, 45, 6


def check_sample(predictions: Predictions, seconds: float) -> Predictions:
    """Seeded classes and images, and the left part of dense scenes. The same object if all fit."""
    few_classes = _with_few_classes(predictions)
    dataset, classes = few_classes.dataset, len(few_classes.dataset.class_names)
    stays = (
        _leftmost(dataset.objects, classes, MOST_OBJECTS),
        _leftmost(few_classes, classes, MOST_BOXES),
    )
    sample = few_classes
    if not all(rows.all() for rows in stays):
        dataset = replace(dataset, objects=dataset.objects.take(stays[0]))
        sample = replace(few_classes.take(stays[1]), dataset=dataset)

    objects, boxes = (
        np.bincount(_pairs(rows, classes), minlength=len(dataset) * classes).reshape(-1, classes)
        for rows in (dataset.objects, sample)
    )
    cost = (CLASS_COST + BOX_COST * (objects + boxes) + PAIR_COST * objects * boxes).sum(1)
    affordable = np.searchsorted(np.cumsum(cost[dataset.seeded_order()]), 1e6 * seconds)
    return sample.within(dataset.sample(max(1, int(affordable))))


def _with_few_classes(predictions: Predictions) -> Predictions:
    dataset = predictions.dataset
    if len(dataset.class_names) <= MOST_CLASSES:
        return predictions
    # Those of the images that will be checked first.
    place = np.argsort(dataset.seeded_order())[dataset.objects.image]
    in_order = dataset.objects.label[np.argsort(place, kind="stable")].tolist()
    kept = list(dict.fromkeys(in_order))[:MOST_CLASSES]
    lookup = np.full(len(dataset.class_names), LEFT_OUT)
    lookup[kept] = np.arange(len(kept))
    narrowed = replace(
        dataset,
        class_names=tuple(dataset.class_names[label] for label in kept),
        categories=(),
        objects=dataset.objects.renumbered(labels=lookup),
    )
    return replace(predictions.renumbered(labels=lookup), dataset=narrowed)


def _pairs(boxes: Boxes, classes: int) -> Ints:
    pairs: Ints = boxes.image.astype(np.int64) * classes + boxes.label
    return pairs


def _leftmost(boxes: Boxes, classes: int, most: int) -> Bools:
    """Which rows are among the `most` leftmost of their image and class."""
    pairs = _pairs(boxes, classes)
    stays = np.bincount(pairs)[pairs] <= most
    crowded = np.flatnonzero(~stays)
    crowded = crowded[np.lexsort((boxes.xywh[crowded, 0], pairs[crowded]))]
    depth = np.arange(len(crowded)) - np.searchsorted(pairs[crowded], pairs[crowded])
    stays[crowded[depth < most]] = True
    return stays
