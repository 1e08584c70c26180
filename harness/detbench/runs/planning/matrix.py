"""From the axes of a config to the settings that it asks for."""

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

MAX_ROWS = 2000
Change = dict[str, Any]


def requested_settings(
    asked: RunConfig,
    inherited: Sequence[Setting],
    registry: Registry,
    devices: Callable[[], Container[str]],
) -> list[Setting]:
    """Every combination of the axes in `asked`, applied to each inherited setting.

    Settings that differ only in NMS come together, since they share a worker.
    """
    axes = [axis for axis in _axes(asked, registry, devices) if axis]
    # Settings that differ only in what is about to be replaced count once.
    bases = dict.fromkeys(_changed(base, [axis[0] for axis in axes]) for base in inherited)
    if (rows := len(bases) * math.prod(map(len, axes))) > MAX_ROWS:
        raise DetbenchError(f"That is {rows:,} rows; the limit is {MAX_ROWS:,}")
    passes: dict[Setting, dict[Setting, None]] = {}
    for changes in product(*axes):
        for base in bases:
            setting = _changed(base, changes)
            passes.setdefault(setting.without_nms, {})[setting] = None
    return [setting for settings in passes.values() for setting in settings]


def _axes(
    asked: RunConfig, registry: Registry, devices: Callable[[], Container[str]]
) -> list[list[Change]]:
    """List each axis's changes to a setting. Rows are numbered with the last varying fastest."""
    changes = {axis.name: [{axis.name: value} for value in asked.axis(axis.flag)] for axis in AXES}
    if asked.survey and not any(changes[name] for name in ("device", "runtime", "precision")):
        changes["device"] = _survey(registry, devices)
    if corruptions := parse_corruptions(asked.axis("corrupt")):
        changes["corruption"] = [{"corruption": kind} for kind in ("", *corruptions)]
    changes["nms"] = [change | {"recipe": None} for change in changes["nms"]]
    detectors = [registry.read_entry(entry) for entry in asked.detector]
    return [
        [{"detector": name, "weights": weights, "card": ""} for name, weights in detectors],
        *([{"options": {key: value}} for value in values] for key, values in asked.option.items()),
        *(changes[axis.name] for axis in sorted(AXES, key=lambda axis: not axis.changes_model)),
    ]


def _survey(registry: Registry, devices: Callable[[], Container[str]]) -> list[Change]:
    """The plain setting, and those that the runtimes suggest; the CPU's first."""
    suggested = [
        {"device": device, "runtime": "" if spec.default else spec.name, "precision": precision}
        for spec in registry.runtimes.values()
        for device, precision in (spec.survey() if spec.survey else ())
        if device == "cpu" or device in devices()
    ]
    suggested.sort(key=lambda change: change["device"] != "cpu")
    return [{"device": "cpu", "runtime": "", "precision": "fp32"}, *suggested]


def _changed(setting: Setting, changes: Sequence[Change]) -> Setting:
    fields: Change = {}
    options = dict(setting.options)
    for change in changes:
        fields |= change
        options |= change.get("options", {})
    return replace(setting, **fields | {"options": options, "weights_path": ""})
