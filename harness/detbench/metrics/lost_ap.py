"""Split the AP that a detector loses, which is 1 - AP, among causes that add up to all of it.

False alarms (false positives) get the five error types of TIDE (Bolya et al. 2020):

- `class`: the box fits an object of another class.
- `location`: it overlaps an object of its class, but too little.
- `both`: it overlaps an object of another class, and too little.
- `duplicate`: it fits an object of its class that a better box has taken.
- `background`: it overlaps no object.

A box that fits several types gets the first of `location`, `class` and `duplicate` that applies.

Three more causes complete the sum. `missed` is for objects that no box above the score threshold
tried to find, `never found` is for classes that the detector all but lacks, and `loose` is the gap
between AP50 and AP. Unlike TIDE, which fixes one type at a time, `diagnose` shares out the loss.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.sorting import best_first, group_by
from detbench.metrics.evaluation import FALSE_ALARM, IGNORED, Evaluation

CAUSES = ("class", "location", "both", "duplicate", "background", "missed", "never found", "loose")
CLASS, LOCATION, BOTH, DUPLICATE, BACKGROUND, MISSED, NEVER_FOUND, LOOSE = range(len(CAUSES))
# The first five causes are also the error types of false alarms, so their order matters. Any other
# prediction has the type `NO_ERROR`, which is also the number of real types. It equals `MISSED`,
# but is never used as a cause.
NO_ERROR = 5
NO_CAUSE = -1
# TIDE's threshold for the background. An IoU of exactly this is a location error with an object of
# the box's own class, but background with an object of another class.
BACKGROUND_IOU = 0.1
# Set by judgement: a class with at least this many objects and an AP50 below this is "never found".
NEVER_FOUND_OBJECTS = 5
NEVER_FOUND_AP50 = 0.05


class Diagnosis(NamedTuple):
    """Where a detector's AP was lost."""

    lost: Floats
    """Shape (classes, causes): the lost AP. All entries together add up to 1 - AP."""
    fate: Ints
    """For each object, the cause that it has no hit above the score threshold: `CLASS`, `LOCATION`
    or `MISSED`. It is `NO_CAUSE` if the object has such a hit, or need not be found."""
    confusions: Counter[tuple[int, int]]
    """The number of class errors above the score threshold, by true and predicted label."""

    @property
    def by_cause(self) -> dict[str, float]:
        """The lost AP of each cause over all classes, the largest first."""
        totals = zip(CAUSES, self.lost.sum(0).tolist(), strict=True)
        return dict(sorted(totals, key=lambda pair: -pair[1]))


def diagnose(evaluation: Evaluation, thresholds: Floats | float) -> Diagnosis:
    """Attribute each class's lost AP to its causes.

    AP50 is the mean, over a class's objects, of the interpolated precision at the object's hit, or
    0 if it has none. So each object loses 1 minus that precision. If its hit is above the score
    threshold, the loss is shared among the false alarms that outrank the hit. Otherwise it goes to
    the best class or location error on the object above the threshold, or else to `missed`.

    Args:
        evaluation: An evaluation whose lowest IoU threshold is 0.5.
        thresholds: The score threshold, or one for each class. A score that equals it is above it.
    """
    predictions = evaluation.predictions
    objects = evaluation.dataset.objects
    # A prediction's partner is the row of the object that it hit, or a negative `FALSE_ALARM` or
    # `IGNORED`.
    partners = evaluation.partners
    # Column 0 is the size range of all objects. Crowds and difficult objects are not counted.
    object_counts = evaluation.matches.objects[:, 0]
    error_type, target = classify(evaluation)
    class_thresholds = np.broadcast_to(thresholds, len(object_counts))
    is_above = (predictions.scores >= class_thresholds[predictions.label]) & (partners != IGNORED)

    near_misses = np.flatnonzero(is_above & (error_type <= LOCATION))  # `CLASS` or `LOCATION`
    near_misses = near_misses[best_first(predictions.scores[near_misses])]
    nearly_found, best = np.unique(target[near_misses], return_index=True)
    fate = np.where(objects.required, MISSED, NO_CAUSE)
    fate[nearly_found] = error_type[near_misses[best]]
    fate[partners[is_above & (partners >= 0)]] = NO_CAUSE

    # Count the loss in objects first, starting with a whole one for each object that has a cause.
    lost = np.zeros((len(object_counts), len(CAUSES)))
    has_cause = fate != NO_CAUSE
    np.add.at(lost, (objects.label[has_cause], fate[has_cause]), 1)
    for label in np.flatnonzero(object_counts).tolist():
        ap50 = evaluation.by_class["AP50"][label]
        _account_for_hits(lost[label], evaluation, label, error_type, fate, is_above)
        if ap50 < NEVER_FOUND_AP50 and object_counts[label] >= NEVER_FOUND_OBJECTS:
            # Discard the causes found so far, so that the whole loss at AP50 goes to this one.
            lost[label] = np.arange(len(CAUSES)) == NEVER_FOUND
        # Scale to the reported AP50, which samples 101 recalls and so is not quite the exact area.
        # `or 1` avoids 0 / 0 for a class that lost nothing.
        lost[label] *= (1 - ap50) / (lost[label].sum() or 1)
        lost[label, LOOSE] = ap50 - evaluation.by_class["AP"][label]
    lost /= np.count_nonzero(object_counts) or 1

    is_confused = is_above & (error_type == CLASS)
    true_labels = objects.label[target[is_confused]].tolist()
    predicted_labels = predictions.label[is_confused].tolist()
    return Diagnosis(lost, fate, Counter(zip(true_labels, predicted_labels, strict=True)))


