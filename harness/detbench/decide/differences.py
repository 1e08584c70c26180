"""What two rows do not have in common."""

from typing import NamedTuple

import msgspec

from detbench.plugin.imports import conflicts
from detbench.results.labels import axis_values
from detbench.results.row import Row

HASH_DIGITS = 12


class Difference(NamedTuple):
    name: str
    before: object
    after: object


def differences(before: Row, after: Row) -> list[Difference]:
    first, second = _described(before), _described(after)
    if before.stored.hash_scheme == after.stored.hash_scheme:
        first, second = first | _hashes(before), second | _hashes(after)
    found = [Difference(name, first.get(name), second.get(name)) for name in first | second]
    versions = [row.plan.fingerprint.versions for row in (before, after)]
    found += [
        Difference(name, versions[0][name], versions[1][name])
        for name in versions[0]
        if name in versions[1] and name != "python"
    ]
    changed = [difference for difference in found if difference.before != difference.after]
    return changed + _edited_imports(before, after)


def _described(row: Row) -> dict[str, object]:
    recipe = msgspec.to_builtins(row.execution.recipe) or {}
    return {
        "detector": row.setting.detector,
        "weights": row.plan.shown_weights,
        **axis_values(row),
        **{f"nms_{name}" if name in ("method", "iou") else name: recipe[name] for name in recipe},
        "provider": row.execution.provider,
        "hardware": row.execution.hardware,
        "allocator": row.latency.allocator,
    }


def _hashes(row: Row) -> dict[str, object]:
    fingerprint = row.plan.fingerprint
    hashes = {"weights": fingerprint.weights, **fingerprint.code}
    if row.setting.calibration:
        hashes["calibration"] = fingerprint.calibration
    return {f"hash of {name}": digest[:HASH_DIGITS] for name, digest in hashes.items()}


def _edited_imports(before: Row, after: Row) -> list[Difference]:
    """One for each package that the plugin imported, and that the fingerprints do not name."""
    first, second = before.stored.imports(), after.stored.imports()
    named = {*before.plan.fingerprint.code, *before.plan.fingerprint.versions}
    packages = {name.partition(".")[0]: name for name in conflicts(first, second)}
    return [
        Difference(package, first[name].content[:HASH_DIGITS], second[name].content[:HASH_DIGITS])
        for package, name in packages.items()
        if package not in named and first[name].path not in before.setting.plugins
    ]
