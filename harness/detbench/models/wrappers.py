"""Any detector, run on overlapping tiles and on the whole image."""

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
from detbench.suppression.suppressor import without_twins
from detbench.suppression.tiles import merge_views

OVERLAP = 0.2  # of a tile, at least
SMALLEST_TILE, MOST_TILES = 64, 2500
LARGEST_WHOLE = 4096  # pixels a side; a detector may copy its image several times, as floats
STRIP = 64  # rows of the shrunken image


def views_of(width: int, height: int, tile: int) -> Floats:
    """Corners: of the whole image, and then of its tiles, which are evenly spread."""

    def spans(length: int) -> list[tuple[int, int]]:
        count = 1 + max(0, math.ceil((length - tile) / (tile * (1 - OVERLAP))))
        starts = np.linspace(0, max(0, length - tile), count).round().astype(int).tolist()
        return [(start, min(start + tile, length)) for start in starts]

    tiles = [(x, y, right, bottom) for y, bottom in spans(height) for x, right in spans(width)]
    return np.array([(0, 0, width, height), *(tiles if len(tiles) > 1 else ())], float)


def require_sane_tile(tile: int, width: int, height: int) -> None:
    """Given the largest image."""
    if tile < SMALLEST_TILE:
        raise DetbenchError(f"--tile {tile}: a tile has at least {SMALLEST_TILE} pixels a side")
    if tile >= max(width, height):
        raise DetbenchError(f"--tile {tile}: no image is larger; the largest is {width}x{height}")
    if (count := len(views_of(width, height, tile)) - 1) > MOST_TILES:
        raise DetbenchError(
            f"--tile {tile}: cuts {width}x{height} into {count:,}; the limit is {MOST_TILES:,}"
        )


class TiledDetector(Detector):
    """Only `batch` tiles are held at a time. Masks are left out."""

    def __init__(self, detector: Detector, tile: int, batch: int) -> None:
        require_sane_tile(tile, tile + 1, 1)
        self.detector, self.tile, self._batch = detector, tile, batch
        self.class_names, self.parameters = detector.class_names, detector.parameters
        self.input_size, self.notes = detector.input_size, detector.notes
        self._groups = np.unique(list(self.class_names), return_inverse=True)[1]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("detector"), name)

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
        for start in range(0, len(images), self._batch):
            copies = [image.copy() for image in images[start : start + self._batch]]
            found = self.detector.predict(copies)
            require_detections(found, copies)
            for boxes in found:
                if fault := boxes.fault(len(self.class_names)):
                    raise DetbenchError(f"In a tile, {fault}. Try `detbench plugin check`.")
                yield Detections.concatenate([boxes])  # a copy


def _shrunk(image: Pixels) -> tuple[Pixels, int]:
    factor = -(-max(image.shape[:2]) // LARGEST_WHOLE)
    if factor == 1:
        return image, 1
    strips = (image[top : top + STRIP * factor] for top in range(0, len(image), STRIP * factor))
    return np.vstack([np.asarray(Image.fromarray(s).reduce(factor)) for s in strips]), factor


class MergedDetector(Detector):
    """Names each label after its group, and gives one box where a group's classes gave several."""

    def __init__(self, detector: Detector, class_map: ClassMap) -> None:
        self.detector, self.parameters = detector, detector.parameters
        self.input_size, self.notes = detector.input_size, detector.notes
        self.class_names = merged_names(detector.class_names, class_map)
        self._merged = merged_labels(detector.class_names, class_map)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("detector"), name)

    def predict(self, images: Sequence[Pixels]) -> list[Detections]:
        found = self.detector.predict(images)
        if self._merged is None or isinstance(self.detector, StagedDetector):  # done in its NMS
            return found
        require_detections(found, images)
        classes = len(self.class_names)
        return [b if b.fault(classes) else without_twins(b, self._merged) for b in found]

    def count_flops(self, image: Pixels) -> int | None:
        return self.detector.count_flops(image)
