"""Where a detector's lost AP goes. The causes add up to all of it."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.sorting import best_first, group_by
from detbench.metrics.evaluation import FALSE_ALARM, IGNORED, Evaluation

ERROR_TYPES = ("class", "location", "both", "duplicate", "background")
CLASS, LOCATION, BOTH, DUPLICATE, BACKGROUND, NO_ERROR = range(6)
NEAR = 0.1  # a box that overlaps nothing more than this is on the background


def classify(evaluation: Evaluation) -> tuple[Ints, Ints]:
    """Per prediction: its type, and the object that it hit or, if misnamed or misplaced, meant."""
    found, objects = evaluation.predictions, evaluation.dataset.objects
    required = np.flatnonzero(objects.required)
    order, starts = group_by(
        objects.image[required], len(evaluation.dataset), np.arange(len(required), dtype=np.int32)
    )
    rows = required[order]
    return _classify(
        found.image, found.label, found.xywh, evaluation.partners, starts, rows,
        objects.label[rows], objects.xywh[rows], evaluation.protocol.thresholds[0],
    )  # fmt: skip


@kernel
def _classify(
    image: Ints, label: Ints, xywh: Floats, partners: Ints, starts: Ints, rows: Ints,
    object_label: Ints, object_xywh: Floats, threshold: float,
) -> tuple[Ints, Ints]:  # fmt: skip
    kind, target = np.full(len(image), NO_ERROR, np.int8), partners.copy()
    for row in range(len(image)):
        if partners[row] != FALSE_ALARM:
            continue
        x, y, width, height = xywh[row, 0], xywh[row, 1], xywh[row, 2], xywh[row, 3]
        same = other = 0.0
        same_at = other_at = 0
        for at in range(starts[image[row]], starts[image[row] + 1]):
            left, top = object_xywh[at, 0], object_xywh[at, 1]
            across = min(x + width, left + object_xywh[at, 2]) - max(x, left)
            down = min(y + height, top + object_xywh[at, 3]) - max(y, top)
            shared = max(across, 0.0) * max(down, 0.0)
            iou = shared / (width * height + object_xywh[at, 2] * object_xywh[at, 3] - shared)
            if object_label[at] == label[row]:
                if iou > same:
                    same, same_at = iou, at
            elif iou > other:
                other, other_at = iou, at
        if NEAR <= same < threshold:
            kind[row], target[row] = LOCATION, rows[same_at]
        elif other >= threshold:
            kind[row], target[row] = CLASS, rows[other_at]
        else:
            kind[row] = DUPLICATE if same >= threshold else BACKGROUND if other <= NEAR else BOTH
    return kind, target


CAUSES = (*ERROR_TYPES, "missed", "never found", "loose")
MISSED, NEVER_FOUND, LOOSE = range(NO_ERROR, len(CAUSES))
LEAST_AP50, FEWEST_OBJECTS = 0.05, 5  # a class below the first, with the second, is never found


class Diagnosis(NamedTuple):
    lost: Floats
    """(classes, causes): the shares of AP, which add up to 1 - AP."""
    fate: Ints
    """Per object: the cause if it has no confident hit, and else -1."""
    confusions: Counter[tuple[int, int]]
    """Confident boxes that fit an object of another class, by its label and theirs."""

    @property
    def by_cause(self) -> dict[str, float]:
        """The largest first."""
        totals = dict(zip(CAUSES, self.lost.sum(0).tolist(), strict=True))
        return dict(sorted(totals.items(), key=lambda pair: -pair[1]))


def diagnose(evaluation: Evaluation, thresholds: Floats | float) -> Diagnosis:
    """Each object is worth the precision at its hit, at IoU 0.5, and the rest of it is lost.

    With a confident hit, that is for the false alarms that outrank it. Without, it is for a
    confident box that misnames or misplaces it, or else it was missed. A box is confident if
    its score reaches `thresholds`, which is one score or one for each class.
    """
    found, objects = evaluation.predictions, evaluation.dataset.objects
    partners = evaluation.partners
    kind, target = classify(evaluation)
    per_class = np.broadcast_to(thresholds, len(evaluation.dataset.class_names))
    is_confident = (found.scores >= per_class[found.label]) & (partners != IGNORED)
    confident = np.flatnonzero(is_confident)
    attempts = confident[kind[confident] <= LOCATION]
    attempts = attempts[best_first(found.scores[attempts])]
    tried, first = np.unique(target[attempts], return_index=True)
    fate = np.where(objects.required, MISSED, -1)
    fate[tried] = kind[attempts[first]]
    fate[partners[confident][partners[confident] >= 0]] = -1

    counts, ap50 = evaluation.matches.objects[:, 0], evaluation.by_class["AP50"]
    lost = np.zeros((len(counts), len(CAUSES)))
    has_fate = fate >= 0
    np.add.at(lost, (objects.label[has_fate], fate[has_fate]), 1)
    for label in np.flatnonzero(counts).tolist():
        _settle_hits(lost[label], evaluation, label, kind, fate, is_confident)
        if ap50[label] < LEAST_AP50 and counts[label] >= FEWEST_OBJECTS:
            lost[label] = np.arange(len(CAUSES)) == NEVER_FOUND
        lost[label] *= (1 - ap50[label]) / (lost[label].sum() or 1)  # AP samples 101 recalls
        lost[label, LOOSE] = ap50[label] - evaluation.by_class["AP"][label]

    misnamed = confident[kind[confident] == CLASS]
    pairs = zip(
        objects.label[target[misnamed]].tolist(), found.label[misnamed].tolist(), strict=True
    )
    lost /= np.count_nonzero(counts) or 1
    return Diagnosis(lost, fate, Counter(pairs))


def _settle_hits(
    lost: Floats, evaluation: Evaluation, label: int, kind: Ints, fate: Ints, is_confident: Bools
) -> None:
    """Charge a class's confident hits to their false alarms, and credit its others."""
    matches, partners = evaluation.matches, evaluation.partners
    rows = matches.ranked[matches.class_start[label] :][: matches.ranked_count[label]]
    rows = rows[partners[rows] != IGNORED]
    places = np.flatnonzero(partners[rows] >= 0)
    precision = np.arange(1, len(places) + 1) / (places + 1)
    worth = np.maximum.accumulate(precision[::-1])[::-1]
    sure = is_confident[rows[places]]
    np.subtract.at(lost, fate[partners[rows[places[~sure]]]], worth[~sure])
    ahead = np.cumsum(kind[rows[is_confident[rows]], None] == np.arange(NO_ERROR), 0)[places[sure]]
    lost[:NO_ERROR] += (1 - worth[sure]) @ (ahead / np.maximum(1, ahead.sum(1, keepdims=True)))
