"""Registers the built-in suppression methods."""

from __future__ import annotations

from collections.abc import Iterable

import detbench


@detbench.hookimpl
def detbench_nms_methods() -> Iterable[detbench.NmsMethod]:
    return detbench.BUILT_IN_METHODS
