"""Turn images into a graph's input tensors, as the model card describes.

The "canvas" is the batch of resized and padded images, before they are normalised. `place` works
out where each image goes on it, `draw` paints it, and `as_input` converts it for the graph.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import detbench
from detbench.models.card import ExtraInput, ImageInput, Resize

FIXED_POINT_ONE = 2048  # OpenCV's integer interpolation weights have 11 fractional bits


class Placed(NamedTuple):
    """Where some images go on their canvas."""

    canvas: tuple[int, int]
    """The height and width of the canvas."""
    spans: list[tuple[int, int, int, int]]
    """The top, left, height and width of each resized image on it."""
    transforms: list[detbench.Transform]


def resized_shape(rule: Resize, height: int, width: int) -> tuple[int, int]:
    """Return the height and width to which a rule scales an image, before any padding."""
    if rule.mode != "fit":
        return (rule.height, rule.width) if rule.mode == "stretch" else (height, width)
    short, long = sorted((height, width))
    if rule.rounding == "detr":  # these are transformers' own steps, so that rounding agrees
        exact = min(rule.shorter or rule.width, rule.width * short / long)
        sides = max(1, round(exact)), long if round(exact) == short else int(exact * long / short)
        return sides if height <= width else sides[::-1]
    scale = min(rule.height / height, rule.width / width, (rule.shorter or math.inf) / short)
    to_int: Any = {"nearest": round, "down": math.floor, "up": math.ceil}[rule.rounding]
    rows, columns = to_int(height * scale), to_int(width * scale)
    return max(1, min(rows, rule.height)), max(1, min(columns, rule.width))


def place(rule: Resize, images: Sequence[detbench.Pixels], clip: bool) -> Placed:
    """Lay out a batch. With `clip`, the transforms keep restored boxes inside their image."""
    shapes = [resized_shape(rule, *image.shape[:2]) for image in images]
    rows, columns = rule.height, rule.width
    if step := rule.multiple:
        largest = (max(sides) + rule.spare for sides in zip(*shapes, strict=True))
        rows, columns = (-(-side // step) * step for side in largest)
    placed = Placed((rows, columns), [], [])
    for image, (height, width) in zip(images, shapes, strict=True):
        top, left = ((rows - height) // 2, (columns - width) // 2) if rule.centred else (0, 0)
        scales = width / image.shape[1], height / image.shape[0]
        placed.spans.append((top, left, height, width))
        size = image.shape[1], image.shape[0]
        placed.transforms.append(detbench.Transform(*size, *scales, left, top, clip))
    return placed


def draw(rule: Resize, images: Sequence[detbench.Pixels], placed: Placed) -> Any:
    """Resize and pad the images into a canvas of shape (images, height, width, 3).

    Its values run from 0 to 255. They are uint8, or float32 if the interpolation is `float`.
    """
    dtype = np.float32 if rule.interpolation == "float" else np.uint8
    if len(images) == 1 and placed.spans[0][2:] == placed.canvas == images[0].shape[:2]:
        return np.ascontiguousarray(images[0], dtype)[None]
    rows, columns = placed.canvas
    canvas = np.empty((len(images), rows, columns, 3), dtype)
    padding_row = np.tile(np.array(rule.padding, dtype), (columns, 1))
    for frame, image, (top, left, height, width) in zip(canvas, images, placed.spans, strict=True):
        frame[:top] = frame[top + height :] = padding_row
        band = frame[top : top + height]
        band[:, :left] = padding_row[:left]
        band[:, left + width :] = padding_row[left + width :]
        _resize_into(band, left, width, image, rule.interpolation)
    return canvas


def _resize_into(band: Any, left: int, width: int, image: Any, interpolation: str) -> None:
    """Resize an image into `width` columns of some rows of the canvas, starting at `left`."""
    height = len(band)
    if image.shape[:2] == (height, width):
        band[:, left : left + width] = image
    elif interpolation in ("antialias", "bicubic"):
        from PIL import Image

        kind = Image.Resampling.BICUBIC if interpolation == "bicubic" else Image.Resampling.BILINEAR
        band[:, left : left + width] = Image.fromarray(image).resize((width, height), kind)
    else:
        from detbench_plugins.portable import kernels

        is_fixed_point = interpolation == "opencv"
        source = np.ascontiguousarray(image).reshape(len(image), -1)
        down = _taps(len(image), height, is_fixed_point, is_horizontal=False)
        across = _taps(image.shape[1], width, is_fixed_point, is_horizontal=True)
        kernels.bilinear(source, *down, *across, band.reshape(height, -1), 3 * left)


@lru_cache(64)
def _taps(length: int, resized: int, is_fixed_point: bool, is_horizontal: bool) -> tuple[Any, Any]:
    """Return the two source pixels that each resized pixel blends along an axis, and their weights.

    Both arrays have the shape (resized, 2). Fixed-point weights match OpenCV, and floats match
    torch.
    """
    centres: Any = (np.arange(resized) + 0.5).astype(np.float64 if is_fixed_point else np.float32)
    places = (centres * (length / resized) - 0.5).astype(np.float32)
    # OpenCV does not clamp vertical positions. It blends an edge row with itself instead.
    if is_horizontal or not is_fixed_point:
        places = places.clip(0, length - 1)
    below = np.floor(places)
    weights = np.stack([1 - (places - below), places - below], 1)
    sources = np.stack([below, below + 1], 1).clip(0, length - 1).astype(np.uint32)
    return sources, np.rint(weights * FIXED_POINT_ONE).astype(
        np.int32
    ) if is_fixed_point else weights


def as_input(port: ImageInput, canvas: Any) -> Any:
    """Convert a canvas to the axis order, channel order, normalisation and type of an input."""
    if port == ImageInput(name=port.name, dtype=port.dtype) and canvas.dtype == port.dtype:
        return canvas
    from detbench_plugins.portable import kernels

    table = _value_table(port)
    if port.channels == "grey":
        canvas = _to_grey(canvas)
    planes = np.empty((len(canvas), canvas.shape[3], *canvas.shape[1:3]), table.dtype)
    bits = f"u{table.itemsize}"  # numba has no float16
    kernels.look_up(canvas, table.view(bits), port.channels == "bgr", planes.view(bits))
    if port.axes == "NHWC":
        return np.ascontiguousarray(planes.transpose(0, 2, 3, 1))
    return planes[0] if port.axes == "CHW" else planes


def _to_grey(canvas: Any) -> Any:
    """Convert (images, height, width, 3) RGB bytes to one channel of BT.601 luma."""
    from PIL import Image

    stacked = Image.fromarray(canvas.reshape(-1, *canvas.shape[2:]))
    return np.array(stacked.convert("L")).reshape(*canvas.shape[:3], 1)


@lru_cache(16)
def _value_table(port: ImageInput) -> Any:
    """Return a (3, 256) table of each channel's normalised value for each byte."""
    mean, std = (np.array(values, np.float32)[:, None] for values in (port.mean, port.std))
    return ((np.arange(256, dtype=np.float32) - mean) / std).astype(port.dtype)


def extra_input(port: ExtraInput, placed: Placed, canvas: Any = None) -> Any:
    """Make an input other than the image, such as a padding mask, with a row for each image."""
    count = len(placed.spans)
    rows, columns = placed.canvas
    if port.role == "proposals":
        from detbench_plugins.portable.proposals import selective_search

        images = (
            frame[:height, :width]
            for frame, (*_, height, width) in zip(canvas, placed.spans, strict=True)
        )
        return np.stack([selective_search(image, port.rows or 1) for image in images])
    if port.role == "mask":
        mask = np.zeros((count, rows, columns), port.dtype)
        for frame, (top, left, height, width) in zip(mask, placed.spans, strict=True):
            frame[top : top + height, left : left + width] = 1
        return mask
    if port.role == "resized_wh":
        return np.array([(width, height) for _, _, height, width in placed.spans], port.dtype)
    pair = {"canvas_wh": (columns, rows), "canvas_hw": (rows, columns), "ones": (1, 1)}[port.role]
    return np.array([pair] * count, port.dtype)
