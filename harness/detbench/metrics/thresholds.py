"""Precision and recall as functions of the score threshold.

A *hit* is a true positive, with an IoU of 0.5 or more. A *cut* is the position in the ranking of
the last box that a threshold keeps. A *group* is a set of related images, such as a video's frames.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.sorting import best_first
from detbench.metrics.evaluation import IGNORED, Evaluation
from detbench.metrics.proportions import GroupSums

CALIBRATION_BINS = 10  # the usual number for the expected calibration error
# Set by judgement: the many near-zero scores that AP needs would dominate.
LOWEST_CALIBRATED_SCORE = 0.1


@dataclass(frozen=True, eq=False)
class RankedBoxes:
    """The predictions that count, best first, and the objects that there were to find.

    A box is `in_scope` if it counts towards the figures, which may be those of one class or one
    slice. The others are kept in place, so that a position means the same in every scope.
    """

    scores: Floats
    is_hit: Bools
    in_scope: Bools
    box_labels: Ints
    box_images: Ints
    object_labels: Ints
    object_images: Ints
    image_groups: Ints
    """Each image's group, numbered from 0 without gaps."""

    @classmethod
    def of(cls, evaluation: Evaluation) -> "RankedBoxes":
        """Take the boxes and objects of an evaluation, without those that it ignores."""
        predictions = evaluation.predictions
        order = best_first(predictions.scores)
        order = order[(evaluation.partners != IGNORED).take(order)].astype(np.intp)
        objects = evaluation.dataset.objects
        return cls(
            scores=predictions.scores.take(order),
            is_hit=(evaluation.partners >= 0).take(order),
            in_scope=np.ones(len(order), bool),
            box_labels=predictions.label.take(order),
            box_images=predictions.image.take(order),
            object_labels=objects.label[objects.required],
            object_images=objects.image[objects.required],
            image_groups=np.unique(evaluation.grouping.groups, return_inverse=True)[1],
        )

    def take(self, positions: Ints | Bools) -> "RankedBoxes":
        """Keep only these boxes, and all the objects."""
        return replace(
            self,
            scores=self.scores[positions],
            is_hit=self.is_hit[positions],
            in_scope=self.in_scope[positions],
            box_labels=self.box_labels[positions],
            box_images=self.box_images[positions],
        )

    def of_class(self, label: int) -> "RankedBoxes":
        """Narrow the scope to one class."""
        return self._narrowed(self.box_labels == label, self.object_labels == label)

    def on_images(self, is_included: Bools) -> "RankedBoxes":
        """Narrow the scope to some images, given a flag for every image."""
        return self._narrowed(is_included[self.box_images], is_included[self.object_images])

    def _narrowed(self, boxes: Bools, objects: Bools) -> "RankedBoxes":
        return replace(
            self,
            in_scope=self.in_scope & boxes,
            object_labels=self.object_labels[objects],
            object_images=self.object_images[objects],
        )

    def cuts(self) -> Ints:
        """Return the positions of the boxes whose scores are worth trying as a threshold.

        A threshold cannot separate equal scores, and lowering it only helps if that adds a hit.
        """
        last_of_ties = np.flatnonzero(self.scores != np.append(self.scores[1:], np.nan))
        hits = np.cumsum(self.is_hit & self.in_scope)[last_of_ties]
        return last_of_ties[np.diff(hits, prepend=0) > 0]

    def curves(self, cuts: Ints) -> dict[str, Floats]:
        """Return `precision`, `recall` and `F1` when the boxes up to each cut are kept."""
        hits = np.cumsum(self.is_hit & self.in_scope)[cuts]
        kept = np.cumsum(self.in_scope)[cuts]
        objects = len(self.object_labels)
        return {
            "precision": hits / np.maximum(kept, 1),
            "recall": hits / max(objects, 1),
            "F1": 2 * hits / np.maximum(kept + objects, 1),
        }

    def sums_at(self, metric: str, cuts: Ints) -> GroupSums:
        """Return the sums that bound `precision` or `recall`, at each cut."""
        hits = (self.is_hit & self.in_scope).astype(np.int64)
        trials = self.in_scope.astype(np.int64)
        objects = self._per_group(self.object_images)
        if metric == "recall":
            trials[:] = 0
        else:
            objects[:] = 0
        groups = self.image_groups[self.box_images]
        return GroupSums.running(groups, hits, trials, objects).take(cuts)

    def counts(self, metric: str) -> tuple[Floats, Floats]:
        """Return each group's successes and trials for a metric, when all the boxes are kept."""
        hits = self._per_group(self.box_images[self.is_hit & self.in_scope])
        kept = self._per_group(self.box_images[self.in_scope])
        objects = self._per_group(self.object_images)
        return hits, {"precision": kept, "recall": objects, "F1": (kept + objects) / 2}[metric]

    def _per_group(self, images: Ints) -> Floats:
        group_count = int(self.image_groups.max(initial=-1)) + 1
        return np.bincount(self.image_groups[images], minlength=group_count).astype(float)

    def best_tradeoff(self, held_metric: str, minimum: float, weights: Floats) -> Floats:
        """Return the best precision at a minimum recall, or the best recall at a minimum precision.

        `weights` has the shape (groups, resamples), and there is one result per resample. It is 0
        where no threshold reaches the minimum.
        """
        boxes = self.take(self.in_scope)
        is_cut = np.zeros(len(boxes.scores), bool)
        is_cut[boxes.cuts()] = True
        objects = self._per_group(self.object_images) @ weights
        groups = self.image_groups[boxes.box_images]
        holds_recall = held_metric == "recall"
        return _best_tradeoff(groups, boxes.is_hit, is_cut, weights, objects, minimum, holds_recall)

    def calibration(self) -> tuple[float, list[dict[str, Any]]]:
        """Return the expected calibration error and its bins; NaN unless scores are from 0 to 1."""
        shown = self.scores >= LOWEST_CALIBRATED_SCORE
        if not shown.any() or self.scores[0] > 1 or self.scores[-1] < 0:
            return np.nan, []
        scores = self.scores[shown]
        bins = np.minimum(scores * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        counts = np.bincount(bins, None, CALIBRATION_BINS)
        claimed = np.bincount(bins, scores, CALIBRATION_BINS)
        right = np.bincount(bins, self.is_hit[shown], CALIBRATION_BINS)
        table = [
            {"score": float(claimed[b] / n), "precision": float(right[b] / n), "count": int(n)}
            for b, n in enumerate(counts)
            if n
        ]
        return float(np.abs(claimed - right).sum() / len(scores)), table


@kernel
def _best_tradeoff(
    group: Ints,
    is_hit: Bools,
    is_cut: Bools,
    weights: Floats,
    objects: Floats,
    minimum: float,
    holds_recall: bool,
) -> Floats:
    """Walk down the ranked boxes once, and track every resample's precision and recall."""
    resamples = weights.shape[1]
    kept = np.zeros(resamples)
    hits = np.zeros(resamples)
    best = np.zeros(resamples)
    for box in range(len(group)):
        for resample in range(resamples):
            kept[resample] += weights[group[box], resample]
            hits[resample] += weights[group[box], resample] * is_hit[box]
        if is_cut[box]:
            for resample in range(resamples):
                precision = hits[resample] / kept[resample]
                recall = hits[resample] / objects[resample]
                if (recall if holds_recall else precision) >= minimum:
                    best[resample] = max(best[resample], precision if holds_recall else recall)
    return best
