"""Convert between box formats, and measure overlap.

Boxes have the shape (..., 4), and overlaps broadcast over the leading axes. Every function takes
NumPy arrays or torch tensors, so a loss can differentiate through it.
"""

import math
import sys
from typing import Any

import numpy as np

# Set by judgement: the smallest denominator, so that empty boxes do not divide by zero.
TINY = 1e-12
# The box formats that a file may use, each with its description for messages.
LAYOUTS = {
    "corners": "two corners",
    "xywh": "a corner and a size",
    "centres": "a centre and a size",
    "yxyx": "two corners with y before x",
}


def namespace_of(values: Any) -> Any:
    """Return the module that `values` belongs to: torch for a tensor, otherwise NumPy."""
    return sys.modules["torch"] if hasattr(values, "detach") else np


def _join(first: Any, second: Any) -> Any:
    return namespace_of(first).concatenate([first, second], -1)


def _as_array(boxes: Any) -> Any:
    return boxes if hasattr(boxes, "shape") else np.asarray(boxes, np.float64)


def xywh_to_xyxy(boxes: Any) -> Any:
    """Convert (left, top, width, height) to (left, top, right, bottom)."""
    boxes = _as_array(boxes)
    return _join(boxes[..., :2], boxes[..., :2] + boxes[..., 2:])


def xyxy_to_xywh(boxes: Any) -> Any:
    """Convert (left, top, right, bottom) to (left, top, width, height)."""
    boxes = _as_array(boxes)
    return _join(boxes[..., :2], boxes[..., 2:] - boxes[..., :2])


def cxcywh_to_xyxy(boxes: Any) -> Any:
    """Convert (centre x, centre y, width, height) to (left, top, right, bottom)."""
    boxes = _as_array(boxes)
    half = boxes[..., 2:] / 2
    return _join(boxes[..., :2] - half, boxes[..., :2] + half)


def xyxy_to_cxcywh(boxes: Any) -> Any:
    """Convert (left, top, right, bottom) to (centre x, centre y, width, height)."""
    boxes = _as_array(boxes)
    return _join((boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2])


def to_xywh(boxes: Any, layout: str) -> Any:
    """Convert boxes in one of `LAYOUTS` to (left, top, width, height).

    If the layout gives a width and a height, they are copied exactly.
    """
    if layout == "centres":
        return _join(boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., 2:])
    if layout == "xywh":
        return boxes
    return xyxy_to_xywh(boxes[..., [1, 0, 3, 2]] if layout == "yxyx" else boxes)


def _area(size: Any) -> Any:
    return size[..., 0] * size[..., 1]


def _overlap(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """Return the IoU, the union's area, and the (width, height) of the smallest enclosing box."""
    xp = namespace_of(a)
    intersection_size = xp.minimum(a[..., 2:], b[..., 2:]) - xp.maximum(a[..., :2], b[..., :2])
    enclosing_size = xp.maximum(a[..., 2:], b[..., 2:]) - xp.minimum(a[..., :2], b[..., :2])
    intersection = _area(intersection_size.clip(min=0))
    union = _area(a[..., 2:] - a[..., :2]) + _area(b[..., 2:] - b[..., :2]) - intersection
    return intersection / union.clip(min=TINY), union, enclosing_size


def iou(a: Any, b: Any) -> Any:
    """Return the intersection over union of xyxy boxes, which is 0 for empty boxes.

    For every pair of n and m boxes, as an (n, m) array, call `iou(a[:, None], b)`.
    """
    return _overlap(_as_array(a), _as_array(b))[0]


def giou(a: Any, b: Any) -> Any:
    """Return the generalised IoU of xyxy boxes (Rezatofighi et al. 2019).

    It is the IoU minus the share of the enclosing box that neither box covers.
    """
    plain_iou, union, enclosing_size = _overlap(_as_array(a), _as_array(b))
    return plain_iou - (_area(enclosing_size) - union) / _area(enclosing_size).clip(min=TINY)


def diou(a: Any, b: Any) -> Any:
    """Return the distance IoU of xyxy boxes (Zheng et al. 2020).

    It is the IoU minus the squared distance between the centres, divided by the squared diagonal of
    the enclosing box.
    """
    a = _as_array(a)
    b = _as_array(b)
    plain_iou, _, enclosing_size = _overlap(a, b)
    centre_offset = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    return plain_iou - (centre_offset**2).sum(-1) / (enclosing_size**2).sum(-1).clip(min=TINY)


def ciou(a: Any, b: Any) -> Any:
    """Return the complete IoU of xyxy boxes (Zheng et al. 2020).

    It is the DIoU minus a penalty for different aspect ratios.
    """
    a = _as_array(a)
    b = _as_array(b)
    xp = namespace_of(a)
    # Each box's aspect ratio as an angle: arctan(width / height).
    angle_a, angle_b = (
        xp.arctan2(box[..., 2] - box[..., 0], box[..., 3] - box[..., 1]) for box in (a, b)
    )
    mismatch = (2 / math.pi * (angle_a - angle_b)) ** 2
    weight = mismatch / (1 - iou(a, b) + mismatch).clip(min=TINY)
    if xp is not np:
        weight = weight.detach()  # the paper treats it as a constant
    return diou(a, b) - weight * mismatch
