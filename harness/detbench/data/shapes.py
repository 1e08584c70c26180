"""The upright box of a shape that is not one. Angles are in degrees, clockwise on the screen."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from detbench.data.records import Box


def box_around(coordinates: Sequence[float]) -> Box:
    """The box of points given as x, y, x, y and so on."""
    if not coordinates or len(coordinates) % 2:
        raise ValueError(f"{len(coordinates)} coordinates do not make points")
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def box_of_corners(left: float, top: float, right: float, bottom: float) -> Box:
    return left, top, right - left, bottom - top


def box_of_centre(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, width, height


def turned_box(box: Sequence[float], degrees: float, about_corner: bool = False) -> Box:
    """The box of a rectangle that is turned about its centre, or its top left corner."""
    left, top, width, height = box
    if not degrees:
        return left, top, width, height
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = width / 2, height / 2
    if about_corner:
        across, down = across * cos - down * sin, across * sin + down * cos
    sides = abs(width * cos) + abs(height * sin), abs(width * sin) + abs(height * cos)
    return box_of_centre(left + across, top + down, *sides)


def turned_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width = 2 * math.hypot(radius_x * cos, radius_y * sin)
    return box_of_centre(x, y, width, 2 * math.hypot(radius_x * sin, radius_y * cos))


def box_of_mask(segmentation: msgspec.Raw) -> Box:
    """The box of a COCO segmentation: polygons, or a run-length code."""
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
