"""Match predictions to ground-truth objects, for boxes and masks under every protocol.

This is the greedy matching of pycocotools and the Pascal VOC devkit. Within one image and class,
predictions take turns by descending score, and each takes the free object that it overlaps most.
A prediction then has one of three outcomes:

- a *hit* (true positive) took a *required* object, which is one that a detector must find;
- an *excused* prediction took an object that is not required, such as a crowd, and is ignored;
- any other prediction is a *false alarm* (false positive), but only in the size ranges that hold
  its own area. In the other ranges it is ignored.

Whether an object is required depends on the size range: it must lie in that range, and be neither a
crowd nor *difficult*, which is Pascal VOC's mark for an object that need not be found.

pycocotools repeats the matching for every object size range and IoU threshold. Here all of them are
matched at once, with one bit each in a 64-bit mask. Bit `16 * size + threshold` stands for a size
range (0 all, 1 small, 2 medium, 3 large) and a position in the ascending list of thresholds. Bit 0
is therefore all sizes at the lowest threshold.

A *row* is a position in the original columns of the objects or of the predictions.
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
"""64-bit masks with a bit for each size range and IoU threshold."""
SizeBits = NDArray[np.uint8]
"""4-bit masks with a bit for each size range."""

# These are uint64 because numba would turn a mix of uint64 and plain integers into another type.
NO_BITS = np.uint64(0)
ONE = np.uint64(1)
# Multiplying 16 threshold bits by this copies them into each of the four size ranges.
EVERY_SIZE = np.uint64(0x0001_0001_0001_0001)
# A lookup table from a 4-bit size mask to the 64-bit mask with every threshold of those sizes.
SIZE_MASKS = np.array(
    [sum(0xFFFF << (16 * size) for size in range(4) if bits >> size & 1) for bits in range(16)],
    np.uint64,
)


class MaskOverlaps(NamedTuple):
    """The IoUs of segmentation masks, which are computed before the matching."""

    ious: Floats
    row_start: Ints
    """Per prediction row, where in `ious` its IoUs with its image's objects of its class begin.

    They follow the order of those objects in `SortedObjects`.
    """
    areas: Floats
    """Per prediction row, the area of its mask in pixels."""


# The kernels take this empty value to mean that they should compute the IoUs of boxes.
NO_MASK_OVERLAPS = MaskOverlaps(np.zeros(0), np.zeros(0, np.int64), np.zeros(0))


class SortedObjects(NamedTuple):
    """The ground truth, with every column sorted by class, then image, then file order."""

    class_start: Ints
    """Class `c` has the positions from `class_start[c]` up to `class_start[c + 1]`."""
    row: Ints
    image: Ints
    edges: Floats
    """Shape (5, objects): the left, top, right, bottom and area of each box."""
    required_sizes: SizeBits
    """The size ranges in which the object must be found. Crowd and difficult objects have none."""
    is_crowd: Bools
    """Whether overlap is divided by the prediction's area, as COCO does, and not by the union."""
    is_reusable: Bools
    """Whether any number of predictions may take the object."""


class PredictionsByClass(NamedTuple):
    """The predictions' columns in file order, with an index that groups them by class."""

    class_start: Ints
    """Class `c` has the part of `row` from `class_start[c]` up to `class_start[c + 1]`."""
    row: Ints
    """The rows, sorted by class, then image, then file order."""
    image: Ints
    xywh: Floats
    scores: Floats


class MatchRules(NamedTuple):
    """The fields of a `Protocol` that matching needs, in a form that numba accepts."""

    thresholds: Floats
    max_detections: int
    devkit: bool
    """Whether the Pascal VOC devkit's rules replace COCO's.

    Boxes are then a pixel wider and higher, and a prediction may take only the object that it
    overlaps most, the earlier of equals. Crowds are treated as difficult objects: they have an
    ordinary IoU, and excuse any number of predictions.
    """


