"""Selective search (Uijlings et al. 2013), on Felzenszwalb and Huttenlocher's segments (2004).

Neighbouring segments are merged, the most similar first, and every region on the way is a proposal.
Similarity is of colour, size and fill; the paper also has texture, and more colour spaces.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

import detbench
from detbench_plugins.portable.kernels import kernel

WORKING_SIDE = 256  # Set by judgement: images are shrunk to this longer side in pixels, for speed.
SMOOTHING_SIGMA = 0.8  # pixels; as in Felzenszwalb and Huttenlocher
BINS = 25  # per colour channel; as in Uijlings et al.
# Set by judgement: Felzenszwalb and Huttenlocher's k, where more gives larger segments.
SCALES = (40, 120)
SMALLEST_SEGMENT = 20  # Set by judgement: a segment of fewer pixels is joined to a neighbour.
DUPLICATE_IOU = 0.7  # Set by judgement: a proposal that overlaps a better one by more is dropped.
# Set by judgement: a thinner proposal, in pixels at the working size, is dropped.
SHORTEST_SIDE = 6


def selective_search(image: detbench.Pixels, count: int) -> Any:
    """Return (count, 4) proposals as corners in the image's pixels, the likeliest first.

    If there are fewer, rows of zeros fill the rest.
    """
    picture = Image.fromarray(image)
    picture.thumbnail((WORKING_SIDE, WORKING_SIDE), Image.Resampling.BILINEAR)
    hierarchies = [
        boxes
        for space in ("RGB", "YCbCr")
        for boxes in _hierarchies(np.array(picture.convert(space)))
    ]
    # As in the paper, a region ranks by how late it was merged, times a random number, so that the
    # best proposals are not all large.
    rank = np.concatenate(
        [np.arange(len(b), 0, -1) * np.random.default_rng(0).random(len(b)) for b in hierarchies]
    )
    xyxy = np.vstack(hierarchies)
    regions = detbench.Detections(xyxy, 1 / (1 + rank), np.zeros(len(rank), int))
    regions = regions[(xyxy[:, 2:] - xyxy[:, :2]).min(1) >= SHORTEST_SIDE]
    kept = detbench.nms(regions, iou=DUPLICATE_IOU, max_detections=count).xyxy
    zoom = np.divide(image.shape[1::-1], picture.size)
    return np.pad(kept * np.tile(zoom, 2), ((0, count - len(kept)), (0, 0))).astype(np.float32)


def _hierarchies(pixels: Any) -> Iterator[Any]:
    """Yield, for each scale, the boxes of an image's segments and of all their unions."""
    smooth = ndimage.gaussian_filter(
        pixels.astype(np.float32), (SMOOTHING_SIGMA, SMOOTHING_SIGMA, 0)
    )
    numbers = np.arange(pixels[..., 0].size).reshape(pixels.shape[:2])
    # An edge joins each pixel to the one below it and the one beside it.
    edges = np.vstack(
        [np.stack([grid[:-1].ravel(), grid[1:].ravel()], 1) for grid in (numbers, numbers.T)]
    )
    colours = smooth.reshape(-1, 3)
    contrasts = np.linalg.norm(colours[edges[:, 0]] - colours[edges[:, 1]], axis=1)
    order = np.argsort((16 * contrasts).astype(np.uint16), kind="stable")  # a fast radix sort
    for scale in SCALES:
        roots = _segment(edges[order], contrasts[order], numbers.size, scale)
        segments = np.unique(roots, return_inverse=True)[1].reshape(numbers.shape)
        yield _merge(segments, pixels, segments.ravel()[edges])


@kernel
def _root(parent: Any, at: int) -> int:
    """Return a pixel's segment in a union-find forest, halving the path on the way."""
    while parent[at] != at:
        parent[at] = parent[parent[at]]
        at = parent[at]
    return at


@kernel
def _segment(pairs: Any, weights: Any, pixels: int, scale: int) -> Any:
    """Return each pixel's segment, given the edges between pixels in ascending order of weight.

    The first pass joins two segments across an edge that is not much stronger than the strongest
    edge inside either. The second joins each segment that is still too small to a neighbour.
    """
    parent = np.arange(pixels)
    size = np.ones(pixels)
    inside = np.zeros(pixels)
    for is_second_pass in (False, True):
        for edge in range(len(pairs)):
            one = _root(parent, pairs[edge, 0])
            other = _root(parent, pairs[edge, 1])
            if one == other:
                continue
            limit = min(inside[one] + scale / size[one], inside[other] + scale / size[other])
            is_too_small = min(size[one], size[other]) < SMALLEST_SEGMENT
            if is_too_small if is_second_pass else weights[edge] <= limit:
                parent[other] = one
                inside[one] = weights[edge]
                size[one] += size[other]
    return np.array([_root(parent, at) for at in range(pixels)])


@kernel
def _merge(segments: Any, pixels: Any, neighbours: Any) -> Any:
    """Merge the two most similar neighbouring regions until one is left, and return every box.

    `segments` numbers each pixel's segment, and `neighbours` has the two segments at each edge. The
    segments' boxes come first, and then those of the unions in the order that they were made.
    """
    count = segments.max() + 1
    boxes = np.zeros((2 * count - 1, 4))
    boxes[:, :2] = np.inf
    colours = np.zeros((2 * count - 1, 3 * BINS), np.float32)  # histograms
    sizes = np.zeros(2 * count - 1)
    for (y, x), at in np.ndenumerate(segments):
        boxes[at, 0], boxes[at, 1] = min(boxes[at, 0], x), min(boxes[at, 1], y)
        boxes[at, 2], boxes[at, 3] = max(boxes[at, 2], x + 1), max(boxes[at, 3], y + 1)
        sizes[at] += 1
        for channel in range(3):
            colours[at, channel * BINS + pixels[y, x, channel] * BINS // 256] += 1 / 3

    def similarity(one: int, other: int) -> float:
        colour = 0.0
        for at in range(3 * BINS):
            colour += min(colours[one, at] / sizes[one], colours[other, at] / sizes[other])
        width = max(boxes[one, 2], boxes[other, 2]) - min(boxes[one, 0], boxes[other, 0])
        height = max(boxes[one, 3], boxes[other, 3]) - min(boxes[one, 1], boxes[other, 1])
        # Size and fill similarity add up to a constant minus the joint box's share of the image.
        return float(colour - width * height / segments.size)

    apart = neighbours[neighbours[:, 0] != neighbours[:, 1]]
    edges = np.unique(
        np.minimum(apart[:, 0], apart[:, 1]) * count + np.maximum(apart[:, 0], apart[:, 1])
    )
    first = edges // count
    second = edges % count
    scores = np.array([similarity(first[edge], second[edge]) for edge in range(len(edges))])
    for union in range(count, len(boxes)):
        one = first[scores.argmax()]
        other = second[scores.argmax()]
        boxes[union, :2] = np.minimum(boxes[one, :2], boxes[other, :2])
        boxes[union, 2:] = np.maximum(boxes[one, 2:], boxes[other, 2:])
        colours[union] = colours[one] + colours[other]
        sizes[union] = sizes[one] + sizes[other]
        for edge in range(len(edges)):
            first[edge] = union if first[edge] in (one, other) else first[edge]
            second[edge] = union if second[edge] in (one, other) else second[edge]
            if union in (first[edge], second[edge]):
                is_inside = first[edge] == second[edge]
                scores[edge] = -np.inf if is_inside else similarity(first[edge], second[edge])
    return boxes
