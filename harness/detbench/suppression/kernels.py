"""Compiled NMS loops. Each visits the boxes best first, and stops once it has kept enough.

Every kernel takes one image's (n, 4) xyxy boxes, n scores and n labels. Only boxes with the same
label suppress each other, and equal scores keep their input order. Arithmetic stays in the boxes'
own precision, as torchvision's does.

The callers in methods.py guarantee that `max_kept` is at least 1 if there are any boxes, that
`min_score` is positive, so that decay can only lower a score, and that `matrix` gets a positive
`sigma`. In a cast such as `float(np.float64(x))`, the inner call widens the value to 64 bits in
numba, and the outer one gives the type checker a Python type.

Kept boxes are stored in a table of shape (5, slots), whose rows are left, top, right, bottom and
area. Each label owns a contiguous range of slots, so that comparing a candidate with the kept boxes
of its class is a single vectorised loop.
"""

import heapq
from typing import Any

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import inlined, kernel
from detbench.core.sorting import best_first

# Set by judgement: how many boxes are compared before checking for an early exit.
BLOCK_BOXES = 128
# Set by judgement: larger labels are renumbered, because labels index arrays.
MAX_LABELS = 1 << 14
# The results of `check_inputs`, besides 0.
NOT_FINITE = 1
LABEL_OUT_OF_RANGE = 2
Slot = int | np.uint64  # an unsigned index spares numba its check for negative indices
Box = tuple[float, float, float, float, float]  # left, top, right, bottom, area


@kernel
def _empty_table(xyxy: Floats, labels: Ints, max_kept: int) -> tuple[Floats, Ints, Ints]:
    """Allocate a table with room for up to `max_kept` boxes of each label.

    Return the table, each label's first slot and each label's next free slot.
    """
    start = np.zeros(labels.max() + 1 if len(labels) else 0, np.int64)
    for label in labels:
        start[label] += 1
    total = 0
    for label in range(len(start)):
        size = min(start[label], max_kept)
        start[label] = total
        total += size
    return np.empty((5, total), xyxy.dtype), start, start.copy()


@inlined
def _box(xyxy: Floats, index: int) -> Box:
    left = xyxy[index, 0]
    top = xyxy[index, 1]
    right = xyxy[index, 2]
    bottom = xyxy[index, 3]
    return left, top, right, bottom, (right - left) * (bottom - top)


@inlined
def _store(table: Floats, slot: int, box: Box) -> None:
    table[0, slot], table[1, slot], table[2, slot], table[3, slot], table[4, slot] = box


@inlined
def _min(a: Any, b: Any) -> Any:
    """Return the smaller value. A loop that calls numba's own `min` or `max` is not vectorised."""
    return a if a < b else b


@inlined
def _max(a: Any, b: Any) -> Any:
    return a if a > b else b


@inlined
def _iou(table: Floats, slot: Slot, box: Box) -> float:
    """Return the IoU of `box` with the box in a slot.

    Two empty boxes give NaN, which fails every comparison and so suppresses nothing.
    """
    zero = np.float32(0)
    width = _max(zero, _min(box[2], table[2, slot]) - _max(box[0], table[0, slot]))
    height = _max(zero, _min(box[3], table[3, slot]) - _max(box[1], table[1, slot]))
    intersection = width * height
    overlap: float = intersection / (table[4, slot] + box[4] - intersection)
    return overlap


@inlined
def _diou_penalty(table: Floats, slot: Slot, box: Box) -> float:
    """Return the squared distance between the centres over the squared enclosing diagonal."""
    twice_dx = (box[0] + box[2]) - (table[0, slot] + table[2, slot])
    twice_dy = (box[1] + box[3]) - (table[1, slot] + table[3, slot])
    width = _max(box[2], table[2, slot]) - _min(box[0], table[0, slot])
    height = _max(box[3], table[3, slot]) - _min(box[1], table[1, slot])
    penalty: float = (twice_dx**2 + twice_dy**2) / (np.float32(4) * (width**2 + height**2))
    return penalty