class Matches(NamedTuple):
    """The result of matching, as two lists for each class.

    The *ranked* list (`ranked`, `ranked_sizes`) has the class's predictions by descending score,
    without those beyond an image's maximum number of detections. The *matched* list (`rank` to
    `hit_object`) has, in the same order, only those that took an object at some size and threshold.

    Both lists of class `c` begin at `class_start[c]` in their columns. Their lengths are
    `ranked_count[c]` and `matched_count[c]`, and the entries after them are uninitialised.
    """

    class_start: Ints
    ranked_count: Ints
    ranked: Ints
    """The prediction's row."""
    ranked_sizes: SizeBits
    """The size ranges that hold the prediction's own area."""
    matched_count: Ints
    rank: Ints
    """The prediction's position in its class's ranked list."""
    rank_in_image: Ints
    """How many predictions of the same image and class come before it."""
    hit: Bits
    """The sizes and thresholds at which it took a required object."""
    excused: Bits
    """The sizes and thresholds at which it took an object that is not required."""
    hit_object: Ints
    """The row of the object that it hit. This is valid only if bit 0 of `hit` is set."""
    objects: Ints
    """Shape (classes, sizes): the number of required objects."""


def prepare_matching(
    dataset: Dataset, predictions: Predictions, protocol: Protocol
) -> tuple[SortedObjects, PredictionsByClass, MatchRules, Matches]:
    """Return the inputs of `match_class`, and an empty `Matches` for it to fill."""
    objects = dataset.objects
    rows, class_start = _sort_by_class_and_image(objects, dataset)
    is_crowd = objects.crowd[rows]
    is_required = objects.required[rows]
    padding = 1.0 if protocol.devkit else 0.0  # in pixels: VOC counts both end pixels of a side
    truth = SortedObjects(
        class_start,
        rows,
        objects.image[rows],
        *_edges_and_sizes(objects.xywh, objects.area, rows, is_required, padding),
        is_crowd=is_crowd & (not protocol.devkit),
        is_reusable=~is_required if protocol.devkit else is_crowd,
    )

    rows, class_start = _sort_by_class_and_image(predictions, dataset)
    predicted = PredictionsByClass(
        class_start, rows, predictions.image, predictions.xywh, predictions.scores
    )
    # As in pycocotools, a threshold of 1 leaves room for rounding.
    thresholds = np.minimum(protocol.thresholds, 1 - 1e-10)
    rules = MatchRules(thresholds, protocol.max_detections, protocol.devkit)

    classes = len(dataset.class_names)
    count = len(predictions)
    matches = Matches(
        class_start=class_start,
        ranked_count=np.zeros(classes, np.int64),
        ranked=np.empty(count, np.int32),
        ranked_sizes=np.empty(count, np.uint8),
        matched_count=np.zeros(classes, np.int64),
        rank=np.empty(count, np.int32),
        rank_in_image=np.empty(count, np.int32),
        hit=np.empty(count, np.uint64),
        excused=np.empty(count, np.uint64),
        hit_object=np.empty(count, np.int32),
        objects=np.zeros((classes, len(SIZE_RANGES)), np.int64),
    )
    return truth, predicted, rules, matches


def _sort_by_class_and_image(boxes: Boxes, dataset: Dataset) -> tuple[Ints, Ints]:
    """Return the rows sorted by class, then image, then file order, and where each class starts."""
    rows: Ints = np.arange(len(boxes), dtype=np.int32)
    if (boxes.image[1:] < boxes.image[:-1]).any():
        rows, _ = group_by(boxes.image, len(dataset), rows)
    return group_by(boxes.label, len(dataset.class_names), rows)


def class_image_keys(boxes: Boxes, dataset: Dataset) -> Ints:
    """Return `label * images + image` for each box, which sorts by class and then by image."""
    return boxes.label.astype(np.int64) * len(dataset) + boxes.image


@kernel
def bit_of(size: int, threshold: int) -> np.uint64:
    """Return the position in a 64-bit mask of a size range and a threshold's index."""
    return np.uint64(MAX_THRESHOLDS * size + threshold)


@kernel
def _size_bits(area: float) -> int:
    """Return a 4-bit mask of the size ranges that hold this area."""
    bits = 0
    for size in range(4):
        bits |= ((area >= SIZE_RANGES[size, 0]) & (area <= SIZE_RANGES[size, 1])) << size
    return bits


@kernel
def _edges(xywh: Floats, row: int, padding: float) -> tuple[float, float, float, float, float]:
    """Return a box's left, top, right, bottom and area. VOC pads width and height by a pixel."""
    x, y = xywh[row, 0], xywh[row, 1]
    width, height = xywh[row, 2] + padding, xywh[row, 3] + padding
    return x, y, x + width, y + height, width * height


