"""Compute precision-recall curves and AP from matches, as pycocotools' `accumulate` does.

`matching.py` explains hits, excused predictions, and the ranked and matched lists.
"""

from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.metrics.matching import (
    ONE,
    MaskOverlaps,
    Matches,
    MatchRules,
    PredictionsByClass,
    SortedObjects,
    bit_of,
    match_class,
)

RECALL_DETECTIONS = (1, 10)  # the detections per image and class of COCO's AR1 and AR10
EPSILON = float(np.spacing(1))  # pycocotools adds this to the denominator of every precision


class Curves(NamedTuple):
    """The curves of every class. They are NaN where a class has no required objects of a size."""

    precision: Floats
    """Shape (classes, sizes, thresholds, recall points): the interpolated precision."""
    ap: Floats
    """Shape (classes, sizes, thresholds)."""
    recall: Floats
    """Shape (classes, sizes, thresholds, 3): with 1, 10 and the maximum detections per image."""


@kernel
def score_classes(
    labels: Ints,
    truth: SortedObjects,
    predicted: PredictionsByClass,
    overlaps: MaskOverlaps,
    rules: MatchRules,
    matches: Matches,
    recall_grid: Floats,
    all_points: bool,
    curves: Curves,
) -> None:
    """Match the classes in `labels`, and write their parts of `matches` and `curves`."""
    for label in labels:
        match_class(label, truth, predicted, overlaps, rules, matches)
        for size in range(4):
            if matches.objects[label, size]:
                _fill_curves(label, size, matches, recall_grid, all_points, curves)
            else:
                curves.precision[label, size] = np.nan
                curves.ap[label, size] = np.nan
                curves.recall[label, size] = np.nan


@kernel
def _fill_curves(
    label: int, size: int, matches: Matches, recall_grid: Floats, all_points: bool, curves: Curves
) -> None:
    """Write the precision, AP and recall of one class and size range, at every IoU threshold.

    The interpolated precision at a recall is the best precision at that recall or a higher one. AP
    is its mean over `recall_grid` or, with `all_points`, the exact area under it.
    """
    objects = matches.objects[label, size]
    start = matches.class_start[label]
    stop = start + matches.matched_count[label]
    ranked_sizes = matches.ranked_sizes[start:]
    rank = matches.rank[start:stop]
    hit = matches.hit[start:stop]
    excused = matches.excused[start:stop]
    rank_in_image = matches.rank_in_image[start:stop]

    # An unmatched prediction is a false alarm only in its own size range. Counting the predictions
    # in this range once lets the loop over thresholds visit only the much shorter matched list.
    is_in_range = np.empty(len(rank), np.int64)
    in_range_so_far = np.empty(len(rank), np.int64)
    total = position = 0
    for match in range(len(rank)):
        while position <= rank[match]:
            total += ranked_sizes[position] >> size & 1
            position += 1
        is_in_range[match] = ranked_sizes[rank[match]] >> size & 1
        in_range_so_far[match] = total

    # Find the fewest hits that reach each recall point. Counting up from just below, with the same
    # division as pycocotools, gives its rounding where a recall lands exactly on a point.
    hits_needed = np.empty(len(recall_grid), np.int64)
    for point in range(len(recall_grid)):
        needed = max(1, int(recall_grid[point] * objects) - 1)
        while needed / objects < recall_grid[point]:
            needed += 1
        hits_needed[point] = needed

    # Precision rises only at a hit, so it is needed nowhere else. `at_hit[i]` first holds the
    # number of false alarms before hit i, and then the interpolated precision at that hit.
    at_hit = np.empty(len(rank) + 1)
    for threshold in range(curves.ap.shape[2]):
        bit = bit_of(size, threshold)
        hits = matched_in_range = hits_in_top_1 = hits_in_top_10 = 0
        for match in range(len(rank)):
            # This loop has no branches: an entry is overwritten until a hit moves on to the next.
            is_hit = np.int64(hit[match] >> bit & ONE)
            is_matched = np.int64((hit[match] | excused[match]) >> bit & ONE)
            matched_in_range += is_matched & is_in_range[match]
            at_hit[np.uint64(hits)] = in_range_so_far[match] - matched_in_range
            hits += int(is_hit)
            hits_in_top_1 += is_hit & (rank_in_image[match] < RECALL_DETECTIONS[0])
            hits_in_top_10 += is_hit & (rank_in_image[match] < RECALL_DETECTIONS[1])

        best = sum_at_hits = 0.0
        for i in range(hits - 1, -1, -1):
            best = max(best, (i + 1) / (at_hit[i] + (i + 1) + EPSILON))
            at_hit[i] = best
            sum_at_hits += best

        sum_at_points = 0.0
        for point in range(len(recall_grid)):
            precision = at_hit[hits_needed[point] - 1] if hits_needed[point] <= hits else 0.0
            curves.precision[label, size, threshold, point] = precision
            sum_at_points += precision
        ap = sum_at_hits / objects if all_points else sum_at_points / len(recall_grid)
        curves.ap[label, size, threshold] = ap
        for column, count in enumerate((hits_in_top_1, hits_in_top_10, hits)):
            curves.recall[label, size, threshold, column] = count / objects