def _account_for_hits(
    lost: Floats, evaluation: Evaluation, label: int, error_type: Ints, fate: Ints, is_above: Bools
) -> None:
    """Update one class's loss by cause, counted in objects, with the precision at its hits."""
    matches = evaluation.matches
    partners = evaluation.partners
    # These are the class's predictions, best first, without those beyond an image's maximum.
    rows = matches.ranked[matches.class_start[label] :][: matches.ranked_count[label]]
    rows = rows[partners[rows] != IGNORED]
    hit_ranks = np.flatnonzero(partners[rows] >= 0)
    precision = np.arange(1, len(hit_ranks) + 1) / (hit_ranks + 1)
    precision = np.maximum.accumulate(precision[::-1])[::-1]
    is_hit_above = is_above[rows[hit_ranks]]

    # A hit below the threshold still earns its precision, so its object is not wholly lost.
    weakly_hit = partners[rows[hit_ranks[~is_hit_above]]]
    np.subtract.at(lost, fate[weakly_hit], precision[~is_hit_above])

    # A hit above it loses the rest of its precision to the false alarms before it, by their types.
    one_hot_types = error_type[rows[is_above[rows]], None] == np.arange(NO_ERROR)
    errors_before = np.cumsum(one_hot_types, 0)[hit_ranks[is_hit_above]]
    shares = errors_before / np.maximum(1, errors_before.sum(1, keepdims=True))
    lost[:NO_ERROR] += (1 - precision[is_hit_above]) @ shares


def classify(evaluation: Evaluation) -> tuple[Ints, Ints]:
    """Return each prediction's error type and its target.

    The target of a class or location error is the row of the object that it nearly found. Any other
    prediction keeps its entry in `Evaluation.partners`.
    """
    predictions = evaluation.predictions
    objects = evaluation.dataset.objects
    required = np.flatnonzero(objects.required)
    order, image_start = group_by(
        objects.image[required], len(evaluation.dataset), np.arange(len(required), dtype=np.int32)
    )
    rows = required[order]
    return _classify_false_alarms(
        predictions.image,
        predictions.label,
        predictions.xywh,
        evaluation.partners,
        image_start,
        rows,
        objects.label[rows],
        objects.xywh[rows],
        evaluation.protocol.thresholds[0],
    )


@kernel
def _classify_false_alarms(
    image: Ints,
    label: Ints,
    xywh: Floats,
    partners: Ints,
    image_start: Ints,
    object_row: Ints,
    object_label: Ints,
    object_xywh: Floats,
    iou_threshold: float,
) -> tuple[Ints, Ints]:
    """Type each false alarm by its best IoUs with objects of its own class and of other classes.

    The `object_` arrays are sorted by image, and `image_start` says where each image begins.
    """
    error_type = np.full(len(image), NO_ERROR, np.int8)
    target = partners.copy()
    for row in range(len(image)):
        if partners[row] != FALSE_ALARM:
            continue
        x, y, width, height = xywh[row, 0], xywh[row, 1], xywh[row, 2], xywh[row, 3]
        own_iou = other_iou = 0.0
        own_object = other_object = 0
        for i in range(image_start[image[row]], image_start[image[row] + 1]):
            left, top = object_xywh[i, 0], object_xywh[i, 1]
            across = min(x + width, left + object_xywh[i, 2]) - max(x, left)
            down = min(y + height, top + object_xywh[i, 3]) - max(y, top)
            if min(across, down) <= 0:  # most pairs are apart, and need no division
                continue
            shared = across * down
            iou = shared / (width * height + object_xywh[i, 2] * object_xywh[i, 3] - shared)
            if object_label[i] == label[row]:
                if iou > own_iou:
                    own_iou = iou
                    own_object = i
            elif iou > other_iou:
                other_iou = iou
                other_object = i
        if BACKGROUND_IOU <= own_iou < iou_threshold:
            error_type[row] = LOCATION
            target[row] = object_row[own_object]
        elif other_iou >= iou_threshold:
            error_type[row] = CLASS
            target[row] = object_row[other_object]
        elif own_iou >= iou_threshold:
            error_type[row] = DUPLICATE
        else:
            error_type[row] = BACKGROUND if other_iou <= BACKGROUND_IOU else BOTH
    return error_type, target