@kernel
def _edges_and_sizes(
    xywh: Floats, area: Floats, rows: Ints, is_required: Bools, padding: float
) -> tuple[Floats, SizeBits]:
    """Return the `edges` and `required_sizes` of the objects in these rows.

    The size comes from the annotation's `area`, which in COCO is the mask's and not the box's.
    """
    edges = np.empty((5, len(rows)))
    sizes = np.zeros(len(rows), np.uint8)
    for position, row in enumerate(rows):
        for side, value in enumerate(_edges(xywh, row, padding)):
            edges[side, position] = value
        if is_required[position]:
            sizes[position] = _size_bits(area[row])
    return edges, sizes


@kernel
def match_class(
    label: int,
    truth: SortedObjects,
    predicted: PredictionsByClass,
    overlaps: MaskOverlaps,
    rules: MatchRules,
    out: Matches,
) -> None:
    """Rank and match the predictions of one class, and write that class's part of `out`.

    Equal scores rank by image and then by file order, as in pycocotools. Classes write to separate
    parts of `out`, so they can be matched in parallel threads.
    """
    for position in range(truth.class_start[label], truth.class_start[label + 1]):
        for size in range(4):
            out.objects[label, size] += truth.required_sizes[position] >> size & 1

    # From here on, `box` is a position in `rows`.
    start = predicted.class_start[label]
    rows = predicted.row[start : predicted.class_start[label + 1]]
    count = len(rows)
    scores = np.empty(count)
    image = np.empty(count, np.int32)
    sizes = np.empty(count, np.uint8)
    xywh = predicted.xywh
    has_masks = len(overlaps.areas) > 0
    for box in range(count):
        row = rows[box]
        scores[box] = predicted.scores[row]
        image[box] = predicted.image[row]
        sizes[box] = _size_bits(overlaps.areas[row] if has_masks else xywh[row, 2] * xywh[row, 3])
    by_score = best_first(scores)
    turns, rank_in_image = _order_within_images(image, by_score)
    slots, outcomes = _match_images(label, rows, image, turns, truth, predicted, overlaps, rules)

    ranked = matched = 0
    for box in by_score:
        if rank_in_image[box] >= rules.max_detections:
            continue
        out.ranked[start + ranked] = rows[box]
        out.ranked_sizes[start + ranked] = sizes[box]
        slot = slots[box]
        if slot >= 0:
            entry = start + matched
            out.rank[entry] = ranked
            out.rank_in_image[entry] = rank_in_image[box]
            out.hit[entry] = outcomes[slot, 0]
            out.excused[entry] = outcomes[slot, 1]
            out.hit_object[entry] = outcomes[slot, 2]
            matched += 1
        ranked += 1
    out.ranked_count[label] = ranked
    out.matched_count[label] = matched


@kernel
def _order_within_images(image: Ints, by_score: Ints) -> tuple[Ints, Ints]:
    """Return the boxes sorted by image and then by score, and each box's rank in its image.

    `image` must be sorted. This is a counting sort, which deals out the boxes, in the order of
    `by_score`, to the range of positions that their image already occupies.
    """
    count = len(image)
    image_start = np.empty(count, np.int32)
    first = 0
    for box in range(count):
        if image[box] != image[first]:
            first = box
        image_start[box] = first
    placed = np.zeros(count, np.int32)
    turns = np.empty(count, np.int32)
    rank_in_image = np.empty(count, np.int32)
    for box in by_score:
        first = image_start[box]
        rank_in_image[box] = placed[first]
        turns[first + placed[first]] = box
        placed[first] += 1
    return turns, rank_in_image


