"""The hooks. They only register: a hook imports no framework and loads no weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from detbench.data.labels import LabelFormat
    from detbench.models.specs import DetectorSpec, RuntimeSpec
    from detbench.suppression.recipe import NmsMethod

GROUP = "detbench"
hookimpl = pluggy.HookimplMarker(GROUP)
hookspec = pluggy.HookspecMarker(GROUP)


@hookspec
def detbench_detectors() -> Iterable[DetectorSpec]:  # type: ignore[empty-body]
    """The detectors that this plugin offers."""


@hookspec
def detbench_runtimes() -> Iterable[RuntimeSpec]:  # type: ignore[empty-body]
    """The runtimes that this plugin offers."""


@hookspec
def detbench_nms_methods() -> Iterable[NmsMethod]:  # type: ignore[empty-body]
    """The suppression methods that this plugin offers."""


@hookspec
def detbench_label_formats() -> Iterable[LabelFormat]:  # type: ignore[empty-body]
    """The formats of labels that this plugin reads."""
