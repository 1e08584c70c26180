"""Whether two images show the same objects in the same places.

A shared background is not enough: the labelled boxes must agree, and so must the pixels on them.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.datasets.image_summaries import SIDE
from detbench.similarity.views import Views

Thumbnail: TypeAlias = NDArray[np.uint8]
Placement: TypeAlias = tuple[float, float, float, float]
"""The scale and shift, x and then y, that take one image's fractions to another's."""

IN_PLACE = (1.0, 0.0, 1.0, 0.0)
TURNS = 8  # flips and quarter turns; bit 4 transposes, then bit 1 mirrors x and bit 2 mirrors y
COMPARED_BOXES, SEARCHED_BOXES, ANCHORS = 24, 300, 3
MOST_SHIFT, MOST_ZOOM = 0.2, 1.4
ALIKE_AT_ALL, ALIKE_OBJECTS, ALIKE_BACKGROUND = 0.3, 0.7, 0.7  # correlations of pixels
SEVERAL_AGREE, ONE_AGREES, ALIGNED_AGREE = 0.6, 0.88, 0.7  # mean IoUs; one box may agree by chance
CERTAIN, NEAR_MISS = 0.1, 1.6  # distances
FLAT = 2.0  # grey levels of detail, below which pixels are no evidence
EVERYWHERE, ON_OBJECTS, OFF_OBJECTS = 0, 1, 2


@kernel
def scene_distances(views: Views, first: Ints, second: Ints) -> Floats:
    """For each pair: how far one is from being the other, flipped, turned, cropped or relit.

    Up to 1 is the same scene, and up to `NEAR_MISS` nearly so. Any other pair is at infinity.
    """
    found = np.full(len(first), np.inf)
    for pair in range(len(first)):
        one, other = first[pair], second[pair]
        count, other_count = len(_boxes(views, one)), len(_boxes(views, other))
        if min(count, other_count) < max(1, 0.6 * max(count, other_count)):
            continue
        turn, likeness = best_turn(views.thumbnails[one], views.thumbnails[other])
        if likeness >= ALIKE_AT_ALL:
            found[pair] = _distance(views, one, other, turn)
            if turn and found[pair] > 1:  # a symmetric image may fit a turn best by chance
                upright = int(np.int64(0))  # a literal would make numba compile a second copy
                found[pair] = min(found[pair], _distance(views, one, other, upright))
    return found


@kernel
def _distance(views: Views, one: int, other: int, turn: int) -> float:
    boxes, labels = turned_boxes(_boxes(views, one), turn), _labels(views, one)
    targets, target_labels = _boxes(views, other), _labels(views, other)
    count, has_pixels = min(len(boxes), len(targets)), views.has_pixels[one]
    pixels, target = turned(views.thumbnails[one], turn), views.thumbnails[other]

    best, needed = np.inf, SEVERAL_AGREE if count > 1 else ONE_AGREES
    distance = (1 - agreement(boxes, labels, targets, target_labels, 0.0)) / (1 - needed)
    if distance <= NEAR_MISS and (not has_pixels or _look_alike(pixels, target, boxes, IN_PLACE)):
        best = distance

    # A crop moves every box alike, so one of the largest shows how.
    for anchor in range(min(ANCHORS, len(boxes))):
        for partner in range(min(2 * ANCHORS, len(targets))):
            placement = _placement(boxes[anchor], targets[partner])
            if (
                best < CERTAIN
                or labels[anchor] != target_labels[partner]
                or not _is_slight(placement)
            ):
                continue
            moved = _placed(boxes, placement)
            distance = (1 - agreement(moved, labels, targets, target_labels, 0.0)) / (
                1 - ALIGNED_AGREE
            )
            if distance > min(best, NEAR_MISS):
                continue
            if has_pixels and not _look_alike(pixels, target, boxes, placement):
                continue
            if count > 2 or (has_pixels and _background_moves(pixels, target, boxes, placement)):
                best = distance
    return best


@kernel
def _look_alike(pixels: Floats, target: Thumbnail, boxes: Floats, place: Placement) -> bool:
    likeness, spread = correlation(pixels, target, boxes, place, ON_OBJECTS, False)
    if spread < FLAT:  # such as tiny objects, which a thumbnail does not show
        likeness, spread = correlation(pixels, target, boxes, place, EVERYWHERE, False)
    return likeness >= ALIKE_OBJECTS or spread < FLAT


@kernel
def _background_moves(pixels: Floats, target: Thumbnail, boxes: Floats, place: Placement) -> bool:
    """Whether the background follows the boxes, as it does not before a fixed camera."""
    moved, detail = correlation(pixels, target, boxes, place, OFF_OBJECTS, True)
    if detail < FLAT:  # an object that fills the frame may have detail of its own
        moved, detail = correlation(pixels, target, boxes, place, ON_OBJECTS, True)
        is_large = (boxes[0, 2] - boxes[0, 0]) * (boxes[0, 3] - boxes[0, 1]) > 0.4
        return is_large and detail >= FLAT and moved >= ALIKE_BACKGROUND
    still, _ = correlation(pixels, target, boxes, IN_PLACE, OFF_OBJECTS, True)
    return moved >= max(ALIKE_BACKGROUND, still - 0.02)


@kernel
def _boxes(views: Views, image: int) -> Floats:
    return views.boxes[views.starts[image] : views.starts[image + 1]][:SEARCHED_BOXES]


@kernel
def _labels(views: Views, image: int) -> Ints:
    return views.labels[views.starts[image] : views.starts[image + 1]][:SEARCHED_BOXES]


@kernel
def box_agreements(views: Views, first: Ints, second: Ints, margin: float) -> Floats:
    """`agreement` for pairs of images as they stand; NaN if either has no objects."""
    found = np.full(len(first), np.nan)
    for pair in range(len(first)):
        boxes, targets = _boxes(views, first[pair]), _boxes(views, second[pair])
        if len(boxes) and len(targets):
            labels, target_labels = _labels(views, first[pair]), _labels(views, second[pair])
            found[pair] = agreement(boxes, labels, targets, target_labels, margin)
    return found


@kernel
def agreement(
    boxes: Floats, labels: Ints, targets: Floats, target_labels: Ints, margin: float
) -> float:
    """The mean best IoU with a box of the same class, both ways, each box grown by `margin`."""
    one_way = _best_overlaps(boxes, labels, targets, target_labels, margin)
    other_way = _best_overlaps(targets, target_labels, boxes, labels, margin)
    compared = min(len(boxes), COMPARED_BOXES) + min(len(targets), COMPARED_BOXES)
    return (one_way + other_way) / compared


@kernel
def _best_overlaps(
    boxes: Floats, labels: Ints, targets: Floats, target_labels: Ints, margin: float
) -> float:
    total, grown = 0.0, 2 * margin
    for row in range(min(len(boxes), COMPARED_BOXES)):
        left, top, right, bottom = boxes[row]
        area, best = (right - left + grown) * (bottom - top + grown), 0.0
        for other in range(len(targets)):
            width = min(right, targets[other, 2]) - max(left, targets[other, 0]) + grown
            height = min(bottom, targets[other, 3]) - max(top, targets[other, 1]) + grown
            if labels[row] == target_labels[other] and width > 0 and height > 0:
                across = targets[other, 2] - targets[other, 0] + grown
                down = targets[other, 3] - targets[other, 1] + grown
                best = max(best, width * height / (area + across * down - width * height))
        total += best
    return total


@kernel
def _placement(box: Floats, target: Floats) -> Placement:
    zoom_x = (target[2] - target[0]) / (box[2] - box[0])
    zoom_y = (target[3] - target[1]) / (box[3] - box[1])
    return (
        float(zoom_x),
        float(target[0] - zoom_x * box[0]),
        float(zoom_y),
        float(target[1] - zoom_y * box[1]),
    )


@kernel
def _is_slight(placement: Placement) -> bool:
    zoom_x, shift_x, zoom_y, shift_y = placement
    centre_shift = max(abs((zoom_x - 1) / 2 + shift_x), abs((zoom_y - 1) / 2 + shift_y))
    zooms_fit = 1 / MOST_ZOOM < zoom_x < MOST_ZOOM and 1 / MOST_ZOOM < zoom_y < MOST_ZOOM
    return zooms_fit and centre_shift < MOST_SHIFT


@kernel
def _placed(boxes: Floats, placement: Placement) -> Floats:
    moved = np.empty_like(boxes)
    for row in range(len(boxes)):
        for corner in range(4):
            zoom, shift = placement[2 * (corner % 2)], placement[2 * (corner % 2) + 1]
            moved[row, corner] = min(max(boxes[row, corner] * zoom + shift, 0), 1)
    return moved


@kernel
def turned_boxes(boxes: Floats, turn: int) -> Floats:
    moved = np.empty_like(boxes)
    for row in range(len(boxes)):
        left, top, right, bottom = boxes[row]
        if turn & 4:
            left, top, right, bottom = top, left, bottom, right
        moved[row, 0], moved[row, 2] = (
            (1 - right, 1 - left) if turn & 1 else (left + 0.0, right + 0.0)
        )
        moved[row, 1], moved[row, 3] = (
            (1 - bottom, 1 - top) if turn & 2 else (top + 0.0, bottom + 0.0)
        )
    return moved


@kernel
def _source(row: int, column: int, turn: int, side: int) -> tuple[int, int]:
    """Where the pixel at this place of a turned image comes from."""
    row = side - 1 - row if turn & 2 else row
    column = side - 1 - column if turn & 1 else column
    return (column, row) if turn & 4 else (row, column)


@kernel
def turned(thumbnail: Thumbnail, turn: int) -> Floats:
    pixels = np.empty((SIDE, SIDE), np.float32)
    for row in range(SIDE):
        for column in range(SIDE):
            pixels[row, column] = thumbnail[_source(row, column, turn, SIDE)]
    return pixels


@kernel
def _coarse(thumbnail: Thumbnail) -> Floats:
    """A quarter of the side, with mean 0 and length 1."""
    cells = np.zeros((SIDE // 4, SIDE // 4))
    for row in range(SIDE):
        for column in range(SIDE):
            cells[row // 4, column // 4] += thumbnail[row, column]
    cells -= cells.mean()
    unit: Floats = cells / max(np.sqrt((cells * cells).sum()), 1e-6)
    return unit


@kernel
def best_turn(thumbnail: Thumbnail, target: Thumbnail) -> tuple[int, float]:
    """The turn under which an image is most like another, and their coarse correlation then."""
    cells, target_cells = _coarse(thumbnail), _coarse(target)
    best, best_likeness = 0, -2.0
    for turn in range(TURNS):
        likeness = 0.0
        for row in range(len(cells)):
            for column in range(len(cells)):
                likeness += (
                    cells[_source(row, column, turn, len(cells))] * target_cells[row, column]
                )
        if likeness > best_likeness + 1e-3:
            best, best_likeness = turn, likeness
    return best, best_likeness


@kernel
def likenesses(views: Views, first: Ints, second: Ints) -> Floats:
    """The coarse correlation of pairs of images as they stand."""
    found = np.empty(len(first))
    for pair in range(len(first)):
        cells = _coarse(views.thumbnails[first[pair]])
        found[pair] = (cells * _coarse(views.thumbnails[second[pair]])).sum()
    return found


@kernel
def correlation(
    pixels: Floats, target: Thumbnail, boxes: Floats, place: Placement, where: int, of_detail: bool
) -> tuple[float, float]:
    """The correlation of an image with another that it is placed on, and the lesser spread.

    `where` chooses the pixels on the boxes, off them, or all. With `of_detail`, each pixel is
    taken less the one two steps on, so that smooth shading, which many images share, drops out.
    """
    is_object = np.zeros((SIDE, SIDE), np.bool_)
    reach = 3 if where == OFF_OBJECTS else 1
    for left, top, right, bottom in boxes * SIDE:
        rows = slice(max(0, int(top) - reach), max(0, int(bottom) + reach + 1))
        is_object[rows, max(0, int(left) - reach) : max(0, int(right) + reach + 1)] = True
    count = sum_a = sum_b = sum_aa = sum_bb = sum_ab = 0.0
    step = 2 if of_detail else 0
    for row in range(SIDE - step):
        for column in range(SIDE - step):
            if where != EVERYWHERE and is_object[row, column] != (where == ON_OBJECTS):
                continue
            a, b = float(pixels[row, column]), _sample(target, row, column, place)
            if of_detail:
                a -= pixels[row + step, column + step]
                b -= _sample(target, row + step, column + step, place)
            if not np.isnan(b):
                count, sum_a, sum_b = count + 1, sum_a + a, sum_b + b
                sum_aa, sum_bb, sum_ab = sum_aa + a * a, sum_bb + b * b, sum_ab + a * b
    if count < (SIDE if of_detail else 4):
        return 0.0, 0.0
    variance_a = max(sum_aa / count - (sum_a / count) ** 2, 1e-9)
    variance_b = max(sum_bb / count - (sum_b / count) ** 2, 1e-9)
    covariance = sum_ab / count - sum_a * sum_b / count**2
    return covariance / np.sqrt(variance_a * variance_b), np.sqrt(min(variance_a, variance_b))


@kernel
def _sample(target: Thumbnail, row: int, column: int, place: Placement) -> float:
    """The target's value where a pixel is placed, interpolated; NaN outside it."""
    x = (column + 0.5) * place[0] + SIDE * place[1] - 0.5
    y = (row + 0.5) * place[2] + SIDE * place[3] - 0.5
    if not (0 <= x <= SIDE - 1 and 0 <= y <= SIDE - 1):
        return np.nan
    left, top = min(int(x), SIDE - 2), min(int(y), SIDE - 2)
    across, down = x - left, y - top
    upper = (1 - across) * target[top, left] + across * target[top, left + 1]
    lower = (1 - across) * target[top + 1, left] + across * target[top + 1, left + 1]
    return float((1 - down) * upper + down * lower)
