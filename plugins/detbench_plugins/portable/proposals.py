"""Selective search (Uijlings et al. 2013), on Felzenszwalb and Huttenlocher's segments (2004).

Neighbouring segments are merged, the most alike first, and every region on the way is a proposal.
Likeness is of colour, size and fill; the paper also has texture, and more colour spaces.
"""

from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

import detbench
from detbench_plugins.portable.kernels import kernel

SIDE, SMOOTHING, BINS = 256, 0.8, 25
SCALES, SMALLEST_SEGMENT = (40, 120), 20
SAME_PROPOSAL, SHORTEST_SIDE = 0.7, 6


def selective_search(image: detbench.Pixels, count: int) -> Any:
    """(count, 4) corners, the likeliest first. Rows of zeros fill up."""
    picture = Image.fromarray(image)
    picture.thumbnail((SIDE, SIDE), Image.Resampling.BILINEAR)
    found, ranks = [], []
    for space in "RGB", "YCbCr":
        pixels = np.array(picture.convert(space))
        smooth = ndimage.gaussian_filter(pixels.astype(np.float32), (SMOOTHING, SMOOTHING, 0))
        numbers = np.arange(picture.height * picture.width).reshape(pixels.shape[:2])
        pairs = np.vstack(
            [np.stack([grid[:-1].ravel(), grid[1:].ravel()], 1) for grid in (numbers, numbers.T)]
        )
        colours = smooth.reshape(-1, 3)
        weights = np.linalg.norm(colours[pairs[:, 0]] - colours[pairs[:, 1]], axis=1)
        order = np.argsort((16 * weights).astype(np.uint16), kind="stable")
        for scale in SCALES:
            roots = _segment(pairs[order], weights[order], numbers.size, scale)
            segments = np.unique(roots, return_inverse=True)[1].reshape(numbers.shape)
            found.append(boxes := _merge(segments, pixels, segments.ravel()[pairs]))
            ranks.append(np.arange(len(boxes), 0, -1) * np.random.default_rng(0).random(len(boxes)))
    xyxy, rank = np.vstack(found), np.concatenate(ranks)
    regions = detbench.Detections(xyxy, 1 / (1 + rank), np.zeros(len(rank), int))
    regions = regions[(xyxy[:, 2:] - xyxy[:, :2]).min(1) >= SHORTEST_SIDE]
    kept = detbench.nms(regions, iou=SAME_PROPOSAL, max_detections=count).xyxy
    zoom = np.divide(image.shape[1::-1], picture.size)
    return np.pad(kept * np.tile(zoom, 2), ((0, count - len(kept)), (0, 0))).astype(np.float32)


@kernel
def _root(parent: Any, at: int) -> int:
    while parent[at] != at:
        parent[at] = parent[parent[at]]
        at = parent[at]
    return at


@kernel
def _segment(pairs: Any, weights: Any, pixels: int, scale: int) -> Any:
    """Join pixels across each edge that is no stronger than those inside, and then the crumbs."""
    parent, size, inside = np.arange(pixels), np.ones(pixels), np.zeros(pixels)
    for has_only_crumbs_left in (False, True):
        for edge in range(len(pairs)):
            one, other = _root(parent, pairs[edge, 0]), _root(parent, pairs[edge, 1])
            if one == other:
                continue
            limit = min(inside[one] + scale / size[one], inside[other] + scale / size[other])
            is_crumb = min(size[one], size[other]) < SMALLEST_SEGMENT
            if is_crumb if has_only_crumbs_left else weights[edge] <= limit:
                parent[other], inside[one] = one, weights[edge]
                size[one] += size[other]
    return np.array([_root(parent, at) for at in range(pixels)])


@kernel
def _merge(segments: Any, pixels: Any, neighbours: Any) -> Any:
    """The box of every segment, and then of every union in the order that they are made."""
    count = segments.max() + 1
    boxes, colours = np.zeros((2 * count - 1, 4)), np.zeros((2 * count - 1, 3 * BINS), np.float32)
    boxes[:, :2], sizes = np.inf, np.zeros(2 * count - 1)
    for (y, x), at in np.ndenumerate(segments):
        boxes[at, 0], boxes[at, 1] = min(boxes[at, 0], x), min(boxes[at, 1], y)
        boxes[at, 2], boxes[at, 3] = max(boxes[at, 2], x + 1), max(boxes[at, 3], y + 1)
        sizes[at] += 1
        for channel in range(3):
            colours[at, channel * BINS + pixels[y, x, channel] * BINS // 256] += 1 / 3

    def likeness(one: int, other: int) -> float:
        colour = 0.0
        for at in range(3 * BINS):
            colour += min(colours[one, at] / sizes[one], colours[other, at] / sizes[other])
        width = max(boxes[one, 2], boxes[other, 2]) - min(boxes[one, 0], boxes[other, 0])
        height = max(boxes[one, 3], boxes[other, 3]) - min(boxes[one, 1], boxes[other, 1])
        return float(colour - width * height / segments.size)  # size and fill add up to this

    apart = neighbours[neighbours[:, 0] != neighbours[:, 1]]
    edges = np.unique(
        np.minimum(apart[:, 0], apart[:, 1]) * count + np.maximum(apart[:, 0], apart[:, 1])
    )
    first, second = edges // count, edges % count
    scores = np.array([likeness(first[edge], second[edge]) for edge in range(len(edges))])
    for union in range(count, len(boxes)):
        one, other = first[scores.argmax()], second[scores.argmax()]
        boxes[union, :2] = np.minimum(boxes[one, :2], boxes[other, :2])
        boxes[union, 2:] = np.maximum(boxes[one, 2:], boxes[other, 2:])
        colours[union], sizes[union] = colours[one] + colours[other], sizes[one] + sizes[other]
        for edge in range(len(edges)):
            first[edge] = union if first[edge] in (one, other) else first[edge]
            second[edge] = union if second[edge] in (one, other) else second[edge]
            if union in (first[edge], second[edge]):
                is_inside = first[edge] == second[edge]
                scores[edge] = -np.inf if is_inside else likeness(first[edge], second[edge])
    return boxes
