"""This plugin registers the built-in methods of non-maximum suppression (NMS)."""

from __future__ import annotations

from collections.abc import Iterable

import detbench


@detbench.hookimpl
def detbench_nms_methods() -> Iterable[detbench.NmsMethod]:
    return detbench.BUILT_IN_METHODS
