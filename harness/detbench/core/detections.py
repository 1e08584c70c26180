"""The boxes found in one image, and the way from network pixels back to the image's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints, to_numpy
from detbench.core.errors import DetbenchError

MAX_COORDINATE = 1e9  # pixels; an area could overflow from far larger ones


@dataclass(eq=False, slots=True, init=False)
class Detections:
    """Equal-length columns, indexed together like an array.

    Takes lists, arrays or tensors. Boxes and scores stay float32 if both come that way, and are
    float64 otherwise.
    """

    xyxy: Floats
    """(n, 4) corners in pixels."""
    scores: Floats
    labels: Ints
    """Positions in the detector's `class_names`."""
    masks: Bools | None
    """(n, height, width) at the image's size, from detectors that segment."""

    def __init__(self, xyxy: Any, scores: Any, labels: Any, masks: Any = None) -> None:
        xyxy, scores, labels = to_numpy(xyxy), to_numpy(scores), to_numpy(labels)
        if xyxy.size == 0:
            xyxy = xyxy.reshape(0, 4)
        if scores.ndim != 1 or xyxy.shape != (len(scores), 4) or labels.shape != scores.shape:
            raise DetbenchError(
                "Detections needs xyxy (n, 4), scores (n,) and labels (n,), "
                f"not {xyxy.shape}, {scores.shape} and {labels.shape}"
            )
        if labels.dtype.kind not in "iu" and (labels.dtype.kind != "f" or (labels % 1 != 0).any()):
            raise DetbenchError("Detections needs whole numbers as labels")
        precision = np.float32 if xyxy.dtype == scores.dtype == np.float32 else np.float64
        self.xyxy = np.ascontiguousarray(xyxy, precision)
        self.scores = np.ascontiguousarray(scores, precision)
        self.labels = np.ascontiguousarray(labels, np.int64)
        self.masks = None if masks is None else to_numpy(masks)
        if self.masks is not None and (self.masks.dtype != bool or len(self.masks) != len(scores)):
            raise DetbenchError("Detections needs one boolean mask per box")

    @classmethod
    def unchecked(
        cls, xyxy: Floats, scores: Floats, labels: Ints, masks: Bools | None = None
    ) -> Detections:
        """Wrap columns that are known to be well formed; for the timed path."""
        made = object.__new__(cls)
        made.xyxy, made.scores, made.labels, made.masks = xyxy, scores, labels, masks
        return made

    @classmethod
    def empty(cls) -> Detections:
        """No boxes."""
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), [])

    @classmethod
    def concatenate(cls, parts: Sequence[Detections]) -> Detections:
        """A copy of all the boxes, without masks."""
        parts = [part for part in parts if len(part)] or [cls.empty()]  # those may be float64
        names = ("xyxy", "scores", "labels")
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> Detections:
        if isinstance(rows, int | np.integer):
            rows = [rows]
        masks = None if self.masks is None else self.masks[rows]
        return self.unchecked(self.xyxy[rows], self.scores[rows], self.labels[rows], masks)

    def fault(self, class_count: int, image_shape: tuple[int, ...] = ()) -> str | None:
        """Say why these boxes cannot be scored, if so. `image_shape` is height and width."""
        mask_shape = self.masks.shape[1:] if self.masks is not None and len(self) else image_shape
        if image_shape and mask_shape != image_shape:
            return f"the masks have the shape {mask_shape}, not the image's {image_shape}"
        if not (np.isfinite(self.xyxy).all() and np.isfinite(self.scores).all()):
            return "a box or score is NaN or infinite"
        if np.abs(self.xyxy).max(initial=0) > MAX_COORDINATE:
            return f"a box has the coordinate {np.abs(self.xyxy).max():g}, far outside any image"
        strays = self.labels[(self.labels < 0) | (self.labels >= class_count)]
        if len(strays):
            return f"label {strays[0]} is out of range for {class_count} class names"
        if (self.xyxy[:, 2:] < self.xyxy[:, :2]).any():
            return "a box has x2 < x1 or y2 < y1"
        return None


class Transform(NamedTuple):
    """How an image was placed in the network's input: `network = image * scale + pad`."""

    width: float
    height: float
    scale_x: float = 1.0
    scale_y: float = 1.0
    pad_x: float = 0.0
    pad_y: float = 0.0
    clip: bool = False
    """Whether the vendor clips final boxes to the image."""

    def to_network(self, xyxy: Floats) -> Floats:
        """Image pixels to network pixels."""
        moved: Floats = xyxy * ((self.scale_x, self.scale_y) * 2) + (self.pad_x, self.pad_y) * 2
        return moved

    def to_photo(self, xyxy: Floats) -> Floats:
        """Network pixels to image pixels."""
        return restore_boxes(xyxy, np.array([self], xyxy.dtype))


def restore_boxes(xyxy: Floats, transforms: Floats) -> Floats:
    """`Transform.to_photo` for one row of transform fields, or one per box."""
    size, scale, pad = (transforms[:, None, column : column + 2] for column in (0, 2, 4))
    corners = (xyxy.reshape(-1, 2, 2) - pad) / scale
    clip = transforms[:, None, 6:] != 0
    if clip.any():
        corners = np.where(clip, np.minimum(np.maximum(corners, 0), size), corners)
    restored: Floats = corners.reshape(-1, 4)
    return restored
