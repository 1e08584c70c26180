"""Merge the boxes of tiled inference into one set of detections for the image.

A view is a region that the detector was run on: the whole image, or one of its overlapping tiles. A
seam is an edge of a tile that lies inside the image.

Two boxes are compared only in the region that both views see. An object that a seam cuts therefore
still matches itself, while an object that merely lies inside another does not. Each side of a
merged box comes from the views in which that side was not cut.
"""

from collections.abc import Sequence

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints, run_starts
from detbench.core.compiled import inlined, kernel
from detbench.core.detections import Detections

# Set by judgement: the least IoU of two boxes of one object, in the region both views see.
MATCH_IOU = 0.6
# Set by judgement: a box side within this share of a view from a seam is cut by it.
SEAM_MARGIN_SHARE = 0.015
# Set by judgement: it lowers the score of a box that has a side cut in every view.
CUT_SCORE_FACTOR = 0.3
# Set by judgement: the whole-image view is coarse, so its boxes keep their full score only if their
# longer side spans this many tile sides. A smaller box's score falls in proportion.
FULL_SCORE_TILES = 2


def merge_views(detections: Sequence[Detections], views: Floats, groups: Ints) -> Detections:
    """Return the merged boxes in image pixels, best first.

    Args:
        detections: Each view's boxes, in that view's own pixels.
        views: (views, 4) xyxy regions of the image. The first is the whole image, and the rest are
            tiles of equal size. `models/wrappers.py` does not merge an image that has no tiles.
        groups: A number for each label. Labels with the same number count as one class, and a
            merged box may get the label of any of its members. The caller groups labels by name.
    """
    starts = run_starts([len(part) for part in detections])
    boxes = Detections.concatenate(detections)
    view_of_box = np.arange(len(views)).repeat(np.diff(starts))
    view_xyxy = views[view_of_box]
    xyxy = boxes.xyxy + np.tile(view_xyxy[:, :2], 2)

    # Snap each side that is near a seam onto that seam. The image's own border is not a seam.
    distance_to_edge = (xyxy - view_xyxy) * np.array([1, 1, -1, -1])
    margin = SEAM_MARGIN_SHARE * np.tile(view_xyxy[:, 2:] - view_xyxy[:, :2], 2)
    is_cut = (view_xyxy != views[0]) & (distance_to_edge < margin)
    xyxy = np.where(is_cut, view_xyxy, xyxy)
    scores = boxes.scores.astype(np.float64)

    # Cluster the matching boxes, starting with the pairs that overlap most and score highest.
    pairs, overlap = _matching_pairs(xyxy, groups[boxes.labels], starts, views)
    # The scores are still the detector's own here. `abs` keeps a negative one from giving NaN.
    strength = overlap * np.sqrt(np.abs(scores[pairs].prod(1)))
    root = _cluster(pairs[np.argsort(-strength, kind="stable")], view_of_box)
    roots, cluster = np.unique(root, return_inverse=True)

    longer_side = (xyxy[:, 2:] - xyxy[:, :2]).max(1)
    tile_side = (views[-1, 2:] - views[-1, :2]).max()
    size_factor = np.minimum(1, longer_side / (FULL_SCORE_TILES * tile_side))
    scores *= np.where(view_of_box == 0, size_factor, 1)
    merged, merged_scores = _fuse(xyxy, scores, is_cut, cluster)
    order = np.argsort(-merged_scores, kind="stable")
    return Detections.unchecked(merged[order], merged_scores[order], boxes.labels[roots[order]])


@inlined
def _clipped(xyxy: Floats, index: int, region: Floats) -> tuple[float, float, float, float]:
    """Return the sides of a box clipped to an xyxy region. They cross if the two do not meet."""
    left = max(xyxy[index, 0], region[0])
    top = max(xyxy[index, 1], region[1])
    return left, top, min(xyxy[index, 2], region[2]), min(xyxy[index, 3], region[3])


@kernel
def _boxes_touching(xyxy: Floats, start: int, stop: int, region: Floats) -> Ints:
    """Return the indices from `start` to `stop` of the boxes that have some area in a region."""
    indices = np.empty(stop - start, np.int64)
    count = 0
    for index in range(start, stop):
        left, top, right, bottom = _clipped(xyxy, index, region)
        if right > left and bottom > top:
            indices[count] = index
            count += 1
    return indices[:count]


