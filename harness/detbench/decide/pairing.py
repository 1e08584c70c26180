"""Which row of a later run answers to which of an earlier one. Their order never decides."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product
from pathlib import PurePath
from typing import NamedTuple

import msgspec

from detbench.core.files import value_digest
from detbench.models.imports import conflicts
from detbench.models.setting import AXES, LOADING_AXES
from detbench.runs.row import Row
from detbench.runs.row_names import axis_values

Key = Callable[[Row], Hashable]
DEEPEST_TAIL = 4


class Partners(NamedTuple):
    before: Row | None
    after: Row | None
    is_ambiguous: bool = False
    """Whether a row is alone because several on the other side could be its partner."""


def pair_up(before: Sequence[Row], after: Sequence[Row]) -> list[Partners]:
    """Two single rows are a pair. Otherwise settings must match, as closely as they can."""
    if len(before) == len(after) == 1:
        return [Partners(before[0], after[0])]
    partner: dict[Row, Row] = {}
    ambiguous: set[Row] = set()
    for key in _keys():
        taken = {*partner, *partner.values()}
        sides = [_grouped([r for r in side if r not in taken], key) for side in (before, after)]
        for shared in sides[0].keys() & sides[1].keys():
            earlier, later = sides[0][shared], sides[1][shared]
            if len(earlier) == len(later) == 1:
                partner[earlier[0]] = later[0]
            else:
                ambiguous.update(earlier, later)
    taken = set(partner.values())
    ambiguous -= partner.keys()
    return [
        *(Partners(row, partner.get(row), row in ambiguous) for row in before),
        *(Partners(None, row, row in ambiguous) for row in after if row not in taken),
    ]


def _grouped(rows: Sequence[Row], key: Key) -> dict[Hashable, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _keys() -> Iterator[Key]:
    """From the strictest to the loosest: weights, a recipe's values and threads may differ."""
    yield lambda row: (row.plan.fingerprint.key, row.setting.weights, row.setting.nms)
    yield lambda row: row.plan.fingerprint.key
    loose_axes = [axis for axis in LOADING_AXES if not axis.must_match]
    loose: list[Key] = [
        lambda row: tuple(row.setting.values_on(loose_axes).values()),
        lambda row: None,
    ]
    recipes: list[Key] = [_recipe_values, *_tails(lambda row: row.setting.nms)]
    weights: list[Key] = [*_tails(lambda row: row.setting.weights), lambda row: None]
    for parts in product(loose, recipes, weights):
        yield _with_fixed_axes([lambda row: row.setting.detector, *parts])
    # Names once said r50 whatever the backbone, so the same file in one family is the same model.
    files = _tails(lambda row: row.setting.weights or row.setting.detector)
    for parts in product(loose, recipes, files[:-1]):
        yield _with_fixed_axes([lambda row: row.plan.family or row.setting.detector, *parts])


def _with_fixed_axes(parts: Sequence[Key]) -> Key:
    def key(row: Row) -> Hashable:
        fixed = row.setting.values_on(axis for axis in AXES if axis.must_match)
        options = frozenset(row.setting.options.items())
        return options, *(value or None for value in fixed.values()), *(part(row) for part in parts)

    return key


def _tails(path_of: Callable[[Row], str]) -> list[Key]:
    """Keys for a whole path, and then for less and less of its end."""

    def tail(depth: int) -> Key:
        return lambda row: PurePath(path_of(row)).parts[-depth:]

    return [path_of, *(tail(depth) for depth in range(DEEPEST_TAIL, 0, -1))]


def _recipe_values(row: Row) -> Hashable:
    return value_digest(row.setting.recipe or row.setting.nms)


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