@kernel
def greedy(
    xyxy: Floats, scores: Floats, labels: Ints, iou: float, max_kept: int, diou: bool, merge: bool
) -> tuple[Ints, Floats]:
    """Run greedy NMS, and return the kept indices and their (k, 4) boxes, best first.

    A box is dropped if a kept box overlaps it by more than `iou`. With `diou`, overlap is DIoU
    instead of IoU. With `merge`, each kept box becomes the score-weighted mean of itself and the
    boxes that it suppressed, so every candidate has to be visited.

    `diou` and `merge` must not be combined, because merging finds the suppressing box by plain IoU.
    """
    table, start, next_free = _empty_table(xyxy, labels, max_kept)
    kept = np.empty(min(max_kept, len(scores)), np.int64)
    count = 0
    # For merging: the score-weighted sums of each kept box's four sides, and then the total weight.
    sums = np.zeros((len(kept) if merge else 0, 5))
    owner = np.empty(table.shape[1], np.int64)  # for each slot, the position of its box in `kept`
    for index in best_first(scores):
        label = labels[index]
        box = _box(xyxy, index)
        block = start[label]
        stop = next_free[label]
        suppressed = False
        while block < stop:
            slots = range(np.uint64(block), np.uint64(min(block + BLOCK_BOXES, stop)))
            if diou:
                for slot in slots:
                    suppressed |= _iou(table, slot, box) - _diou_penalty(table, slot, box) > iou
            else:
                for slot in slots:
                    suppressed |= _iou(table, slot, box) > iou
            if suppressed:
                break
            block += BLOCK_BOXES
        if not suppressed:
            if count == max_kept:
                continue
            _store(table, stop, box)
            kept[count] = index
            owner[stop] = count
            block = stop  # for merging, `block` now means the slot that this candidate joins
            count += 1
            next_free[label] += 1
        if merge:
            # Advance `block` to the slot of the first box that suppressed this candidate.
            while suppressed and not _iou(table, np.uint64(block), box) > iou:
                block += 1
            weight = max(scores[index], 0.0)
            for side in range(4):
                sums[owner[block], side] += weight * xyxy[index, side]
            sums[owner[block], 4] += weight
        elif count == max_kept:
            break
    boxes = np.empty((count, 4), xyxy.dtype)
    for position in range(count):
        for side in range(4):
            merged = merge and sums[position, 4] > 0
            boxes[position, side] = (
                sums[position, side] / sums[position, 4] if merged else xyxy[kept[position], side]
            )
    return kept[:count], boxes


@kernel
def soft(
    xyxy: Floats,
    scores: Floats,
    labels: Ints,
    iou: float,
    sigma: float,
    min_score: float,
    max_kept: int,
) -> tuple[Ints, Floats]:
    """Run Soft-NMS (Bodla et al. 2017), and return the kept indices and their decayed scores.

    The decay is Gaussian or, if `sigma` is 0, linear for overlaps above `iou`. Scores only fall, so
    the decay is applied lazily: a candidate is compared with the newly kept boxes only when it has
    the best remaining score.
    """
    table, start, next_free = _empty_table(xyxy, labels, max_kept)
    order = best_first(scores)
    count = 0
    next_unseen = 0
    kept = np.empty(min(max_kept, len(scores)), np.int64)
    kept_scores = np.empty(len(kept), scores.dtype)
    overlaps = np.empty(table.shape[1], xyxy.dtype)
    decayed = [(0.0, 0, 0) for _ in range(0)]  # a heap of (-score, index, next slot to compare)
    while count < max_kept and (decayed or next_unseen < len(order)):
        best_remaining = (np.inf, 0, 0)
        if next_unseen < len(order):
            index = int(np.int64(order[next_unseen]))
            best_remaining = (-float(np.float64(scores[index])), index, start[labels[index]])
        if decayed and decayed[0] < best_remaining:
            best_remaining = heapq.heappop(decayed)
        else:
            next_unseen += 1
        previous_score = -best_remaining[0]
        index = best_remaining[1]
        first_slot = best_remaining[2]
        if previous_score < min_score:
            break
        box = _box(xyxy, index)
        stop = next_free[labels[index]]
        score = previous_score
        # The IoUs get a loop of their own, without branches, so that it can be vectorised.
        for slot in range(np.uint64(first_slot), np.uint64(stop)):
            overlaps[slot] = _iou(table, slot, box)
        sum_of_squares = 0.0
        for slot in range(np.uint64(first_slot), np.uint64(stop)):
            # With `sigma`, only an overlap of 0 or NaN reaches the linear branch, and fails its
            # test.
            if sigma and overlaps[slot] > 0:
                sum_of_squares += np.float64(overlaps[slot]) ** 2
            elif overlaps[slot] > iou:
                score *= 1.0 - overlaps[slot]
        if sum_of_squares:
            score *= np.exp(-sum_of_squares / sigma)
        if score == previous_score:  # nothing lowered it, so it is still the best that remains
            _store(table, stop, box)
            next_free[labels[index]] += 1
            kept[count] = index
            kept_scores[count] = score
            count += 1
        elif score >= min_score:
            heapq.heappush(decayed, (-score, index, stop))
    return kept[:count], kept_scores[:count]


