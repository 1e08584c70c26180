"""A part of some predictions that pycocotools can score in a given time."""

from dataclasses import replace

import numpy as np

from detbench.core.arrays import Bools, Ints
from detbench.core.dataset import LEFT_OUT, Boxes, Predictions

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
