"""The one matching core, for boxes and masks under every protocol.

A 64-bit mask holds one bit per size range and IoU threshold (bit `16 * size + threshold`), so each
prediction is matched for all of them at once.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.dataset import Boxes, Dataset, Predictions
from detbench.core.sorting import best_first, group_by
from detbench.metrics.protocols import MAX_THRESHOLDS, SIZE_RANGES, Protocol

Bits = NDArray[np.uint64]
NONE = np.uint64(0)
EVERY_SIZE = np.uint64(0x0001_0001_0001_0001)
# From 4 size bits to the mask of all their thresholds.
SIZE_MASKS = np.array(
    [sum(0xFFFF << (16 * size) for size in range(4) if bits >> size & 1) for bits in range(16)],
    np.uint64,
)


class Overlaps(NamedTuple):
    """IoUs that were worked out elsewhere, for masks. All three are empty for boxes."""

    values: Floats
    row_start: Ints
    """Per prediction: where its IoUs with the objects of its image and class begin."""
    areas: Floats


BOX_OVERLAPS = Overlaps(np.zeros(0), np.zeros(0, np.int64), np.zeros(0))


class Truth(NamedTuple):
    """Objects by class, then image, then file order."""

    class_start: Ints
    row: Ints
    image: Ints
    edges: Floats
    """(5, objects): left, top, right, bottom, box area."""
    sizes: NDArray[np.uint8]
    """A bit for each size range in which the object must be found."""
    crowd: Bools
    reusable: Bools


class Found(NamedTuple):
    """Predictions in file order, and their rows by class, then image."""

    class_start: Ints
    row: Ints
    image: Ints
    xywh: Floats
    scores: Floats


class Rules(NamedTuple):
    thresholds: Floats
    cap: int
    devkit: bool


class Matches(NamedTuple):
    """Each class owns the stretch of every column that begins at its `class_start`."""

    class_start: Ints
    ranked_count: Ints
    """Per class: the predictions within the cap."""
    ranked: Ints
    """Prediction rows, best first."""
    ranked_sizes: NDArray[np.uint8]
    matched_count: Ints
    """Per class: the predictions that matched anything. The columns below are theirs."""
    rank: Ints
    depth: Ints
    """How many predictions of the same image and class score higher."""
    hit: Bits
    excused: Bits
    """Matched to an object that need not be found: neither a hit nor a false alarm."""
    partner: Ints
    """The row of the object that it hit at the lowest threshold, if it hit one."""
    objects: Ints
    """(classes, sizes): how many must be found."""


def prepare(
    dataset: Dataset, predictions: Predictions, protocol: Protocol
) -> tuple[Truth, Found, Rules, Matches]:
    """Group both sides by class and make room for the outcome."""
    objects, classes, count = dataset.objects, len(dataset.class_names), len(predictions)
    row, class_start = by_class_and_image(objects, dataset)
    crowd = objects.crowd[row]
    required = objects.required[row]
    edges, sizes = _describe(objects.xywh, objects.area, row, required, float(protocol.devkit))
    truth = Truth(
        class_start, row, objects.image[row], edges, sizes,
        crowd=crowd & (not protocol.devkit), reusable=~required if protocol.devkit else crowd,
    )  # fmt: skip
    row, class_start = by_class_and_image(predictions, dataset)
    found = Found(class_start, row, predictions.image, predictions.xywh, predictions.scores)
    thresholds = np.minimum(protocol.thresholds, 1 - 1e-10)
    matches = Matches(
        class_start=class_start,
        ranked_count=np.zeros(classes, np.int64),
        ranked=np.empty(count, np.int32),
        ranked_sizes=np.empty(count, np.uint8),
        matched_count=np.zeros(classes, np.int64),
        rank=np.empty(count, np.int32),
        depth=np.empty(count, np.int32),
        hit=np.empty(count, np.uint64),
        excused=np.empty(count, np.uint64),
        partner=np.empty(count, np.int32),
        objects=np.zeros((classes, len(SIZE_RANGES)), np.int64),
    )
    return truth, found, Rules(thresholds, protocol.max_detections, protocol.devkit), matches


def by_class_and_image(boxes: Boxes, dataset: Dataset) -> tuple[Ints, Ints]:
    """Rows ordered by class, then image, then file order; and where each class starts."""
    rows: Ints = np.arange(len(boxes), dtype=np.int32)
    if (boxes.image[1:] < boxes.image[:-1]).any():
        rows, _ = group_by(boxes.image, len(dataset), rows)
    return group_by(boxes.label, len(dataset.class_names), rows)


@kernel
def size_bits(area: float) -> int:
    """A bit for each size range that holds this area."""
    bits = 0
    for size in range(4):
        bits |= ((area >= SIZE_RANGES[size, 0]) & (area <= SIZE_RANGES[size, 1])) << size
    return bits


@kernel
def _edges(xywh: Floats, row: int, extra: float) -> tuple[float, float, float, float, float]:
    x, y, width, height = xywh[row, 0], xywh[row, 1], xywh[row, 2] + extra, xywh[row, 3] + extra
    return x, y, x + width, y + height, width * height


@kernel
def _describe(
    xywh: Floats, area: Floats, rows: Ints, required: Bools, extra: float
) -> tuple[Floats, NDArray[np.uint8]]:
    edges = np.empty((5, len(rows)))
    sizes = np.zeros(len(rows), np.uint8)
    for at, row in enumerate(rows):
        for side, value in enumerate(_edges(xywh, row, extra)):
            edges[side, at] = value
        if required[at]:
            sizes[at] = size_bits(area[row])
    return edges, sizes


@kernel
def match_class(
    label: int, truth: Truth, found: Found, overlaps: Overlaps, rules: Rules, out: Matches
) -> None:
    """Rank and match the predictions of one class, and fill its stretch of `out`."""
    for at in range(truth.class_start[label], truth.class_start[label + 1]):
        for size in range(4):
            out.objects[label, size] += truth.sizes[at] >> size & 1

    start = found.class_start[label]
    rows = found.row[start : found.class_start[label + 1]]
    count = len(rows)
    scores, image = np.empty(count), np.empty(count, np.int32)
    sizes = np.empty(count, np.uint8)
    given_areas = len(overlaps.areas) > 0
    for at in range(count):
        row = rows[at]
        scores[at], image[at] = found.scores[row], found.image[row]
        area = overlaps.areas[row] if given_areas else found.xywh[row, 2] * found.xywh[row, 3]
        sizes[at] = size_bits(area)
    order = best_first(scores)
    by_image, depth = _order_within_images(image, order)
    slot, outcomes = _match_images(label, rows, image, by_image, truth, found, overlaps, rules)

    ranked = matched = 0
    for at in order:
        if depth[at] >= rules.cap:
            continue
        out.ranked[start + ranked], out.ranked_sizes[start + ranked] = rows[at], sizes[at]
        if slot[at] >= 0:
            to = start + matched
            out.rank[to], out.depth[to] = ranked, depth[at]
            out.hit[to], out.excused[to] = outcomes[slot[at], 0], outcomes[slot[at], 1]
            out.partner[to] = outcomes[slot[at], 2]
            matched += 1
        ranked += 1
    out.ranked_count[label], out.matched_count[label] = ranked, matched


@kernel
def _order_within_images(image: Ints, order: Ints) -> tuple[Ints, Ints]:
    """Positions by image and then best first, and each position's depth in its image."""
    count = len(image)
    image_start = np.empty(count, np.int32)
    first = 0
    for at in range(count):
        if image[at] != image[first]:
            first = at
        image_start[at] = first
    seen = np.zeros(count, np.int32)
    by_image, depth = np.empty(count, np.int32), np.empty(count, np.int32)
    for at in order:
        first = image_start[at]
        depth[at] = seen[first]
        by_image[first + seen[first]] = at
        seen[first] += 1
    return by_image, depth


