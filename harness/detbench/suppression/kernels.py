"""Suppression kernels. Each takes boxes best first and stops as soon as the cap is settled.

Boxes are filed on shelves, one shelf per class and one row per coordinate, so that comparing a
candidate with a shelf is a single vector loop. Arithmetic stays in the boxes' own precision, as
torchvision's does. Equal scores keep their input order.
"""

import heapq
from typing import Any

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import inlined, kernel
from detbench.core.sorting import best_first

BLOCK = 128  # boxes compared between looks at whether one has already suppressed the candidate
SHELF_LABELS = 1 << 14
NOT_FINITE, SPARSE_LABELS = 1, 2
Place = int | np.uint64  # unsigned spares numba its check for negative indices
Box = tuple[float, float, float, float, float]  # left, top, right, bottom, area


@kernel
def _shelves(xyxy: Floats, labels: Ints, cap: int) -> tuple[Floats, Ints, Ints]:
    """Room for `cap` boxes per label, and each label's first and next free place."""
    start = np.zeros(labels.max() + 1 if len(labels) else 0, np.int64)
    for label in labels:
        start[label] += 1
    total = 0
    for label in range(len(start)):
        start[label], total = total, total + min(start[label], cap)
    return np.empty((5, total), xyxy.dtype), start, start.copy()


@inlined
def _box(xyxy: Floats, row: int) -> Box:
    left, top, right, bottom = xyxy[row, 0], xyxy[row, 1], xyxy[row, 2], xyxy[row, 3]
    return left, top, right, bottom, (right - left) * (bottom - top)


@inlined
def _shelve(shelf: Floats, place: int, box: Box) -> None:
    shelf[0, place], shelf[1, place], shelf[2, place], shelf[3, place], shelf[4, place] = box


@inlined
def _lesser(a: Any, b: Any) -> Any:
    """A loop that calls numba's own min or max is not vectorised."""
    return a if a < b else b


@inlined
def _greater(a: Any, b: Any) -> Any:
    return a if a > b else b


@inlined
def _iou(shelf: Floats, place: Place, box: Box) -> float:
    """NaN for two empty boxes, which fails every comparison and so suppresses nothing."""
    zero = np.float32(0)
    width = _greater(zero, _lesser(box[2], shelf[2, place]) - _greater(box[0], shelf[0, place]))
    height = _greater(zero, _lesser(box[3], shelf[3, place]) - _greater(box[1], shelf[1, place]))
    shared = width * height
    overlap: float = shared / (shelf[4, place] + box[4] - shared)
    return overlap


@inlined
def _distance(shelf: Floats, place: Place, box: Box) -> float:
    """DIoU's penalty: the squared distance of the centres over the enclosing diagonal's."""
    across = (box[0] + box[2]) - (shelf[0, place] + shelf[2, place])
    down = (box[1] + box[3]) - (shelf[1, place] + shelf[3, place])
    width = _greater(box[2], shelf[2, place]) - _lesser(box[0], shelf[0, place])
    height = _greater(box[3], shelf[3, place]) - _lesser(box[1], shelf[1, place])
    penalty: float = (across**2 + down**2) / (np.float32(4) * (width**2 + height**2))
    return penalty


@kernel
def greedy(
    xyxy: Floats, scores: Floats, labels: Ints, iou: float, cap: int, diou: bool, merge: bool
) -> tuple[Ints, Floats]:
    """Rows that no better kept box of their label overlaps by more than `iou`, and their boxes.

    With `merge`, each kept box becomes the score-weighted mean of itself and those it suppressed.
    """
    shelf, start, free = _shelves(xyxy, labels, cap)
    kept, count = np.empty(min(cap, len(scores)), np.int64), 0
    sums = np.zeros((len(kept) if merge else 0, 5))
    owner = np.empty(shelf.shape[1], np.int64)
    for row in best_first(scores):
        label, box = labels[row], _box(xyxy, row)
        block, stop, suppressed = start[label], free[label], False
        while block < stop:
            places = range(np.uint64(block), np.uint64(min(block + BLOCK, stop)))
            if diou:
                for place in places:
                    suppressed |= _iou(shelf, place, box) - _distance(shelf, place, box) > iou
            else:
                for place in places:
                    suppressed |= _iou(shelf, place, box) > iou
            if suppressed:
                break
            block += BLOCK
        if not suppressed:
            if count == cap:
                continue
            _shelve(shelf, stop, box)
            kept[count], owner[stop], block = row, count, stop
            count += 1
            free[label] += 1
        if merge:
            while suppressed and not _iou(shelf, np.uint64(block), box) > iou:
                block += 1
            weight = max(scores[row], 0.0)
            for side in range(4):
                sums[owner[block], side] += weight * xyxy[row, side]
            sums[owner[block], 4] += weight
        elif count == cap:
            break
    boxes = np.empty((count, 4), xyxy.dtype)
    for at in range(count):
        for side in range(4):
            merged = merge and sums[at, 4] > 0
            boxes[at, side] = sums[at, side] / sums[at, 4] if merged else xyxy[kept[at], side]
    return kept[:count], boxes


