"""Check an evaluation against pycocotools, by scoring the same predictions with both."""

import contextlib
import io
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detbench.core.arrays import Bools
from detbench.core.dataset import LEFT_OUT, Boxes, Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.metrics.curves import RECALL_DETECTIONS
from detbench.metrics.evaluation import Evaluation, evaluate
from detbench.metrics.masks import compressed_rles
from detbench.metrics.matching import class_image_keys

# Set by judgement: well above rounding error.
TOLERANCE = 1e-9

# Limits on the sample for a quick check, all set by judgement.
MOST_CLASSES = 80
MOST_OBJECTS = 100  # of one class in one image
MOST_PREDICTIONS = 200  # of one class in one image

# The estimated time that pycocotools spends on one class in one image.
CLASS_COST_US = 12  # even if there are no boxes
BOX_COST_US = 45  # for each object and each prediction
PAIR_COST_US = 6  # for each pair of an object and a prediction


class CrossCheck(NamedTuple):
    """How far detbench's result is from that of pycocotools."""

    gap: float
    """The largest difference anywhere in the precision and recall arrays."""
    images: int
    """How many images were compared."""

    @property
    def agrees(self) -> bool:
        """Whether the gap is no more than rounding error."""
        return self.gap <= TOLERANCE


def cross_check(evaluation: Evaluation, *, quick: bool = False) -> CrossCheck:
    """Score the same boxes with pycocotools, and compare all its precisions and recalls.

    Args:
        evaluation: The result of `evaluate`, under the COCO protocol.
        quick: Check only a seeded sample that takes pycocotools about a second.

    Example:
        >>> detbench.cross_check(detbench.evaluate("labels.json", "found.json")).gap
        0.0
    """
    return cross_check_within(evaluation, 1.0 if quick else None)


def cross_check_within(evaluation: Evaluation, seconds: float | None) -> CrossCheck:
    """Cross-check a sample that takes pycocotools about this long, or everything for `None`."""
    protocol = evaluation.protocol
    if protocol.devkit:
        raise DetbenchError("pycocotools has no VOC protocol; cross-check with --protocol coco")
    sample = (
        cross_check_sample(evaluation.predictions, seconds) if seconds else evaluation.predictions
    )
    if sample is not evaluation.predictions:
        evaluation = evaluate(
            sample.dataset,
            sample,
            iou_thresholds=protocol.thresholds,
            max_detections=protocol.max_detections,
            masks=evaluation.masks,
        )
    reference = _run_pycocotools(evaluation)
    pairs = (
        (evaluation.precision, reference["precision"][..., -1]),
        (evaluation.recall, reference["recall"]),
    )
    # pycocotools marks an undefined value with -1, where we have NaN.
    gap = max(np.abs(np.nan_to_num(ours, nan=-1) - theirs).max(initial=0) for ours, theirs in pairs)
    return CrossCheck(float(gap), len(sample.dataset))


def _run_pycocotools(evaluation: Evaluation) -> Any:
    """Return `COCOeval.eval` for an evaluation's labels, predictions, thresholds and cap."""
    dataset = evaluation.dataset
    objects = dataset.objects
    predictions = evaluation.predictions
    # pycocotools has no `difficult`, but treats an area outside every range the same way.
    truth = {
        "area": np.where(objects.difficult, -1, objects.area).tolist(),
        "iscrowd": objects.crowd.tolist(),
    }
    predicted = {
        "area": predictions.xywh[:, 2:].prod(1).tolist(),
        "score": predictions.scores.tolist(),
    }
    if evaluation.masks:
        truth["segmentation"] = compressed_rles(objects, dataset, "annotation")
        predicted["segmentation"] = compressed_rles(predictions, dataset, "prediction")
        predicted["area"] = [float(rle.area(code)) for code in predicted["segmentation"]]

    cap = evaluation.protocol.max_detections
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(
            _as_coco(dataset, objects, truth),
            _as_coco(dataset, predictions, predicted),
            "segm" if evaluation.masks else "bbox",
        )
        scorer.params.iouThrs = np.array(evaluation.protocol.thresholds)
        scorer.params.maxDets = [min(count, cap) for count in (*RECALL_DETECTIONS, cap)]
        scorer.evaluate()
        scorer.accumulate()
    return scorer.eval


