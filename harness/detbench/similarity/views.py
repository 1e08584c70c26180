"""Images as thumbnails and boxes, which is all that comparing them needs."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detbench.core.arrays import Bools, Floats, Ints, run_starts
from detbench.core.boxes import xywh_to_xyxy
from detbench.core.compiled import kernel
from detbench.core.dataset import Dataset
from detbench.datasets.image_summaries import SIDE, Summary, summarise

PROBED = 5  # if none of a set's first images is on disk, the rest are not looked for


class Views(NamedTuple):
    """One entry per image. A drawing of its boxes stands in for one that cannot be read."""

    thumbnails: NDArray[np.uint8]
    """(images, `SIDE`, `SIDE`)."""
    has_pixels: Bools
    starts: Ints
    """Where each image's boxes begin; one longer than the images."""
    boxes: Floats
    """Corners as fractions of the image, each image's largest first."""
    labels: Ints


def views_of(dataset: Dataset) -> Views:
    paths = dataset.paths()
    is_at_hand = any(os.path.isfile(path) for path in paths[:: max(1, len(paths) // PROBED)])
    thumbnails, sizes = thumbnails_of(summarise(paths) if is_at_hand else [None] * len(dataset))
    has_pixels = sizes[:, 0] > 0

    objects = dataset.objects.take(~dataset.objects.crowd)
    objects = objects.take(np.lexsort((-objects.xywh[:, 2:].prod(1), objects.image)))
    corners = xywh_to_xyxy(objects.xywh)
    sizes = np.where(has_pixels[:, None], sizes, dataset.sizes)
    sizes = np.where(sizes > 0, sizes, corners[:, 2:].max(0, initial=1))
    views = Views(
        thumbnails,
        has_pixels,
        run_starts(np.bincount(objects.image, minlength=len(dataset))),
        (corners / np.tile(sizes[objects.image], 2)).astype(np.float32),
        objects.label.astype(np.int32),
    )
    if not has_pixels.all():
        _draw_boxes(views)
    return views


def thumbnails_of(summaries: Sequence[object]) -> tuple[NDArray[np.uint8], Ints]:
    """The thumbnails and the images' sizes; zeros for any that is no `Summary`."""
    blank = Summary((0, 0, 0), "", (0, 0), bytes(SIDE * SIDE))
    read = [summary if isinstance(summary, Summary) else blank for summary in summaries]
    pixels = np.frombuffer(bytearray().join(summary.thumbnail for summary in read), np.uint8)
    sizes = np.array([summary.size for summary in read], np.int64).reshape(-1, 2)
    return pixels.reshape(-1, SIDE, SIDE), sizes


@kernel
def _draw_boxes(views: Views) -> None:
    for image in np.flatnonzero(~views.has_pixels):
        for row in range(views.starts[image], views.starts[image + 1]):
            left, top, right, bottom = (views.boxes[row] * SIDE).clip(0, SIDE - 0.5)
            shade = 100 + views.labels[row] * 67 % 156
            views.thumbnails[image, int(top) : int(bottom) + 1, int(left) : int(right) + 1] = shade