@kernel
def matrix(
    xyxy: Floats, scores: Floats, labels: Ints, sigma: float, min_score: float, max_kept: int
) -> tuple[Ints, Floats]:
    """Run Matrix NMS (Wang et al. 2020, SOLOv2), and return the kept indices and decayed scores.

    A box's score is multiplied by exp(-excess / sigma). `excess` is the largest value, over the
    better boxes, of the squared IoU with that box minus that box's own largest squared IoU. The
    table therefore holds every box that was visited, and not only the kept boxes.
    """
    table, start, next_free = _empty_table(xyxy, labels, len(scores))
    own_max_square = np.empty(table.shape[1])  # each box's largest squared IoU with a better box
    order = best_first(scores)
    seen = 0
    decayed = np.empty(len(scores), scores.dtype)
    top_scores = [0.0 for _ in range(0)]  # a heap of the best `max_kept` decayed scores
    for index in order:
        if scores[index] < min_score or (
            len(top_scores) == max_kept and scores[index] <= top_scores[0]
        ):
            break
        box = _box(xyxy, index)
        stop = next_free[labels[index]]
        largest = excess = 0.0
        for slot in range(np.uint64(start[labels[index]]), np.uint64(stop)):
            square = float(np.float64(_iou(table, slot, box))) ** 2
            # This skips NaN, and the boxes that can raise neither maximum.
            if square > excess or square > largest:
                largest = max(largest, square)
                excess = max(excess, square - own_max_square[slot])
        _store(table, stop, box)
        own_max_square[stop] = largest
        next_free[labels[index]] += 1
        decayed[seen] = scores[index] * np.exp(-excess / sigma)
        heapq.heappush(top_scores, float(np.float64(decayed[seen])))
        if len(top_scores) > max_kept:
            heapq.heappop(top_scores)
        seen += 1
    best = best_first(decayed[:seen])[:max_kept]
    best = best[decayed[best] >= min_score]
    return order[best].astype(np.int64), decayed[best]


@kernel
def check_inputs(xyxy: Floats, scores: Floats, labels: Ints) -> int:
    """Return 0 if the kernels can take these inputs, else `NOT_FINITE` or `LABEL_OUT_OF_RANGE`."""
    has_non_finite = has_bad_label = False
    values = xyxy.ravel()
    for position in range(len(values)):
        has_non_finite |= not abs(values[position]) < np.inf
    for position in range(len(scores)):
        has_non_finite |= not abs(scores[position]) < np.inf
        has_bad_label |= (labels[position] < 0) | (labels[position] >= MAX_LABELS)
    return NOT_FINITE if has_non_finite else LABEL_OUT_OF_RANGE if has_bad_label else 0