@kernel
def soft(
    xyxy: Floats, scores: Floats, labels: Ints, iou: float, sigma: float, floor: float, cap: int
) -> tuple[Ints, Floats]:
    """Soft-NMS (Bodla et al. 2017): Gaussian, or linear above `iou` when `sigma` is 0.

    Scores only fall, so a candidate is brought up to date only when it reaches the front.
    """
    shelf, start, free = _shelves(xyxy, labels, cap)
    order, count, fresh = best_first(scores), 0, 0
    kept = np.empty(min(cap, len(scores)), np.int64)
    kept_scores = np.empty(len(kept), scores.dtype)
    overlaps = np.empty(shelf.shape[1], xyxy.dtype)
    decayed = [(0.0, 0, 0) for _ in range(0)]  # a heap of (-score, row, next place to compare)
    while count < cap and (decayed or fresh < len(order)):
        front = (np.inf, 0, 0)
        if fresh < len(order):
            row = int(np.int64(order[fresh]))
            front = (-float(np.float64(scores[row])), row, start[labels[row]])
        if decayed and decayed[0] < front:
            front = heapq.heappop(decayed)
        else:
            fresh += 1
        before, row, since = -front[0], front[1], front[2]
        if before < floor:
            break
        box, stop, score = _box(xyxy, row), free[labels[row]], before
        for place in range(np.uint64(since), np.uint64(stop)):
            overlaps[place] = _iou(shelf, place, box)
        squares = 0.0
        for place in range(np.uint64(since), np.uint64(stop)):
            if sigma and overlaps[place] > 0:
                squares += np.float64(overlaps[place]) ** 2
            elif overlaps[place] > iou:
                score *= 1.0 - overlaps[place]
        if squares:
            score *= np.exp(-squares / sigma)
        if score == before:
            _shelve(shelf, stop, box)
            free[labels[row]] += 1
            kept[count], kept_scores[count] = row, score
            count += 1
        elif score >= floor:
            heapq.heappush(decayed, (-score, row, stop))
    return kept[:count], kept_scores[:count]


@kernel
def matrix(
    xyxy: Floats, scores: Floats, labels: Ints, sigma: float, floor: float, cap: int
) -> tuple[Ints, Floats]:
    """Matrix NMS with the Gaussian kernel (Wang et al. 2020, SOLOv2)."""
    shelf, start, free = _shelves(xyxy, labels, len(scores))
    own_overlap = np.empty(shelf.shape[1])  # squared: how suppressed each suppressor is itself
    order, seen = best_first(scores), 0
    decayed = np.empty(len(scores), scores.dtype)
    leaders = [0.0 for _ in range(0)]  # a heap of the best `cap` decayed scores
    for row in order:
        if scores[row] < floor or (len(leaders) == cap and scores[row] <= leaders[0]):
            break
        box, stop = _box(xyxy, row), free[labels[row]]
        largest = excess = 0.0
        for place in range(np.uint64(start[labels[row]]), np.uint64(stop)):
            square = float(np.float64(_iou(shelf, place, box))) ** 2
            if square > excess or square > largest:
                largest, excess = max(largest, square), max(excess, square - own_overlap[place])
        _shelve(shelf, stop, box)
        own_overlap[stop] = largest
        free[labels[row]] += 1
        decayed[seen] = scores[row] * np.exp(-excess / sigma)
        heapq.heappush(leaders, float(np.float64(decayed[seen])))
        if len(leaders) > cap:
            heapq.heappop(leaders)
        seen += 1
    best = best_first(decayed[:seen])[:cap]
    best = best[decayed[best] >= floor]
    return order[best].astype(np.int64), decayed[best]


@kernel
def fault_in(xyxy: Floats, scores: Floats, labels: Ints) -> int:
    """0 if the kernels can take these as they are, or else one of the faults above."""
    odd_number = odd_label = False
    values = xyxy.ravel()
    for at in range(len(values)):
        odd_number |= not abs(values[at]) < np.inf
    for at in range(len(scores)):
        odd_number |= not abs(scores[at]) < np.inf
        odd_label |= (labels[at] < 0) | (labels[at] >= SHELF_LABELS)
    return NOT_FINITE if odd_number else SPARSE_LABELS if odd_label else 0
