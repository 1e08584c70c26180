"""How much each image adds to AP, or takes from it, given which classes it holds."""

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.matching import Matches, bit_of

ONE = np.uint64(1)


def surplus_by_image(evaluation: Evaluation) -> Floats:
    """In objects: each class's objects, times how its AP moves with the image's weight.

    A class's surpluses add up to zero, so an image of hard classes is not the worse for that.
    """
    dataset, matches = evaluation.dataset, evaluation.matches
    surplus, thresholds = np.zeros(len(dataset)), len(evaluation.protocol.thresholds)
    ap = _add_credit(matches, evaluation.predictions.image, thresholds, surplus)
    objects = dataset.objects.take(dataset.objects.required)
    expected = np.bincount(objects.image, ap[objects.label], len(dataset))
    return np.asarray(surplus / thresholds - expected)


@kernel
def _add_credit(matches: Matches, image: Ints, thresholds: int, credit: Floats) -> Floats:
    """A hit earns its precision, and every box raises or lowers that of the hits after it."""
    ap = np.zeros(len(matches.objects))
    for label in range(len(ap)):
        start, count = matches.class_start[label], matches.matched_count[label]
        rank, ranked = matches.rank[start:], matches.ranked[start:]
        cost_from = np.zeros(matches.ranked_count[label] + 1)  # to a false alarm at each rank
        precision, claimed = np.empty(count), np.empty(count)
        for threshold in range(thresholds):
            bit, hits, excused = bit_of(0, threshold), 0, 0
            for at in range(count):
                hits += int(matches.hit[start + at] >> bit & ONE)
                excused += int(matches.excused[start + at] >> bit & ONE)
                claimed[at] = max(1, rank[at] + 1 - excused)
                precision[at] = hits / claimed[at]
            gain = cost = 0.0
            for at in range(count - 1, -1, -1):
                owner = image[ranked[rank[at]]]
                if matches.hit[start + at] >> bit & ONE:
                    gain += (1 - precision[at]) / claimed[at]
                    cost += precision[at] / claimed[at]
                    cost_from[rank[at]] += precision[at] / claimed[at]
                    credit[owner] += precision[at] + gain + cost  # `cost` is taken back below
                    ap[label] += precision[at] / matches.objects[label, 0] / thresholds
                elif matches.excused[start + at] >> bit & ONE:
                    credit[owner] += cost
        for position in range(len(cost_from) - 2, -1, -1):
            cost_from[position] += cost_from[position + 1]
            credit[image[ranked[position]]] -= cost_from[position]
    return ap
