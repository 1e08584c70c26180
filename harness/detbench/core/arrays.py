"""Array type names, and the conversion from any framework's tensors."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Pixels: TypeAlias = NDArray[np.uint8]
"""An upright RGB image, (height, width, 3)."""


def to_numpy(values: Any) -> NDArray[Any]:
    """Convert a list, an array or a torch tensor on any device, without importing torch."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16
    return np.asarray(values)


def run_starts(counts: Any) -> Ints:
    """Offsets of consecutive runs with these lengths; one longer than `counts`."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