@kernel
def _matching_pairs(xyxy: Floats, groups: Ints, starts: Ints, views: Floats) -> tuple[Ints, Floats]:
    """Return the (k, 2) indices of same-class boxes that match across views, and their k IoUs.

    The boxes of view `v` are those from `starts[v]` to `starts[v + 1]`. Both boxes are clipped to
    the intersection of their views before the IoU is taken. `groups` has each box's class group.
    """
    # numba infers the type of each empty list from the item that is sliced away.
    indices = [0][:0]
    overlaps = [0.0][:0]
    region = np.empty(4)
    for first in range(len(views)):
        for second in range(first + 1, len(views)):
            region[0], region[1], region[2], region[3] = _clipped(views, first, views[second])
            if region[2] <= region[0] or region[3] <= region[1]:
                continue
            others = _boxes_touching(xyxy, starts[second], starts[second + 1], region)
            for one in _boxes_touching(xyxy, starts[first], starts[first + 1], region):
                left, top, right, bottom = _clipped(xyxy, one, region)
                for other in others:
                    if groups[one] != groups[other]:
                        continue
                    west, north, east, south = _clipped(xyxy, other, region)
                    width = max(0.0, min(right, east) - max(left, west))
                    intersection = width * max(0.0, min(bottom, south) - max(top, north))
                    areas = (right - left) * (bottom - top) + (east - west) * (south - north)
                    if intersection >= MATCH_IOU * (areas - intersection):
                        indices.extend((one, other))
                        overlaps.append(intersection / (areas - intersection))
    return np.array(indices).reshape(-1, 2), np.array(overlaps)


@kernel
def _cluster(pairs: Ints, view_of_box: Ints) -> Ints:
    """Join the pairs into clusters, in order, and return the index of each box's cluster root.

    A cluster never gets two boxes of one view, because that view's NMS kept both as separate
    objects.
    """
    # Each cluster is a linked list that starts at its root. -1 ends a list.
    root = np.arange(len(view_of_box))
    next_member = np.full(len(view_of_box), -1)
    for pair in pairs:
        one = root[pair[0]]
        other = root[pair[1]]
        member = one
        last = one
        shares_view = False
        while member >= 0 and not shares_view:
            other_member = other
            while other_member >= 0 and view_of_box[other_member] != view_of_box[member]:
                other_member = next_member[other_member]
            last = member
            member = next_member[member]
            shares_view = other_member >= 0
        if not shares_view:
            next_member[last] = other
            while other >= 0:
                root[other] = one
                other = next_member[other]
    return root


def _fuse(xyxy: Floats, scores: Floats, is_cut: Bools, cluster: Ints) -> tuple[Floats, Floats]:
    """Return each cluster's xyxy box and score.

    A side is the mean of the members' uncut sides, weighted by squared score. If it was cut in
    every view, it stays at the furthest seam. The score is the best member's, and is lowered if any
    side remains cut.
    """
    count = cluster.max(initial=-1) + 1
    outward = np.array([-1, -1, 1, 1])
    # The tiny term gives an uncut side some weight even at a score of 0, so that a total weight of
    # 0 always means a side that was cut in every view.
    weights = ~is_cut * (scores[:, None] ** 2 + 1e-30)
    sums = np.zeros((count, 4))
    total_weights = np.zeros((count, 4))
    best_scores = np.full(count, -np.inf)
    furthest = np.full((count, 4), -np.inf)
    for side in range(4):
        sums[:, side] = np.bincount(cluster, weights[:, side] * xyxy[:, side], count)
        total_weights[:, side] = np.bincount(cluster, weights[:, side], count)
        np.maximum.at(furthest[:, side], cluster, outward[side] * xyxy[:, side])
    np.maximum.at(best_scores, cluster, scores)
    merged = np.divide(sums, total_weights, out=outward * furthest, where=total_weights > 0)
    # Opposite sides may come from different members and so cross. Such a box gets a size of 0.
    merged[:, 2:] = np.maximum(merged[:, :2], merged[:, 2:])
    return merged, np.where(total_weights.all(1), best_scores, CUT_SCORE_FACTOR * best_scores)
