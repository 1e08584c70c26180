"""Type names for NumPy arrays, and conversion from any framework's tensors."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Pixels: TypeAlias = NDArray[np.uint8]
"""An upright RGB image of shape (height, width, 3)."""


def to_numpy(values: Any) -> NDArray[Any]:
    """Convert a list, an array or a torch tensor on any device, without importing torch."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16
    return np.asarray(values)


def run_starts(counts: Any) -> Ints:
    """Return where each of several consecutive runs starts, followed by their total length.

    For example, the lengths [2, 3] give [0, 2, 5].
    """
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
