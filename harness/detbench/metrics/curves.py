"""From matches to precision, recall and AP."""

from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.metrics.matching import (
    Found,
    Matches,
    Overlaps,
    Rules,
    Truth,
    bit_of,
    match_class,
)

RECALL_DEPTHS = (1, 10)
ONE = np.uint64(1)
EPSILON = float(np.spacing(1))  # pycocotools adds it to every denominator


class Curves(NamedTuple):
    """All NaN where a class has no objects of a size."""

    precision: Floats
    """(classes, sizes, thresholds, recall points)."""
    ap: Floats
    """(classes, sizes, thresholds)."""
    recall: Floats
    """(classes, sizes, thresholds, 3): with 1, 10 and all predictions per image."""


@kernel
def score_classes(
    labels: Ints,
    truth: Truth,
    found: Found,
    overlaps: Overlaps,
    rules: Rules,
    matches: Matches,
    grid: Floats,
    all_points: bool,
    curves: Curves,
) -> None:
    """Match these classes and fill in their curves."""
    for label in labels:
        match_class(label, truth, found, overlaps, rules, matches)
        for size in range(4):
            if matches.objects[label, size]:
                _trace(label, size, matches, grid, all_points, curves)
            else:
                curves.precision[label, size] = np.nan
                curves.ap[label, size] = np.nan
                curves.recall[label, size] = np.nan


@kernel
def _trace(
    label: int, size: int, matches: Matches, grid: Floats, all_points: bool, curves: Curves
) -> None:
    start, objects = matches.class_start[label], matches.objects[label, size]
    stop = start + matches.matched_count[label]
    ranked_sizes, rank = matches.ranked_sizes[start:], matches.rank[start:stop]
    hit, excused = matches.hit[start:stop], matches.excused[start:stop]
    depth = matches.depth[start:stop]

    # Left unmatched, a prediction is a false alarm only in its own size range.
    in_range, in_range_so_far = np.empty(len(rank), np.int64), np.empty(len(rank), np.int64)
    total = position = 0
    for at in range(len(rank)):
        while position <= rank[at]:
            total += ranked_sizes[position] >> size & 1
            position += 1
        in_range[at], in_range_so_far[at] = ranked_sizes[rank[at]] >> size & 1, total

    hits_needed = np.empty(len(grid), np.int64)
    for point in range(len(grid)):
        needed = max(1, int(grid[point] * objects) - 1)
        while needed / objects < grid[point]:
            needed += 1
        hits_needed[point] = needed

    # The curve can only rise at a hit, so precision is needed nowhere else.
    at_hit = np.empty(len(rank) + 1)
    for threshold in range(curves.ap.shape[2]):
        bit = bit_of(size, threshold)
        hits = not_false = first = top_ten = 0
        for at in range(len(rank)):
            is_hit = np.int64(hit[at] >> bit & ONE)
            not_false += np.int64((hit[at] | excused[at]) >> bit & ONE) & in_range[at]
            at_hit[np.uint64(hits)] = in_range_so_far[at] - not_false
            hits += int(is_hit)
            first += is_hit & (depth[at] < RECALL_DEPTHS[0])
            top_ten += is_hit & (depth[at] < RECALL_DEPTHS[1])
        best = under_curve = 0.0
        for at in range(hits - 1, -1, -1):
            best = max(best, (at + 1) / (at_hit[at] + (at + 1) + EPSILON))
            at_hit[at] = best
            under_curve += best
        sampled = 0.0
        for point in range(len(grid)):
            precision = at_hit[hits_needed[point] - 1] if hits_needed[point] <= hits else 0.0
            curves.precision[label, size, threshold, point] = precision
            sampled += precision
        ap = under_curve / objects if all_points else sampled / len(grid)
        curves.ap[label, size, threshold] = ap
        for column, found in enumerate((first, top_ten, hits)):
            curves.recall[label, size, threshold, column] = found / objects
