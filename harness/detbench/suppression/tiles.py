"""Merge the boxes that overlapping views of one image gave.

Two boxes are compared only where both views could see, so an object that a seam cuts still matches
itself, while one that merely lies inside another does not. Each side of a merged box comes from the
views in which that side was whole.
"""

from collections.abc import Sequence

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints, run_starts
from detbench.core.compiled import inlined, kernel
from detbench.core.detections import Detections

SAME_OBJECT = 0.6  # IoU, where both views see
EDGE = 0.015  # of a view: a side this near a seam is cut by it
STILL_CUT = 0.3  # times the score of a box whose rest no view found
LARGE = 2  # tiles. The whole image's view is coarse, so smaller boxes of it count for less.


def merge_views(found: Sequence[Detections], views: Floats, groups: Ints) -> Detections:
    """`views` are corners, the whole image first; `found` has each one's boxes in its own pixels.

    Labels with one number in `groups` are one class.
    """
    starts, boxes = run_starts([len(part) for part in found]), Detections.concatenate(found)
    view = np.arange(len(views)).repeat(np.diff(starts))
    frame = views[view]
    xyxy = boxes.xyxy + np.tile(frame[:, :2], 2)
    inward, reach = np.array([1, 1, -1, -1]), EDGE * np.tile(frame[:, 2:] - frame[:, :2], 2)
    is_cut = (frame != views[0]) & ((xyxy - frame) * inward < reach)
    xyxy = np.where(is_cut, frame, xyxy)
    scores = boxes.scores.astype(np.float64)

    pairs, overlap = _pairs(xyxy, groups[boxes.labels], starts, views)
    strength = overlap * np.sqrt(np.abs(scores[pairs].prod(1)))
    leader = _clusters(pairs[np.argsort(-strength, kind="stable")], view)
    leaders, cluster = np.unique(leader, return_inverse=True)
    longer, tile = (xyxy[:, 2:] - xyxy[:, :2]).max(1), (views[-1, 2:] - views[-1, :2]).max()
    scores *= np.where(view == 0, np.minimum(1, longer / (LARGE * tile)), 1)
    merged, merged_scores = _fused(xyxy, scores, is_cut, cluster)
    order = np.argsort(-merged_scores, kind="stable")
    return Detections.unchecked(merged[order], merged_scores[order], boxes.labels[leaders[order]])


@inlined
def _within(xyxy: Floats, row: int, region: Floats) -> tuple[float, float, float, float]:
    left, top = max(xyxy[row, 0], region[0]), max(xyxy[row, 1], region[1])
    return left, top, min(xyxy[row, 2], region[2]), min(xyxy[row, 3], region[3])


@kernel
def _touching(xyxy: Floats, start: int, stop: int, region: Floats) -> Ints:
    rows, count = np.empty(stop - start, np.int64), 0
    for row in range(start, stop):
        left, top, right, bottom = _within(xyxy, row, region)
        if right > left and bottom > top:
            rows[count] = row
            count += 1
    return rows[:count]


@kernel
def _pairs(xyxy: Floats, labels: Ints, starts: Ints, views: Floats) -> tuple[Ints, Floats]:
    """The boxes of different views that agree, and how well."""
    rows, overlaps, region = [0][:0], [0.0][:0], np.empty(4)
    for first in range(len(views)):
        for second in range(first + 1, len(views)):
            region[0], region[1], region[2], region[3] = _within(views, first, views[second])
            if region[2] <= region[0] or region[3] <= region[1]:
                continue
            others = _touching(xyxy, starts[second], starts[second + 1], region)
            for one in _touching(xyxy, starts[first], starts[first + 1], region):
                left, top, right, bottom = _within(xyxy, one, region)
                for other in others:
                    if labels[one] != labels[other]:
                        continue
                    west, north, east, south = _within(xyxy, other, region)
                    width = max(0.0, min(right, east) - max(left, west))
                    shared = width * max(0.0, min(bottom, south) - max(top, north))
                    areas = (right - left) * (bottom - top) + (east - west) * (south - north)
                    if shared >= SAME_OBJECT * (areas - shared):
                        rows.extend((one, other))
                        overlaps.append(shared / (areas - shared))
    return np.array(rows).reshape(-1, 2), np.array(overlaps)


@kernel
def _clusters(pairs: Ints, view: Ints) -> Ints:
    """Join pairs in order, but never two boxes of one view: its own NMS has kept both."""
    leader, following = np.arange(len(view)), np.full(len(view), -1)
    for pair in pairs:
        one, other = leader[pair[0]], leader[pair[1]]
        member, last, clashes = one, one, False
        while member >= 0 and not clashes:
            rival = other
            while rival >= 0 and view[rival] != view[member]:
                rival = following[rival]
            last, member, clashes = member, following[member], rival >= 0
        if not clashes:
            following[last] = other
            while other >= 0:
                leader[other], other = one, following[other]
    return leader


def _fused(xyxy: Floats, scores: Floats, is_cut: Bools, cluster: Ints) -> tuple[Floats, Floats]:
    """Each cluster's box and score. A side that every view cut stays at the furthest seam."""
    count, outward = cluster.max(initial=-1) + 1, np.array([-1, -1, 1, 1])
    weights = ~is_cut * (scores[:, None] ** 2 + 1e-30)
    sums, totals, best = np.zeros((count, 4)), np.zeros((count, 4)), np.full(count, -np.inf)
    furthest = np.full((count, 4), -np.inf)
    for side in range(4):
        sums[:, side] = np.bincount(cluster, weights[:, side] * xyxy[:, side], count)
        totals[:, side] = np.bincount(cluster, weights[:, side], count)
        np.maximum.at(furthest[:, side], cluster, outward[side] * xyxy[:, side])
    np.maximum.at(best, cluster, scores)
    merged = np.divide(sums, totals, out=outward * furthest, where=totals > 0)
    merged[:, 2:] = np.maximum(merged[:, :2], merged[:, 2:])
    return merged, np.where(totals.all(1), best, STILL_CUT * best)
