"""Stable sorts, several times faster than NumPy's on scores and labels."""

import numpy as np
from numpy.typing import NDArray

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel

SHORT_RUN = 24
MAX_DIGIT_BITS = 14


@kernel
def group_by(keys: Ints, groups: int, rows: Ints) -> tuple[Ints, Ints]:
    """Reorder `rows` stably by `keys[row]`. Also return where each group starts."""
    starts = np.zeros(groups + 1, np.int64)
    for key in keys:
        starts[key + 1] += 1
    starts = np.cumsum(starts)
    free = starts[:-1].copy()
    grouped = np.empty(len(rows), np.int32)
    for row in rows:
        key = keys[row]
        grouped[free[key]] = row
        free[key] += 1
    return grouped, starts


@kernel
def best_first(scores: Floats) -> Ints:
    """Positions by descending score; equal scores keep their order. Scores must not be NaN."""
    count = len(scores)
    keys = _ascending_keys(scores)
    order = np.arange(count, dtype=np.int32)
    spare_keys, spare_order = np.empty_like(keys), np.empty_like(order)
    ends = np.empty(min(4 * count, 1 << MAX_DIGIT_BITS) + 1, np.uint32)
    # Radix passes break long runs into short ones; one insertion sort then finishes them all.
    pending = [(0, count)]
    while pending:
        start, stop = pending.pop()
        if stop - start <= SHORT_RUN:
            continue
        buckets = _spread(keys[start:stop], order[start:stop], spare_keys, spare_order, ends)
        begin = start
        for bucket in range(buckets):
            end = start + int(np.int64(ends[bucket]))
            if end - begin > SHORT_RUN:
                pending.append((int(begin), int(end)))
            begin = end
    for position in range(1, count):
        key, row = keys[position], order[position]
        slot = position
        while slot > 0 and keys[slot - 1] > key:
            keys[slot], order[slot] = keys[slot - 1], order[slot - 1]
            slot -= 1
        keys[slot], order[slot] = key, row
    return order


@kernel
def _ascending_keys(scores: Floats) -> NDArray[np.uint64]:
    values = np.empty(len(scores), np.float64)
    for position in range(len(scores)):
        values[position] = scores[position] + 0.0  # -0.0 must tie with 0.0
    keys = values.view(np.uint64)
    for position in range(len(keys)):
        if keys[position] >> np.uint64(63) == 0:
            keys[position] ^= np.uint64(0x7FFFFFFFFFFFFFFF)
    return keys


@kernel
def _spread(
    keys: NDArray[np.uint64],
    order: Ints,
    spare_keys: NDArray[np.uint64],
    spare_order: Ints,
    ends: NDArray[np.uint32],
) -> int:
    """Bucket in place by the leading bits that differ. Return the number of buckets in `ends`."""
    low = high = keys[0]
    for position in range(len(keys)):
        low, high = min(low, keys[position]), max(high, keys[position])
    if low == high:
        return 0
    most = np.uint64(min(2 * len(keys), 1 << MAX_DIGIT_BITS))
    shift = np.uint64(max(0, int(np.log2((high - low) / most))))
    while (high - low) >> shift >= most:
        shift += np.uint64(1)
    buckets = int(np.int64((high - low) >> shift)) + 1
    ends[:buckets] = 0
    for position in range(len(keys)):
        ends[(keys[position] - low) >> shift] += 1
    total = 0
    for bucket in range(buckets):
        size = ends[bucket]
        ends[bucket] = total
        total += size
    for position in range(len(keys)):
        digit = (keys[position] - low) >> shift
        slot = ends[digit]
        spare_keys[slot], spare_order[slot] = keys[position], order[position]
        ends[digit] += 1
    for position in range(len(keys)):
        keys[position], order[position] = spare_keys[position], spare_order[position]
    return buckets
