"""Describe each image by two short vectors: one for its pixels and one for its boxes.

The first is the image's "appearance", and the second its "layout". Both are the low frequencies
of a cosine transform, as in a perceptual hash, scaled to length 1. Either may be called a spectrum.
The difference of two such vectors holds nothing of a template that both images share.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detbench.core.arrays import Floats, Ints
from detbench.core.boxes import xywh_to_xyxy
from detbench.core.dataset import Dataset
from detbench.data.image_summaries import SIDE, Summary, summarise

FREQUENCY_COUNT = 12  # along each axis; finer detail does not survive a slight crop (measured)
TURN_COUNT = 8  # the flips and quarter turns of a square
# Set by judgement: a thumbnail shows too little of a region under this share of its side.
SMALLEST_REGION_SHARE = 0.25
MEAN_WEIGHT = 0.3  # some of the mean stays, so that a pale object differs from a dark one (tuned)
PROBED_IMAGES = 5  # Set by judgement: if none of these is on disk, the rest are not looked for.
# Set by judgement: how many images or boxes are transformed at once, to bound memory.
BLOCK_ROWS = 4096


def thumbnails_of(summaries: Sequence[object]) -> tuple[NDArray[np.uint8], Ints]:
    """Return the thumbnails and the images' sizes, with zeros for an unreadable image."""
    blank = Summary((0, 0, 0), "", (0, 0), bytes(SIDE * SIDE))
    read = [summary if isinstance(summary, Summary) else blank for summary in summaries]
    pixels = np.frombuffer(b"".join(summary.thumbnail for summary in read), np.uint8)
    sizes = np.array([summary.size for summary in read], np.int64).reshape(-1, 2)
    return pixels.reshape(-1, SIDE, SIDE), sizes


class Views(NamedTuple):
    """A dataset's descriptors, each of shape (images, 12, 12).

    Where an image's pixels are not at hand, its layout stands in for its appearance.
    """

    appearances: Floats
    framed_appearances: Floats
    """The appearance of the region around the boxes, which survives a crop or a pan."""
    layouts: Floats
    has_pixels: bool


