"""Compiled stable sorts, which are several times faster than NumPy's on scores and labels."""

import numpy as np
from numpy.typing import NDArray

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel

# Set by judgement: a run of up to this many keys is left to the insertion sort.
SHORT_RUN = 24
# Set by judgement: one radix pass uses at most 2**14 buckets.
MAX_DIGIT_BITS = 14


@kernel
def group_by(keys: Ints, groups: int, rows: Ints) -> tuple[Ints, Ints]:
    """Reorder the indices in `rows` by their keys, with a stable counting sort.

    `rows` is a permutation of the positions in `keys`, and each key is from 0 to `groups - 1`.
    Return the reordered indices, and `groups + 1` offsets that say where each group starts.
    """
    starts = np.zeros(groups + 1, np.int64)
    for key in keys:
        starts[key + 1] += 1
    starts = np.cumsum(starts)
    next_free = starts[:-1].copy()
    grouped = np.empty(len(rows), np.int32)
    for index in rows:
        key = keys[index]
        grouped[next_free[key]] = index
        next_free[key] += 1
    return grouped, starts


@kernel
def best_first(scores: Floats) -> Ints:
    """Return the indices that sort the scores in descending order. Equal scores keep their order.

    This is a most-significant-digit radix sort. Scores must not be NaN.
    """
    count = len(scores)
    keys = _ascending_keys(scores)
    order = np.arange(count, dtype=np.int32)
    spare_keys = np.empty_like(keys)
    spare_order = np.empty_like(order)
    ends = np.empty(min(4 * count, 1 << MAX_DIGIT_BITS) + 1, np.uint32)
    # Radix passes break long runs into short ones; one insertion sort then finishes them all.
    pending = [(0, count)]
    while pending:
        start, stop = pending.pop()
        if stop - start <= SHORT_RUN:
            continue
        buckets = _radix_pass(keys[start:stop], order[start:stop], spare_keys, spare_order, ends)
        begin = start
        for bucket in range(buckets):
            end = start + int(np.int64(ends[bucket]))
            if end - begin > SHORT_RUN:
                pending.append((int(begin), int(end)))
            begin = end
    for position in range(1, count):
        key = keys[position]
        index = order[position]
        slot = position
        while slot > 0 and keys[slot - 1] > key:
            keys[slot] = keys[slot - 1]
            order[slot] = order[slot - 1]
            slot -= 1
        keys[slot] = key
        order[slot] = index
    return order


@kernel
def _ascending_keys(scores: Floats) -> NDArray[np.uint64]:
    """Return integer keys whose ascending order is the descending order of the scores.

    A float's bits grow with its magnitude. Flipping all but the sign bit of a non-negative score
    reverses that order, and negative scores follow them because their sign bit is set.
    """
    values = np.empty(len(scores), np.float64)
    for position in range(len(scores)):
        values[position] = scores[position] + 0.0  # -0.0 must tie with 0.0
    keys = values.view(np.uint64)
    for position in range(len(keys)):
        if keys[position] >> np.uint64(63) == 0:
            keys[position] ^= np.uint64(0x7FFFFFFFFFFFFFFF)
    return keys


@kernel
def _radix_pass(
    keys: NDArray[np.uint64],
    order: Ints,
    spare_keys: NDArray[np.uint64],
    spare_order: Ints,
    ends: NDArray[np.uint32],
) -> int:
    """Stably sort `keys` and `order` in place into buckets, by the leading bits that differ.

    Write each bucket's end offset to `ends`, and return the number of buckets, which is 0 if all
    the keys are equal. The two spare arrays are working space.
    """
    low = high = keys[0]
    for position in range(len(keys)):
        low = min(low, keys[position])
        high = max(high, keys[position])
    if low == high:
        return 0
    max_buckets = np.uint64(min(2 * len(keys), 1 << MAX_DIGIT_BITS))
    shift = np.uint64(max(0, int(np.log2((high - low) / max_buckets))))
    while (high - low) >> shift >= max_buckets:
        shift += np.uint64(1)
    buckets = int(np.int64((high - low) >> shift)) + 1
    ends[:buckets] = 0
    for position in range(len(keys)):
        ends[(keys[position] - low) >> shift] += 1
    # Turn the counts into start offsets. Filling the buckets then advances each to its end.
    total = 0
    for bucket in range(buckets):
        size = ends[bucket]
        ends[bucket] = total
        total += size
    for position in range(len(keys)):
        digit = (keys[position] - low) >> shift
        slot = ends[digit]
        spare_keys[slot] = keys[position]
        spare_order[slot] = order[position]
        ends[digit] += 1
    for position in range(len(keys)):
        keys[position] = spare_keys[position]
        order[position] = spare_order[position]
    return buckets
