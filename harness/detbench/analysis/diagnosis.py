"""Where a detector's lost AP goes. The causes add up to all of it."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from detbench.analysis.error_types import CLASS, ERROR_TYPES, LOCATION, NO_ERROR, classify
from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.sorting import best_first
from detbench.metrics.evaluation import IGNORED, Evaluation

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
