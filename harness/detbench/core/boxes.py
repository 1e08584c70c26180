"""Box formats and overlaps. Boxes are (..., 4); overlaps broadcast over the leading axes.

Every function takes NumPy arrays or torch tensors, so a loss can differentiate through it.
"""

import math
import sys
from typing import Any

import numpy as np

TINY = 1e-12
LAYOUTS = {
    "corners": "two corners",
    "xywh": "a corner and a size",
    "centres": "a centre and a size",
    "yxyx": "two corners with y before x",
}


def namespace_of(values: Any) -> Any:
    """The library that owns `values`: torch for a tensor, otherwise NumPy."""
    return sys.modules["torch"] if hasattr(values, "detach") else np


def _join(first: Any, second: Any) -> Any:
    return namespace_of(first).concatenate([first, second], -1)


def _as_array(boxes: Any) -> Any:
    return boxes if hasattr(boxes, "shape") else np.asarray(boxes, np.float64)


def xywh_to_xyxy(boxes: Any) -> Any:
    """Top-left corner and size to two corners."""
    boxes = _as_array(boxes)
    return _join(boxes[..., :2], boxes[..., :2] + boxes[..., 2:])


def xyxy_to_xywh(boxes: Any) -> Any:
    """Two corners to top-left corner and size."""
    boxes = _as_array(boxes)
    return _join(boxes[..., :2], boxes[..., 2:] - boxes[..., :2])


def cxcywh_to_xyxy(boxes: Any) -> Any:
    """Centre and size to two corners."""
    boxes = _as_array(boxes)
    half = boxes[..., 2:] / 2
    return _join(boxes[..., :2] - half, boxes[..., :2] + half)


def xyxy_to_cxcywh(boxes: Any) -> Any:
    """Two corners to centre and size."""
    boxes = _as_array(boxes)
    return _join((boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2])


def to_xywh(boxes: Any, layout: str) -> Any:
    """From one of `LAYOUTS` to top-left corner and size. A size that is given stays exact."""
    if layout == "centres":
        return _join(boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., 2:])
    if layout == "xywh":
        return boxes
    return xyxy_to_xywh(boxes[..., [1, 0, 3, 2]] if layout == "yxyx" else boxes)


def _area(size: Any) -> Any:
    return size[..., 0] * size[..., 1]


def _overlap(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """IoU, union and the size of the smallest box around both."""
    xp = namespace_of(a)
    shared = xp.minimum(a[..., 2:], b[..., 2:]) - xp.maximum(a[..., :2], b[..., :2])
    hull = xp.maximum(a[..., 2:], b[..., 2:]) - xp.minimum(a[..., :2], b[..., :2])
    intersection = _area(shared.clip(min=0))
    union = _area(a[..., 2:] - a[..., :2]) + _area(b[..., 2:] - b[..., :2]) - intersection
    return intersection / union.clip(min=TINY), union, hull


def iou(a: Any, b: Any) -> Any:
    """Intersection over union of xyxy boxes; 0 for empty ones. All pairs: `iou(a[:, None], b)`."""
    return _overlap(_as_array(a), _as_array(b))[0]


def giou(a: Any, b: Any) -> Any:
    """IoU less the share of the enclosing box that neither covers (Rezatofighi et al. 2019)."""
    plain, union, hull = _overlap(_as_array(a), _as_array(b))
    return plain - (_area(hull) - union) / _area(hull).clip(min=TINY)


def diou(a: Any, b: Any) -> Any:
    """IoU less the squared distance of the centres over the enclosing diagonal (Zheng et al.)."""
    a, b = _as_array(a), _as_array(b)
    plain, _, hull = _overlap(a, b)
    apart = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    return plain - (apart**2).sum(-1) / (hull**2).sum(-1).clip(min=TINY)


def ciou(a: Any, b: Any) -> Any:
    """DIoU less a penalty for differing aspect ratios (Zheng et al. 2020)."""
    a, b = _as_array(a), _as_array(b)
    xp = namespace_of(a)
    angle_a, angle_b = (
        xp.arctan2(box[..., 2] - box[..., 0], box[..., 3] - box[..., 1]) for box in (a, b)
    )
    mismatch = (2 / math.pi * (angle_a - angle_b)) ** 2
    weight = mismatch / (1 - iou(a, b) + mismatch).clip(min=TINY)
    if xp is not np:
        weight = weight.detach()  # the paper treats it as a constant
    return diou(a, b) - weight * mismatch
