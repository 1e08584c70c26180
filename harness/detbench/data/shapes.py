"""Compute the axis-aligned bounding boxes of polygons, rotated shapes and masks.

Every function returns (left, top, width, height). Angles are in degrees, clockwise on the screen.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from detbench.data.records import Box


def box_around(coordinates: Sequence[float]) -> Box:
    """Return the bounding box of points that are given as a flat list: x, y, x, y and so on."""
    if not coordinates or len(coordinates) % 2:
        raise ValueError(f"{len(coordinates)} coordinates do not make points")
    xs = coordinates[::2]
    ys = coordinates[1::2]
    return box_of_corners(min(xs), min(ys), max(xs), max(ys))


def box_of_corners(left: float, top: float, right: float, bottom: float) -> Box:
    return left, top, right - left, bottom - top


def box_of_centre(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, width, height


def box_of_rotated(box: Sequence[float], degrees: float, about_corner: bool = False) -> Box:
    """Return the bounding box of an xywh rectangle after rotating it about its centre.

    With `about_corner`, the pivot is the rectangle's top left corner instead.
    """
    left, top, width, height = box
    if not degrees:
        return left, top, width, height
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    dx, dy = width / 2, height / 2  # the centre's offset from the top left corner
    if about_corner:
        dx, dy = dx * cos - dy * sin, dx * sin + dy * cos
    size = abs(width * cos) + abs(height * sin), abs(width * sin) + abs(height * cos)
    return box_of_centre(left + dx, top + dy, *size)


def box_of_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Box:
    """Return the bounding box of an ellipse that is rotated about its centre (x, y)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width = 2 * math.hypot(radius_x * cos, radius_y * sin)
    height = 2 * math.hypot(radius_x * sin, radius_y * cos)
    return box_of_centre(x, y, width, height)


def box_of_mask(segmentation: msgspec.Raw) -> Box:
    """Return the bounding box of a COCO segmentation, which is polygons or a run-length encoding.

    A `ValueError` carries the end of a sentence about the record that has the segmentation.
    """
    from pycocotools import mask

    shape: Any = msgspec.json.decode(segmentation) if segmentation else None
    if not shape:
        raise ValueError("has no bbox, nor a segmentation to take one from")
    try:
        if isinstance(shape, list):
            return box_around([float(value) for outline in shape for value in outline])
        if isinstance(shape["counts"], list):
            shape = mask.frPyObjects(shape, *shape["size"])
        left, top, width, height = mask.toBbox(shape).tolist()
    except (TypeError, KeyError, ValueError, OverflowError):
        raise ValueError("has no bbox, and its segmentation is malformed") from None
    return left, top, width, height
