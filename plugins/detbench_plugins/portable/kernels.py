"""The loops over pixels and features."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, nogil=True)(function))


@kernel
def bilinear(
    image: Any, rows: Any, row_weights: Any, columns: Any, weights: Any, out: Any, left: int
) -> None:
    """Resize rows of RGB bytes into `out`, from the byte `left` on.

    Whole weights give OpenCV's bytes to the last bit, and float ones give torch's floats.
    """
    lines = np.empty((2, 3 * len(columns)), weights.dtype)
    held = np.full(2, -1)
    for row in range(len(rows)):
        for source in rows[row]:
            if held[source & 1] != source:
                held[source & 1] = source
                _across(image[source], columns, weights, lines[source & 1])
        upper, lower = lines[rows[row, 0] & 1], lines[rows[row, 1] & 1]
        above, below = row_weights[row]
        target = out[row, left : left + len(upper)]
        if out.itemsize == 1:
            for at in range(len(upper)):
                first = np.int32(np.int32(above) * (np.int32(upper[at]) >> 4)) >> 16
                second = np.int32(np.int32(below) * (np.int32(lower[at]) >> 4)) >> 16
                target[at] = (first + second + 2) >> 2
        else:
            for at in range(len(upper)):
                target[at] = above * upper[at] + below * lower[at]


@kernel
def _across(line: Any, columns: Any, weights: Any, out: Any) -> None:
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)  # unsigned, so never wrapped round
    for column in range(np.uint64(len(columns))):
        first, second, to = columns[column, 0] * three, columns[column, 1] * three, column * three
        near, far = weights[column, 0], weights[column, 1]
        out[to] = near * line[first] + far * line[second]
        out[to + one] = near * line[first + one] + far * line[second + one]
        out[to + two] = near * line[first + two] + far * line[second + two]


@kernel
def look_up(canvas: Any, table: Any, reverses: bool, planes: Any) -> None:
    """Turn (images, height, width, 3) bytes into planes, through a table for each plane."""
    for image, plane, row in np.ndindex(planes.shape[:3]):
        channel, values = 2 - plane if reverses else plane, table[plane]
        line, target = canvas[image, row], planes[image, plane, row]
        for column in range(len(target)):
            target[column] = values[line[column, channel]]


@kernel
def sum_rows(table: Any, rows: Any, weights: Any, sums: Any) -> None:
    """Each sum is of some weighted rows of the table, four at a time."""
    for at in range(len(rows)):
        total = sums[at]
        total[:] = 0
        for tap in range(0, rows.shape[1], 4):
            a, b = table[rows[at, tap]], table[rows[at, tap + 1]]
            c, d = table[rows[at, tap + 2]], table[rows[at, tap + 3]]
            of_a, of_b, of_c, of_d = weights[at, tap : tap + 4]
            for i in range(len(total)):
                total[i] += of_a * a[i] + of_b * b[i] + of_c * c[i] + of_d * d[i]
