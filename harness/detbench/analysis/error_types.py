"""Why AP50 is not 1: the six error types of TIDE (Bolya et al. 2020), and class confusions."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.sorting import best_first, group_by
from detbench.metrics.evaluation import FALSE_ALARM, IGNORED, Evaluation

ERROR_TYPES = ("class", "location", "both", "duplicate", "background", "missed")
CLASS, LOCATION, BOTH, DUPLICATE, BACKGROUND, MISSED, NO_ERROR = range(7)
NEAR = 0.1  # a box that overlaps nothing more than this is on the background
NOTHING = -1


class Errors(NamedTuple):
    gain: dict[str, float]
    """Per type: how much AP50 would rise if only that type were put right."""
    counts: dict[str, int]
    kind: Ints
    """Per prediction."""
    target: Ints
    """Per prediction: the object that it hit, or that a class or location error was meant for."""
    missed: Bools
    """Per object: nothing came near enough to count as an attempt."""


def find_errors(evaluation: Evaluation) -> Errors:
    """Sort the false alarms at the lowest IoU threshold into types, and price each type."""
    found, objects = evaluation.predictions, evaluation.dataset.objects
    partners, classes = evaluation.partners, len(evaluation.dataset.class_names)
    required = np.flatnonzero(objects.required)
    order, starts = group_by(
        objects.image[required], len(evaluation.dataset), np.arange(len(required), dtype=np.int32)
    )
    rows = required[order]
    kind, target = _classify(
        found.image, found.label, found.xywh, partners, starts, rows,
        objects.label[rows], objects.xywh[rows], evaluation.protocol.thresholds[0],
    )  # fmt: skip

    # Of the errors meant for an object that nothing hit, the best can be turned into its hit.
    unfound = objects.required.copy()
    unfound[partners[partners >= 0]] = False
    attempts = np.flatnonzero(kind <= LOCATION)
    attempts = attempts[unfound[target[attempts]]]
    attempts = attempts[best_first(found.scores[attempts])]
    fixable = attempts[np.sort(np.unique(target[attempts], return_index=True)[1])]
    missed = unfound.copy()
    missed[target[fixable]] = False
    becomes_hit = np.zeros(len(found), bool)
    becomes_hit[fixable] = True

    movers = fixable[kind[fixable] == CLASS]
    order, mover_start = group_by(
        objects.label[target[movers]], classes, np.arange(len(movers), dtype=np.int32)
    )
    matches = evaluation.matches
    ap = _ap_after_each_fix(
        matches.class_start, matches.ranked_count, matches.ranked, partners, kind, becomes_hit,
        found.scores, found.scores[movers[order]], mover_start, matches.objects[:, 0].copy(),
        np.bincount(objects.label[missed], minlength=classes),
        np.array(evaluation.protocol.recall_grid),
    )  # fmt: skip
    scored = ap[matches.objects[:, 0] > 0]
    gains = (scored[:, :NO_ERROR] - scored[:, NO_ERROR:]).sum(0) / max(1, len(scored))
    counts = [*np.bincount(kind, minlength=NO_ERROR)[:MISSED].tolist(), int(missed.sum())]
    by_type = (dict(zip(ERROR_TYPES, values, strict=True)) for values in (gains.tolist(), counts))
    return Errors(next(by_type), next(by_type), kind, target, missed)


def confusions(evaluation: Evaluation, errors: Errors, floor: float) -> Counter[tuple[int, int]]:
    """Counts by (true label, predicted label) at a score floor, with `NOTHING` for either side."""
    found, objects = evaluation.predictions, evaluation.dataset.objects
    shown = (found.scores >= floor) & (evaluation.partners != IGNORED)
    predicted = np.full(len(objects), NOTHING)
    taken_by = np.full(len(objects), NOTHING)
    confused = np.flatnonzero(shown & (errors.kind == CLASS))
    # The best wrong class stands for an object, unless something hit it.
    for rows in (
        confused[np.argsort(found.scores[confused])],
        np.flatnonzero(shown & (errors.kind == NO_ERROR)),
    ):
        predicted[errors.target[rows]], taken_by[errors.target[rows]] = found.label[rows], rows
    shown[taken_by[taken_by != NOTHING]] = False
    pairs = zip(
        objects.label[objects.required].tolist(), predicted[objects.required].tolist(), strict=True
    )
    return Counter(pairs) + Counter((NOTHING, label) for label in found.label[shown].tolist())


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


@kernel
def _ap_after_each_fix(
    class_start: Ints, ranked_count: Ints, ranked: Ints, partners: Ints, kind: Ints,
    becomes_hit: Bools, scores: Floats, mover_scores: Floats, mover_start: Ints, objects: Ints,
    missed: Ints, grid: Floats,
) -> Floats:  # fmt: skip
    """(classes, types + 1): the last column has nothing fixed."""
    ap = np.zeros((len(objects), NO_ERROR + 1))
    for label in np.flatnonzero(objects):
        # Per fix: the precision at each hit. A fix drops its own type's false alarms.
        precision = np.empty((NO_ERROR + 1, objects[label]))
        hits, wrong = np.zeros(NO_ERROR + 1, np.int64), np.zeros(NO_ERROR + 1, np.int64)
        all_wrong, mover = 0, mover_start[label]
        stop = class_start[label] + ranked_count[label]
        for position in range(class_start[label], stop + 1):
            row = ranked[position] if position < stop else -1
            while mover < mover_start[label + 1] and (row < 0 or mover_scores[mover] > scores[row]):
                _add_hit(precision, hits, CLASS, all_wrong - wrong[CLASS])
                mover += 1
            if row < 0 or partners[row] == IGNORED:
                continue
            if partners[row] >= 0:
                for fix in range(NO_ERROR + 1):
                    _add_hit(precision, hits, fix, all_wrong - wrong[fix])
                continue
            if kind[row] == LOCATION and becomes_hit[row]:
                _add_hit(precision, hits, LOCATION, all_wrong - wrong[LOCATION])
            all_wrong += 1
            wrong[kind[row]] += 1
        for fix in range(NO_ERROR + 1):
            total = objects[label] - missed[label] * (fix == MISSED)
            best, at = 0.0, hits[fix]
            for recall in grid[::-1]:
                while at > 0 and at / total >= recall:
                    best = max(best, precision[fix, at - 1])
                    at -= 1
                ap[label, fix] += best / len(grid)
    return ap


@kernel
def _add_hit(precision: Floats, hits: Ints, fix: int, false_alarms: int) -> None:
    precision[fix, hits[fix]] = (hits[fix] + 1) / (hits[fix] + 1 + false_alarms)
    hits[fix] += 1
