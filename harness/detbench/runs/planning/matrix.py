"""Expand the axes of a run's configuration into every combination of settings.

An axis is a part of a setting that takes a list of values, such as `--precision fp32,int8`.
"""

import math
from collections.abc import Callable, Container, Sequence
from itertools import product
from typing import Any

from msgspec.structs import replace

from detbench.core.corruptions import parse_corruptions
from detbench.core.errors import DetbenchError
from detbench.models.registry import Registry
from detbench.models.setting import AXES, Setting
from detbench.runs.store.config import RunConfig

# A request for more rows than this is most likely a mistake. Set by judgement.
MAX_ROWS = 2000
Change = dict[str, Any]
"""New values for some fields of a `Setting`."""


def requested_settings(
    asked: RunConfig,
    inherited: Sequence[Setting],
    registry: Registry,
    devices: Callable[[], Container[str]],
) -> list[Setting]:
    """Apply every combination of the axes in `asked` to each inherited setting.

    Settings that differ only in NMS come out next to each other, since they share a worker.
    `devices` returns the available accelerators. It is slow, so only `--survey` calls it.
    """
    axes = [axis for axis in _changes_by_axis(asked, registry, devices) if axis]
    # Settings that differ only in what is about to be replaced count once.
    bases = dict.fromkeys(_with_changes(base, [axis[0] for axis in axes]) for base in inherited)
    require_row_limit(len(bases) * math.prod(map(len, axes)))
    passes: dict[Setting, dict[Setting, None]] = {}
    for changes in product(*axes):
        for base in bases:
            setting = _with_changes(base, changes)
            passes.setdefault(setting.without_nms, {})[setting] = None
    return [setting for settings in passes.values() for setting in settings]


def require_row_limit(row_count: int) -> None:
    """Raise if a run would have too many rows."""
    if row_count > MAX_ROWS:
        raise DetbenchError(f"These settings make {row_count:,} rows; the limit is {MAX_ROWS:,}")


def _changes_by_axis(
    asked: RunConfig, registry: Registry, devices: Callable[[], Container[str]]
) -> list[list[Change]]:
    """List each axis's changes to a setting. Rows are numbered with the last varying fastest."""
    changes = {axis.name: [{axis.name: value} for value in asked.axis(axis.flag)] for axis in AXES}
    if asked.survey and not any(changes[name] for name in ("device", "runtime", "precision")):
        changes["device"] = _survey_changes(registry, devices)
    if corruptions := parse_corruptions(asked.axis("corrupt")):
        changes["corruption"] = [{"corruption": kind} for kind in ("", *corruptions)]
    changes["nms"] = [change | {"recipe": None} for change in changes["nms"]]
    detectors = [registry.read_entry(entry) for entry in asked.detector]
    detector_axis = [
        {"detector": name, "weights": weights, "card": ""} for name, weights in detectors
    ]
    option_axes = [
        [{"options": {key: value}} for value in values] for key, values in asked.option.items()
    ]
    model_axes_first = sorted(AXES, key=lambda axis: not axis.changes_model)
    return [detector_axis, *option_axes, *(changes[axis.name] for axis in model_axes_first)]


def _survey_changes(registry: Registry, devices: Callable[[], Container[str]]) -> list[Change]:
    """Return fp32 on the CPU, then the settings that the runtimes suggest, CPU settings first."""
    suggested = [
        {"device": device, "runtime": "" if spec.default else spec.name, "precision": precision}
        for spec in registry.runtimes.values()
        for device, precision in (spec.survey() if spec.survey else ())
        if device == "cpu" or device in devices()
    ]
    suggested.sort(key=lambda change: change["device"] != "cpu")
    return [{"device": "cpu", "runtime": "", "precision": "fp32"}, *suggested]


def _with_changes(setting: Setting, changes: Sequence[Change]) -> Setting:
    """Apply changes to a setting, merging their options. The weights must then be found again."""
    fields: Change = {}
    options = dict(setting.options)
    for change in changes:
        fields |= change
        options |= change.get("options", {})
    return replace(setting, **fields | {"options": options, "weights_path": ""})
