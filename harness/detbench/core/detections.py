"""The boxes detected in one image, and the mapping between image pixels and network pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints, to_numpy
from detbench.core.errors import DetbenchError

# In pixels. Set by judgement: an area could overflow from far larger values.
MAX_COORDINATE = 1e9


@dataclass(eq=False, slots=True, init=False)
class Detections:
    """One image's boxes, as equally long columns that are indexed together like an array.

    The constructor takes lists, arrays or tensors. Boxes and scores stay float32 if both are given
    as float32, and are float64 otherwise.
    """

    xyxy: Floats
    """(n, 4) corners in pixels."""
    scores: Floats
    labels: Ints
    """Positions in the detector's `class_names`."""
    masks: Bools | None
    """(n, height, width) at the image's size, from detectors that segment."""

    def __init__(self, xyxy: Any, scores: Any, labels: Any, masks: Any = None) -> None:
        """Check the columns' shapes and types, and store them as contiguous NumPy arrays."""
        xyxy = to_numpy(xyxy)
        scores = to_numpy(scores)
        labels = to_numpy(labels)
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
    ) -> Self:
        """Wrap well-formed columns without checking or copying them, for code that is timed."""
        detections = object.__new__(cls)
        detections.xyxy = xyxy
        detections.scores = scores
        detections.labels = labels
        detections.masks = masks
        return detections

    @classmethod
    def empty(cls) -> Detections:
        """Return detections with no boxes."""
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), [])

    @classmethod
    def concatenate(cls, parts: Sequence[Detections]) -> Detections:
        """Return a copy of the boxes of all the parts, without their masks."""
        # Empty parts are left out, because they may be float64 and would widen float32 boxes.
        parts = [part for part in parts if len(part)] or [cls.empty()]
        names = ("xyxy", "scores", "labels")
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> Self:
        if isinstance(rows, int | np.integer):
            rows = [rows]
        masks = None if self.masks is None else self.masks[rows]
        return self.unchecked(self.xyxy[rows], self.scores[rows], self.labels[rows], masks)

    def fault(self, class_count: int, image_shape: tuple[int, ...] = ()) -> str | None:
        """Return why these boxes cannot be scored, or `None` if they can.

        If `image_shape` (height, width) is given, any masks must have that shape.
        """
        mask_shape = self.masks.shape[1:] if self.masks is not None and len(self) else image_shape
        if image_shape and mask_shape != image_shape:
            return f"the masks have the shape {mask_shape}, not the image's {image_shape}"
        if not (np.isfinite(self.xyxy).all() and np.isfinite(self.scores).all()):
            return "a box or score is NaN or infinite"
        if np.abs(self.xyxy).max(initial=0) > MAX_COORDINATE:
            return f"a box has the coordinate {np.abs(self.xyxy).max():g}, far outside any image"
        bad_labels = self.labels[(self.labels < 0) | (self.labels >= class_count)]
        if len(bad_labels):
            return f"label {bad_labels[0]} is out of range for {class_count} class names"
        if (self.xyxy[:, 2:] < self.xyxy[:, :2]).any():
            return "a box has x2 < x1 or y2 < y1"
        return None


class Transform(NamedTuple):
    """How an image was placed in the network's input: `network = image * scale + pad`.

    `width` and `height` are those of the original image, in pixels.
    """

    width: float
    height: float
    scale_x: float = 1.0
    scale_y: float = 1.0
    pad_x: float = 0.0
    pad_y: float = 0.0
    clip: bool = False
    """Whether final boxes are clipped to the image, as some models' own libraries do."""

    def to_network(self, xyxy: Floats) -> Floats:
        """Convert (n, 4) xyxy boxes from image pixels to network pixels."""
        moved: Floats = xyxy * ((self.scale_x, self.scale_y) * 2) + (self.pad_x, self.pad_y) * 2
        return moved

    def to_image(self, xyxy: Floats) -> Floats:
        """Convert (n, 4) xyxy boxes from network pixels to image pixels."""
        return restore_boxes(xyxy, np.array([self], xyxy.dtype))


def restore_boxes(xyxy: Floats, transforms: Floats) -> Floats:
    """Convert (n, 4) xyxy boxes from network pixels to image pixels.

    Each row of `transforms` holds the seven fields of a `Transform`. Its shape is (1, 7) for boxes
    of one image, or (n, 7) to give each box its own transform.
    """
    size = transforms[:, None, 0:2]
    scale = transforms[:, None, 2:4]
    pad = transforms[:, None, 4:6]
    corners = (xyxy.reshape(-1, 2, 2) - pad) / scale
    clip = transforms[:, None, 6:] != 0
    if clip.any():
        corners = np.where(clip, np.minimum(np.maximum(corners, 0), size), corners)
    restored: Floats = corners.reshape(-1, 4)
    return restored
