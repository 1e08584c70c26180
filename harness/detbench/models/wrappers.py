"""Detectors that wrap another detector: one runs it on tiles, and one merges its classes.

Tiling is sliced inference, as in SAHI, and helps with small objects in large images. A view is
either the whole image or one tile.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from detbench.core.arrays import Floats, Pixels
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError
from detbench.data.classes import ClassMap, merged_labels, merged_names
from detbench.models.detector import Detector, StagedDetector, require_detections, require_pixels
from detbench.suppression.suppressor import drop_merged_duplicates
from detbench.suppression.tiles import merge_views

# These values are set by judgement, not measured.
OVERLAP = 0.2  # the least overlap between neighbours, as a fraction of a tile's side
MIN_TILE_PX = 64  # the smallest side that --tile accepts
MAX_TILES = 2500  # the most tiles that one image may be cut into
MAX_WHOLE_SIDE_PX = 4096  # larger views are shrunk, as a detector may copy them as floats
STRIP_HEIGHT_PX = 64  # how many rows of the shrunken image `_shrunk` makes at a time


def views_of(width: int, height: int, tile: int) -> Floats:
    """Return the views of an image as (n, 4) xyxy corners: the whole image, and then its tiles.

    The tiles are `tile` pixels a side and evenly spread, row by row. An image that fits in one tile
    has only the whole view.
    """

    def spans(length: int) -> list[tuple[int, int]]:
        """Return the start and end of each tile along one side."""
        count = 1 + max(0, math.ceil((length - tile) / (tile * (1 - OVERLAP))))
        starts = np.linspace(0, max(0, length - tile), count).round().astype(int).tolist()
        return [(start, min(start + tile, length)) for start in starts]

    tiles = [(x, y, right, bottom) for y, bottom in spans(height) for x, right in spans(width)]
    return np.array([(0, 0, width, height), *(tiles if len(tiles) > 1 else ())], float)


def require_sane_tile(tile: int, width: int, height: int) -> None:
    """Refuse a tile size that is too small or too large for the largest image, of this size."""
    if tile < MIN_TILE_PX:
        raise DetbenchError(f"--tile {tile}: a tile has at least {MIN_TILE_PX} pixels a side")
    if tile >= max(width, height):
        raise DetbenchError(f"--tile {tile}: no image is larger; the largest is {width}x{height}")
    if (count := len(views_of(width, height, tile)) - 1) > MAX_TILES:
        raise DetbenchError(
            f"--tile {tile}: cuts {width}x{height} into {count:,} tiles; the limit is {MAX_TILES:,}"
        )


class _Wrapper(Detector):
    """A detector that passes any attribute that it lacks on to the detector inside it."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        # `Detector` has defaults for these, so `__getattr__` would never be asked for them.
        self.parameters = detector.parameters
        self.input_size = detector.input_size
        self.notes = detector.notes

    def __getattr__(self, name: str) -> Any:
        # Going through `vars` avoids endless recursion before `detector` is set, as in a copy.
        return getattr(vars(self).get("detector"), name)


class TiledDetector(_Wrapper):
    """Runs a detector on the whole image and on overlapping tiles, and merges the boxes.

    Only `batch` tiles are copied at a time, to limit memory. Masks are dropped.
    """

    def __init__(self, detector: Detector, tile: int, batch: int) -> None:
        require_sane_tile(tile, tile + 1, 1)  # No image is known yet, so check only the minimum.
        super().__init__(detector)
        self.tile = tile
        self._batch = batch
        self.class_names = detector.class_names
        # Labels that have the same name count as one class when the views are merged.
        self._groups = np.unique(list(self.class_names), return_inverse=True)[1]

    def predict(self, images: Sequence[Pixels]) -> list[Detections]:
        require_pixels(images)
        shrunk = [_shrunk(image) for image in images]
        wholes = self._in_batches([small for small, _ in shrunk])
        found = []
        for image, whole, (_, factor) in zip(images, wholes, shrunk, strict=True):
            whole = Detections(whole.xyxy * factor, whole.scores, whole.labels)
            views = views_of(image.shape[1], image.shape[0], self.tile)
            tiles = [image[y:bottom, x:right] for x, y, right, bottom in views[1:].astype(int)]
            parts = [whole, *self._in_batches(tiles)]
            found.append(merge_views(parts, views, self._groups) if tiles else whole)
        return found

    def _in_batches(self, images: Sequence[Pixels]) -> Iterator[Detections]:
        """Yield the checked boxes of each image, in that image's own pixels."""
        for start in range(0, len(images), self._batch):
            copies = [image.copy() for image in images[start : start + self._batch]]
            found = self.detector.predict(copies)
            require_detections(found, copies)
            for boxes in found:
                if fault := boxes.fault(len(self.class_names)):
                    raise DetbenchError(f"In a tile, {fault}. Try `detbench plugin check`.")
                # This copies the boxes, in case the detector reuses its arrays.
                yield Detections.concatenate([boxes])


def _shrunk(image: Pixels) -> tuple[Pixels, int]:
    """Shrink an image to at most `MAX_WHOLE_SIDE_PX` a side. Return it and the integer divisor.

    It works in horizontal strips, so that a huge image is never copied whole.
    """
    factor = math.ceil(max(image.shape[:2]) / MAX_WHOLE_SIDE_PX)
    if factor == 1:
        return image, 1
    strips = (
        image[top : top + STRIP_HEIGHT_PX * factor]
        for top in range(0, len(image), STRIP_HEIGHT_PX * factor)
    )
    reduced = [np.asarray(Image.fromarray(strip).reduce(factor)) for strip in strips]
    return np.vstack(reduced), factor


class MergedDetector(_Wrapper):
    """Applies a class map, which lets one group name stand for several classes.

    Each label takes its group's name. Where several classes of one group gave a box for the same
    object, only the best box is kept.
    """

    def __init__(self, detector: Detector, class_map: ClassMap) -> None:
        super().__init__(detector)
        self.class_names = merged_names(detector.class_names, class_map)
        self._merged = merged_labels(detector.class_names, class_map)

    def predict(self, images: Sequence[Pixels]) -> list[Detections]:
        found = self.detector.predict(images)
        # A staged detector has merged the classes in its NMS already.
        if self._merged is None or isinstance(self.detector, StagedDetector):
            return found
        require_detections(found, images)
        classes = len(self.class_names)
        # Faulty boxes pass unchanged, so that the caller can report the fault.
        return [
            boxes if boxes.fault(classes) else drop_merged_duplicates(boxes, self._merged)
            for boxes in found
        ]

    def count_flops(self, image: Pixels) -> int | None:
        return self.detector.count_flops(image)