def views_of(dataset: Dataset) -> Views:
    """Describe every image of a dataset, from its thumbnail and its boxes."""
    paths = dataset.paths()
    is_at_hand = any(os.path.isfile(path) for path in paths[:: max(1, len(paths) // PROBED_IMAGES)])
    thumbnails, sizes = thumbnails_of(summarise(paths) if is_at_hand else [None] * len(dataset))
    layouts, hulls = layouts_of(dataset, sizes)
    has_pixels = sizes[:, :1, None] > 0
    appearances = np.where(has_pixels, appearances_of(thumbnails), layouts)
    framed_appearances = np.where(has_pixels, appearances_of(thumbnails, hulls), layouts)
    return Views(appearances, framed_appearances, layouts, bool(has_pixels.any()))


def appearances_of(thumbnails: NDArray[np.uint8], regions: Floats | None = None) -> Floats:
    """Return the appearance of each thumbnail, or of a region of each (xyxy, in fractions)."""
    appearances = np.empty((len(thumbnails), FREQUENCY_COUNT, FREQUENCY_COUNT), np.float32)
    for start in range(0, len(appearances), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        left, top, right, bottom = (
            np.array([[0, 0, 1, 1]]).T if regions is None else regions[rows].T
        )
        pixels = thumbnails[rows].astype(np.float32)
        appearances[rows] = _pixel_waves(top, bottom).mT @ pixels @ _pixel_waves(left, right)
    return _normalised(appearances, MEAN_WEIGHT)


def layouts_of(dataset: Dataset, read_sizes: Ints) -> tuple[Floats, Floats]:
    """Return the transform of a drawing of each image's boxes, and the region that holds them."""
    objects = dataset.objects.take(~dataset.objects.crowd)
    corners = xywh_to_xyxy(objects.xywh)
    sizes = np.where(read_sizes > 0, read_sizes, dataset.sizes)
    sizes = np.where(sizes > 0, sizes, corners[:, 2:].max(0, initial=1))
    corners = (corners / np.tile(sizes[objects.image], 2)).clip(0, 1)
    layouts = np.zeros((len(dataset), FREQUENCY_COUNT, FREQUENCY_COUNT), np.float32)
    for start in range(0, len(objects), BLOCK_ROWS):
        left, top, right, bottom = corners[start : start + BLOCK_ROWS].T
        boxes = _waves(top, bottom)[:, :, None] * _waves(left, right)[:, None]
        boxes /= np.linalg.norm(boxes, axis=(1, 2), keepdims=True) + 1e-9  # small ones count too
        np.add.at(layouts, objects.image[start : start + BLOCK_ROWS], boxes)
    hulls = np.tile([1.0, 1.0, 0.0, 0.0], (len(dataset), 1))
    np.minimum.at(hulls[:, :2], objects.image, corners[:, :2])
    np.maximum.at(hulls[:, 2:], objects.image, corners[:, 2:])
    hulls[(hulls[:, 2:] - hulls[:, :2]).min(1) < SMALLEST_REGION_SHARE] = 0, 0, 1, 1
    return _normalised(layouts, 0.0), hulls


def _waves(starts: Floats, stops: Floats) -> Floats:
    """Return the cosine transform of each interval of 0 to 1, along a new last axis."""
    frequencies = np.arange(FREQUENCY_COUNT, dtype=np.float32)
    widths = (stops - starts).astype(np.float32)[..., None]
    centres = starts.astype(np.float32)[..., None] + widths / 2
    waves: Floats = (
        widths * np.cos(np.pi * centres * frequencies) * np.sinc(widths * frequencies / 2)
    )
    waves[..., 0] *= 0.5**0.5
    return waves


def _pixel_waves(starts: Floats, stops: Floats) -> Floats:
    """Return (regions, pixels, frequencies): what each pixel adds to a region's transform."""
    edges = (np.linspace(0, 1, SIDE + 1) - starts[:, None]) / (stops - starts)[:, None]
    return _waves(edges[:, :-1].clip(0, 1), edges[:, 1:].clip(0, 1))


def _normalised(spectra: Floats, mean_weight: float) -> Floats:
    """Scale spectra to length 1, after damping their mean, so that lighting matters little."""
    spectra[:, 0, 0] = mean_weight * spectra[:, 0, 0] + 0.01  # a blank image has a length too
    unit: Floats = spectra / np.linalg.norm(spectra, axis=(1, 2), keepdims=True)
    return unit


def turned(spectra: Floats, turn: int) -> Floats:
    """Flip or turn images: bit 4 of `turn` transposes, then bit 1 mirrors x and bit 2 mirrors y."""
    signs = np.resize(np.array([1, -1], np.float32), FREQUENCY_COUNT)
    spectra = spectra.swapaxes(-1, -2) if turn & 4 else spectra
    return spectra * np.outer(signs ** bool(turn & 2), signs ** bool(turn & 1))


def distances(first: Floats, second: Floats) -> Floats:
    """Return the Euclidean distance of each pair of rows."""
    found: Floats = np.linalg.norm(first - second, axis=(1, 2))
    return found


def turned_distances(spectra: Floats, pairs: Ints) -> tuple[Floats, Ints]:
    """Return the distance of (2, pairs) images under the best turn of the first, and that turn."""
    found = np.empty((TURN_COUNT, pairs.shape[1]), np.float32)
    for start in range(0, pairs.shape[1], BLOCK_ROWS):
        first, second = spectra[pairs[:, start : start + BLOCK_ROWS]]
        for turn in range(TURN_COUNT):
            found[turn, start : start + BLOCK_ROWS] = distances(turned(first, turn), second)
    return found.min(0), found.argmin(0)
