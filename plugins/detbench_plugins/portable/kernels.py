"""Compiled loops for resizing, normalising and RoIAlign. Importing this module imports numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile a function on its first use, and cache the result on disk."""
    return cast(Function, numba.njit(cache=True, nogil=True)(function))


@kernel
def bilinear(
    image: Any, rows: Any, row_weights: Any, columns: Any, weights: Any, out: Any, left: int
) -> None:
    """Resize an image bilinearly into `out`, starting at the column `left` of each of its rows.

    `image` and `out` have the shape (height, 3 * width), so `left` counts channels. `rows` gives
    the two source rows of each output row, and `columns` the two source columns of each output
    column. Fixed-point weights give OpenCV's bytes to the last bit, and float weights give torch's
    floats.
    """
    # Two neighbouring source rows, already resized across, are kept by the parity of their number.
    lines = np.empty((2, 3 * len(columns)), weights.dtype)
    cached_rows = np.full(2, -1)
    for row in range(len(rows)):
        for source in rows[row]:
            if cached_rows[source & 1] != source:
                cached_rows[source & 1] = source
                _resize_row(image[source], columns, weights, lines[source & 1])
        upper = lines[rows[row, 0] & 1]
        lower = lines[rows[row, 1] & 1]
        above, below = row_weights[row]
        target = out[row, left : left + len(upper)]
        if out.itemsize == 1:  # the shifts and the rounding are those of OpenCV's vector code
            for at in range(len(upper)):
                first = np.int32(np.int32(above) * (np.int32(upper[at]) >> 4)) >> 16
                second = np.int32(np.int32(below) * (np.int32(lower[at]) >> 4)) >> 16
                target[at] = (first + second + 2) >> 2
        else:
            for at in range(len(upper)):
                target[at] = above * upper[at] + below * lower[at]


@kernel
def _resize_row(line: Any, columns: Any, weights: Any, out: Any) -> None:
    """Resize one row of RGB values into `out`."""
    # With unsigned indices, numba leaves out its check for negative ones.
    one = np.uint64(1)
    two = np.uint64(2)
    three = np.uint64(3)
    for column in range(np.uint64(len(columns))):
        first = columns[column, 0] * three
        second = columns[column, 1] * three
        to = column * three
        near = weights[column, 0]
        far = weights[column, 1]
        out[to] = near * line[first] + far * line[second]
        out[to + one] = near * line[first + one] + far * line[second + one]
        out[to + two] = near * line[first + two] + far * line[second + two]


@kernel
def look_up(canvas: Any, table: Any, reverses: bool, planes: Any) -> None:
    """Fill (images, channels, height, width) `planes` from a canvas of bytes, through a table.

    `table` has a row of 256 values for each plane. `reverses` turns RGB into BGR.
    """
    for image, plane, row in np.ndindex(planes.shape[:3]):
        channel = 2 - plane if reverses else plane
        values = table[plane]
        line = canvas[image, row]
        target = planes[image, plane, row]
        for column in range(len(target)):
            target[column] = values[line[column, channel]]


@kernel
def sum_rows(table: Any, rows: Any, weights: Any, sums: Any) -> None:
    """Set `sums[i]` to the sum over k of `weights[i, k] * table[rows[i, k]]`.

    The rows are added four at a time, as the corners of one bilinear sample.
    """
    for at in range(len(rows)):
        total = sums[at]
        total[:] = 0
        for tap in range(0, rows.shape[1], 4):
            a = table[rows[at, tap]]
            b = table[rows[at, tap + 1]]
            c = table[rows[at, tap + 2]]
            d = table[rows[at, tap + 3]]
            of_a, of_b, of_c, of_d = weights[at, tap : tap + 4]
            for i in range(len(total)):
                total[i] += of_a * a[i] + of_b * b[i] + of_c * c[i] + of_d * d[i]