@kernel
def _match_images(
    label: int,
    rows: Ints,
    image: Ints,
    turns: Ints,
    truth: SortedObjects,
    predicted: PredictionsByClass,
    overlaps: MaskOverlaps,
    rules: MatchRules,
) -> tuple[Ints, Bits]:
    """Match one class's predictions greedily, image by image, at every size and threshold.

    `rows` and `image` describe the class's predictions, and `turns` lists their positions by image
    and then by score. This is one long function because it is the hottest loop of an evaluation.

    Returns:
        `slots` and `outcomes`. A prediction's slot is -1 if it took no object. Otherwise
        `outcomes[slot]` holds its hit mask, its excused mask and the row of the object that it
        took at bit 0. That third column is valid only if bit 0 is set in one of the two masks.
    """
    low, high = truth.class_start[label], truth.class_start[label + 1]
    object_image = truth.image[low:high]
    required_sizes = truth.required_sizes[low:high]
    is_crowd = truth.is_crowd[low:high]
    is_reusable = truth.is_reusable[low:high]
    lefts, tops = truth.edges[0, low:high], truth.edges[1, low:high]
    rights, bottoms = truth.edges[2, low:high], truth.edges[3, low:high]
    areas = truth.edges[4, low:high]
    xywh = predicted.xywh
    thresholds = rules.thresholds
    lowest_threshold = thresholds[0]
    devkit = rules.devkit
    mask_ious = overlaps.ious
    mask_start = overlaps.row_start
    box_count = len(rows)
    object_count = high - low

    slots = np.full(box_count, -1, np.int32)
    outcomes = np.empty((box_count, 3), np.uint64)
    taken = np.zeros(object_count, np.uint64)  # the bits at which each object is no longer free
    candidates = np.empty(object_count, np.int64)
    ious = np.empty(object_count)  # of the candidates
    matched = first_object = end_object = end_box = 0
    while end_box < box_count:
        # Both sides are sorted by image, so advance to the next image's range in each.
        first_box = end_box
        current_image = image[end_box]
        while end_box < box_count and image[end_box] == current_image:
            end_box += 1
        first_object = end_object
        while first_object < object_count and object_image[first_object] < current_image:
            first_object += 1
        end_object = first_object
        while end_object < object_count and object_image[end_object] == current_image:
            end_object += 1
        if first_object == end_object:
            continue

        for turn in range(first_box, min(end_box, first_box + rules.max_detections)):
            box = turns[turn]
            left, top, right, bottom, area = _edges(xywh, rows[box], 1.0 if devkit else 0.0)

            # List the objects that reach the lowest threshold, by descending IoU. An unsigned index
            # spares numba the check for negative indices.
            candidate_count = 0
            for target in range(np.uint64(first_object), np.uint64(end_object)):
                if len(mask_start):
                    iou = mask_ious[mask_start[rows[box]] + np.int64(target) - first_object]
                else:
                    width = min(right, rights[target]) - max(left, lefts[target])
                    height = min(bottom, bottoms[target]) - max(top, tops[target])
                    if min(width, height) <= 0:
                        continue
                    shared = width * height
                    iou = shared / (area if is_crowd[target] else area + areas[target] - shared)
                if not iou >= lowest_threshold:  # written so that NaN is skipped too
                    continue
                # An insertion sort. Of equal IoUs, COCO takes the later object and VOC the earlier.
                place = candidate_count
                while place and (ious[place - 1] < iou or (ious[place - 1] == iou and not devkit)):
                    candidates[place] = candidates[place - 1]
                    ious[place] = ious[place - 1]
                    place -= 1
                candidates[place] = target
                ious[place] = iou
                candidate_count += 1
            if not candidate_count:
                continue

            # A required object beats any other, whatever the IoUs. So the first pass finds the hit
            # bits, and the second finds the excused bits among those that remain.
            settled = NO_BITS
            for excusing in range(2):
                won = NO_BITS
                # VOC considers only the best overlap, even if that object is taken.
                for choice in range(1 if devkit else candidate_count):
                    target = candidates[choice]
                    reached = 0
                    for threshold in range(len(thresholds)):
                        reached += ious[choice] >= thresholds[threshold]
                    # Keep the thresholds that the IoU reaches, where both sides are still free.
                    bits = EVERY_SIZE * np.uint64((1 << reached) - 1) & ~(settled | taken[target])
                    required = SIZE_MASKS[required_sizes[target]]
                    bits &= ~required if excusing else required
                    if not is_reusable[target]:
                        taken[target] |= bits
                    if bits & ONE:
                        outcomes[matched, 2] = truth.row[low + target]
                    settled |= bits
                    won |= bits
                outcomes[matched, excusing] = won  # column 0 is the hit mask, 1 the excused mask
            if settled:
                slots[box] = matched
                matched += 1
    return slots, outcomes
