"""The pluggy hooks through which a plugin offers detectors, runtimes, NMS and label formats.

A hook only describes what is on offer. It must not import a framework or load weights, because
every command calls it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from detbench.data.labels import LabelFormat
    from detbench.models.specs import DetectorSpec, RuntimeSpec
    from detbench.suppression.recipe import NmsMethod

GROUP = "detbench"  # the name of the entry point group, and of the pluggy project
hookimpl = pluggy.HookimplMarker(GROUP)
hookspec = pluggy.HookspecMarker(GROUP)


@hookspec
def detbench_detectors() -> Iterable[DetectorSpec]:  # type: ignore[empty-body]
    """Return the detectors that this plugin offers."""


@hookspec
def detbench_runtimes() -> Iterable[RuntimeSpec]:  # type: ignore[empty-body]
    """Return the runtimes that this plugin offers."""


@hookspec
def detbench_nms_methods() -> Iterable[NmsMethod]:  # type: ignore[empty-body]
    """Return the suppression methods that this plugin offers."""


@hookspec
def detbench_label_formats() -> Iterable[LabelFormat]:  # type: ignore[empty-body]
    """Return the label formats that this plugin reads."""