def _as_coco(dataset: Dataset, boxes: Boxes, extra_columns: dict[str, Any]) -> COCO:
    """Build a pycocotools index of these boxes. Its image and category ids are our positions."""
    columns = {
        "id": range(1, len(boxes) + 1),  # pycocotools takes a match with id 0 for no match
        "image_id": boxes.image.tolist(),
        "category_id": boxes.label.tolist(),
        "bbox": boxes.xywh.tolist(),
        **extra_columns,
    }
    content: Any = {
        "images": [
            {"id": image, "width": width, "height": height}
            for image, (width, height) in enumerate(dataset.sizes.tolist())
        ],
        "categories": [{"id": label} for label in range(len(dataset.class_names))],
        "annotations": [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ],
    }
    coco = COCO()
    coco.dataset = content
    coco.createIndex()
    return coco


def cross_check_sample(predictions: Predictions, seconds: float) -> Predictions:
    """Return a seeded sample, with its own dataset, that takes pycocotools about this long.

    The sample has a limited number of classes and images. Of a dense image it keeps the leftmost
    boxes, so that objects and predictions still overlap. If everything fits, the result is
    `predictions` itself.
    """
    sample = _with_few_classes(predictions)
    dataset = sample.dataset
    kept_objects = _leftmost(dataset.objects, dataset, MOST_OBJECTS)
    kept_predictions = _leftmost(sample, dataset, MOST_PREDICTIONS)
    if not (kept_objects.all() and kept_predictions.all()):
        dataset = replace(dataset, objects=dataset.objects.take(kept_objects))
        sample = replace(sample.take(kept_predictions), dataset=dataset)

    classes = len(dataset.class_names)
    objects, boxes = (
        np.bincount(class_image_keys(side, dataset), minlength=classes * len(dataset))
        for side in (dataset.objects, sample)
    )
    cost_us = CLASS_COST_US + BOX_COST_US * (objects + boxes) + PAIR_COST_US * objects * boxes
    image_cost_us = cost_us.reshape(classes, -1).sum(0)
    affordable = np.searchsorted(np.cumsum(image_cost_us[dataset.seeded_order()]), 1e6 * seconds)
    return sample.within(dataset.sample(max(1, int(affordable))))


def _with_few_classes(predictions: Predictions) -> Predictions:
    """Keep the first `MOST_CLASSES` classes that occur in the seeded order of the images."""
    dataset = predictions.dataset
    if len(dataset.class_names) <= MOST_CLASSES:
        return predictions
    image_rank = np.argsort(dataset.seeded_order())[dataset.objects.image]
    labels_in_order = dataset.objects.label[np.argsort(image_rank, kind="stable")].tolist()
    kept = list(dict.fromkeys(labels_in_order))[:MOST_CLASSES]
    new_labels = np.full(len(dataset.class_names), LEFT_OUT)
    new_labels[kept] = np.arange(len(kept))
    narrowed = replace(
        dataset,
        class_names=tuple(dataset.class_names[label] for label in kept),
        categories=(),
        objects=dataset.objects.renumbered(labels=new_labels),
    )
    return replace(predictions.renumbered(labels=new_labels), dataset=narrowed)


def _leftmost(boxes: Boxes, dataset: Dataset, limit: int) -> Bools:
    """Return whether each box is among the `limit` leftmost of its image and class."""
    keys = class_image_keys(boxes, dataset)
    is_kept = np.bincount(keys)[keys] <= limit
    crowded = np.flatnonzero(~is_kept)
    crowded = crowded[np.lexsort((boxes.xywh[crowded, 0], keys[crowded]))]
    rank_from_left = np.arange(len(crowded)) - np.searchsorted(keys[crowded], keys[crowded])
    is_kept[crowded[rank_from_left < limit]] = True
    return is_kept
