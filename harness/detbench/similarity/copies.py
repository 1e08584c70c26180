"""Find the images of one set that are also in another, perhaps resized, re-saved or flipped."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.dataset import Dataset
from detbench.core.images import read_small
from detbench.core.threads import in_blocks
from detbench.datasets.image_summaries import LUMA, Summary, summarise
from detbench.similarity.neighbours import descriptors, nearest
from detbench.similarity.scenes import agreement, best_turn, turned
from detbench.similarity.views import Views, thumbnails_of, views_of

NEIGHBOURS, LOOKALIKES = 4, 3
CLOSE_LOOK = 320  # pixels along the longer side, at most
NOISE, EDGE_NOISE = 9.0, 0.3  # what re-saving may change: grey levels, and a share of an edge
THUMBNAIL_NOISE, COLOUR_NOISE = 4.0, 4.0
SAME_BOXES = 0.8


def find_copies(images: Dataset | Sequence[str], others: Dataset) -> dict[int, int]:
    """For each of `images` that has a copy among the others, that copy's position.

    Before a fixed camera many images differ only in a few small objects. Where an image has
    several such lookalikes, one counts only if their boxes agree too.
    """
    paths = images.paths() if isinstance(images, Dataset) else images, others.paths()
    summaries, other_summaries = map(summarise, paths)
    position = {s.sha256: i for i, s in enumerate(other_summaries) if isinstance(s, Summary)}
    copies = {
        image: position[summary.sha256]
        for image, summary in enumerate(summaries)
        if isinstance(summary, Summary) and summary.sha256 in position
    }
    (thumbnails, sizes), (targets, other_sizes) = map(thumbnails_of, (summaries, other_summaries))
    near = nearest(descriptors(thumbnails), descriptors(targets), NEIGHBOURS)
    near[list(copies)] = near[~sizes.all(1)] = -1
    turns = _lookalike_turns(thumbnails, targets, other_sizes[:, 0] > 0, near)
    crowded = np.flatnonzero((turns >= 0).sum(1) >= LOOKALIKES)
    if len(crowded) and isinstance(images, Dataset):
        near[crowded] = _with_same_boxes(views_of(images), views_of(others), crowded)
        turns = _lookalike_turns(thumbnails, targets, other_sizes[:, 0] > 0, near)

    def copy_of(image: int) -> int | None:
        for other, turn in zip(near[image].tolist(), turns[image].tolist(), strict=True):
            sides = sizes[image], other_sizes[other]
            if turn >= 0 and _is_same_picture(paths[0][image], paths[1][other], turn, *sides):
                return int(other)
        return None

    suspects = np.flatnonzero((turns >= 0).any(1)).tolist()
    found = zip(suspects, in_blocks(copy_of, suspects, 8), strict=True)
    return dict(sorted((copies | {i: other for i, other in found if other is not None}).items()))


def _with_same_boxes(views: Views, others: Views, images: Ints) -> Ints:
    """For these images, the others whose boxes agree with theirs; -1 where there are no more."""
    near = nearest(_layouts(views)[images], _layouts(others), NEIGHBOURS)
    for row, rank in zip(*np.nonzero(near >= 0), strict=True):
        boxes = views.boxes[slice(*views.starts[images[row] :][:2])]
        targets = others.boxes[slice(*others.starts[near[row, rank] :][:2])]
        # Whatever their classes, since each split may number its own.
        labels, target_labels = np.zeros(len(boxes), np.int32), np.zeros(len(targets), np.int32)
        if not len(boxes) or agreement(boxes, labels, targets, target_labels, 0.0) < SAME_BOXES:
            near[row, rank] = -1
    return near


def _layouts(views: Views) -> Floats:
    """A unit vector for where each image's boxes lie."""
    angles = np.hstack([np.pi * views.boxes * waves for waves in (1, 4)])
    running = np.cumsum(np.vstack([np.zeros(16), np.hstack([np.cos(angles), np.sin(angles)])]), 0)
    sums = np.diff(running[views.starts], axis=0).astype(np.float32)
    unit: Floats = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-6)
    return unit


@kernel
def _lookalike_turns(
    thumbnails: NDArray[np.uint8], targets: NDArray[np.uint8], is_readable: Bools, near: Ints
) -> Ints:
    """For each neighbour, the turn under which the thumbnails are the same; or -1."""
    turns = np.full(near.shape, -1)
    for image, rank in np.ndindex(near.shape):
        other = near[image, rank]
        if other >= 0 and is_readable[other]:
            turn, _ = best_turn(thumbnails[image], targets[other])
            pixels, target = turned(thumbnails[image], turn), turned(targets[other], 0)
            if _differ_only_by_noise(pixels, target, THUMBNAIL_NOISE):
                turns[image, rank] = turn
    return turns


def _is_same_picture(path: str, other_path: str, turn: int, size: Ints, other_size: Ints) -> bool:
    """Look closely, at a size at which the smaller of the two has lost nothing yet."""
    sides = np.minimum(size[::-1] if turn & 4 else size, other_size) * 0.6
    width, height = np.maximum(8, sides * min(1, CLOSE_LOOK / sides.max())).astype(int).tolist()
    pixels = read_small(path, (height, width) if turn & 4 else (width, height))[0]
    pixels = pixels.transpose(1, 0, 2) if turn & 4 else pixels
    pixels = pixels[:: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1].astype(np.float32)
    target = read_small(other_path, (width, height))[0].astype(np.float32)
    if np.abs((pixels - target).mean((0, 1))).max() > COLOUR_NOISE:
        return False
    return _differ_only_by_noise(pixels @ LUMA, target @ LUMA, NOISE)


@kernel
def _differ_only_by_noise(pixels: Floats, target: Floats, noise: float) -> bool:
    """Whether no patch of 2 by 2 differs by more than noise, allowing for edges that both have."""
    for row in range(len(pixels) - 1):
        for column in range(pixels.shape[1] - 1):
            gap = 0.0
            for down, across in np.ndindex(2, 2):
                gap += pixels[row + down, column + across] - target[row + down, column + across]
            if abs(gap) / 4 > noise:
                around = slice(max(0, row - 1), row + 3), slice(max(0, column - 1), column + 3)
                edge = min(np.ptp(pixels[around]), np.ptp(target[around]))
                if abs(gap) / 4 > noise + EDGE_NOISE * edge:
                    return False
    return True