@kernel
def _match_images(
    label: int,
    rows: Ints,
    image: Ints,
    by_image: Ints,
    truth: Truth,
    found: Found,
    overlaps: Overlaps,
    rules: Rules,
) -> tuple[Ints, Bits]:
    """Per position, -1 or a row of the second result: its hit and excused masks and partner."""
    low, high = truth.class_start[label], truth.class_start[label + 1]
    object_image, sizes = truth.image[low:high], truth.sizes[low:high]
    crowd, reusable = truth.crowd[low:high], truth.reusable[low:high]
    lefts, tops = truth.edges[0, low:high], truth.edges[1, low:high]
    rights, bottoms = truth.edges[2, low:high], truth.edges[3, low:high]
    areas = truth.edges[4, low:high]
    xywh, thresholds, devkit = found.xywh, rules.thresholds, rules.devkit
    given, given_start = overlaps.values, overlaps.row_start
    count, objects, lowest = len(rows), high - low, thresholds[0]

    slot = np.full(count, -1, np.int32)
    outcomes = np.empty((count, 3), np.uint64)
    taken = np.zeros(objects, np.uint64)
    near, near_iou = np.empty(objects, np.int64), np.empty(objects)
    matched = first = last = stop = 0
    while stop < count:
        begin, current = stop, image[stop]
        while stop < count and image[stop] == current:
            stop += 1
        first = last
        while first < objects and object_image[first] < current:
            first += 1
        last = first
        while last < objects and object_image[last] == current:
            last += 1
        if first == last:
            continue

        for turn in range(begin, min(stop, begin + rules.cap)):
            at = by_image[turn]
            left, top, right, bottom, area = _edges(xywh, rows[at], 1.0 if devkit else 0.0)
            nearby = 0
            for other in range(np.uint64(first), np.uint64(last)):
                if len(given_start):
                    iou = given[given_start[rows[at]] + np.int64(other) - first]
                else:
                    width = min(right, rights[other]) - max(left, lefts[other])
                    height = min(bottom, bottoms[other]) - max(top, tops[other])
                    if min(width, height) <= 0:
                        continue
                    shared = width * height
                    iou = shared / (area if crowd[other] else area + areas[other] - shared)
                if not iou >= lowest:
                    continue
                # Best first. Of equal overlaps COCO takes the later object, VOC the earlier.
                to = nearby
                while to and (near_iou[to - 1] < iou or (near_iou[to - 1] == iou and not devkit)):
                    near[to], near_iou[to] = near[to - 1], near_iou[to - 1]
                    to -= 1
                near[to], near_iou[to] = other, iou
                nearby += 1
            if not nearby:
                continue

            settled = NONE
            for optional in range(2):  # any object that must be found beats one that need not
                won = NONE
                for choice in range(1 if devkit else nearby):
                    other = near[choice]
                    reached = 0
                    for threshold in range(len(thresholds)):
                        reached += near_iou[choice] >= thresholds[threshold]
                    bits = EVERY_SIZE * np.uint64((1 << reached) - 1) & ~(settled | taken[other])
                    bits &= ~SIZE_MASKS[sizes[other]] if optional else SIZE_MASKS[sizes[other]]
                    if not reusable[other]:
                        taken[other] |= bits
                    if bits & np.uint64(1):
                        outcomes[matched, 2] = truth.row[low + other]
                    settled |= bits
                    won |= bits
                outcomes[matched, optional] = won
            if settled:
                slot[at] = matched
                matched += 1
    return slot, outcomes


@kernel
def bit_of(size: int, threshold: int) -> np.uint64:
    """The position of a size range and threshold in a mask."""
    return np.uint64(MAX_THRESHOLDS * size + threshold)
