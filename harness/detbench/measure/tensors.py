"""Look into whatever nest of arrays and tensors a detector's networks take or give."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from detbench.core.detections import Detections


def shapes_of(nest: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(tensor.shape) for tensor in _tensors_in(nest))


def has_nan(nest: Any) -> bool:
    # A maximum is NaN if any value is, and needs no array of its own.
    floats = (t for t in _tensors_in(nest) if "float" in str(t.dtype) and math.prod(t.shape))
    return any(math.isnan(tensor.max().item()) for tensor in floats)


def _tensors_in(nest: Any) -> Iterator[Any]:
    if isinstance(nest, Detections):
        yield from (nest.xyxy, nest.scores)
    elif isinstance(nest, Mapping | list | tuple):
        for part in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _tensors_in(part)
    elif all(hasattr(nest, member) for member in ("shape", "dtype", "max", "item")):
        yield nest
