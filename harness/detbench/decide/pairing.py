"""Pair each row of an earlier run with its counterpart in a later run, and list how they differ.

Rows are paired by their settings, never by their order.
"""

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
LONGEST_PATH_SUFFIX = 4  # in parts of a path; set by judgement
HASH_DIGITS = 12  # set by judgement: enough to tell two hashes apart by eye


class Partners(NamedTuple):
    """An earlier and a later row. Either is `None` if the other has no counterpart."""

    before: Row | None
    after: Row | None
    is_ambiguous: bool = False
    """Whether a row is alone because several on the other side could be its partner."""


def pair_up(before: Sequence[Row], after: Sequence[Row]) -> list[Partners]:
    """Pair the rows of two runs. Every row is in the result once, with a partner or without.

    Two single rows are always a pair. Otherwise ever looser keys are tried on the rows that are
    left, and a key pairs two rows only if no other row has it too.
    """
    if len(before) == len(after) == 1:
        return [Partners(before[0], after[0])]
    partner: dict[Row, Row] = {}
    ambiguous: set[Row] = set()
    for key in _keys():
        taken = {*partner, *partner.values()}
        sides = [_grouped([r for r in side if r not in taken], key) for side in (before, after)]
        for shared in sides[0].keys() & sides[1].keys():
            earlier = sides[0][shared]
            later = sides[1][shared]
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
    """Yield the functions whose values two rows must share to be a pair, the strictest first.

    The first two ask for the very same measurement. The later ones ask for the same detector and
    axes, and let the weights' path, the NMS recipe's values and the threads differ step by step.
    """
    yield lambda row: (row.plan.fingerprint.key, row.setting.weights, row.setting.nms)
    yield lambda row: row.plan.fingerprint.key
    loose_axes = [axis for axis in LOADING_AXES if not axis.must_match]
    loose: list[Key] = [
        lambda row: tuple(row.setting.values_on(loose_axes).values()),
        lambda row: None,
    ]
    recipes: list[Key] = [_recipe_values, *_path_suffix_keys(lambda row: row.setting.nms)]
    weights: list[Key] = [*_path_suffix_keys(lambda row: row.setting.weights), lambda row: None]
    for parts in product(loose, recipes, weights):
        yield _with_fixed_axes([lambda row: row.setting.detector, *parts])
    # A detector's name can differ between runs, as its backbone is part of it. So the same file of
    # weights in one family is the same model.
    files = _path_suffix_keys(lambda row: row.setting.weights or row.setting.detector)
    for parts in product(loose, recipes, files[:-1]):
        yield _with_fixed_axes([lambda row: row.plan.family or row.setting.detector, *parts])


def _with_fixed_axes(parts: Sequence[Key]) -> Key:
    """Combine some keys with the options and the axes that must always match."""

    def key(row: Row) -> Hashable:
        fixed = row.setting.values_on(axis for axis in AXES if axis.must_match)
        options = frozenset(row.setting.options.items())
        return options, *(value or None for value in fixed.values()), *(part(row) for part in parts)

    return key


def _path_suffix_keys(path_of: Callable[[Row], str]) -> list[Key]:
    """Return a key for a whole path, and then keys for ever shorter suffixes of it."""

    def suffix_key(depth: int) -> Key:
        return lambda row: PurePath(path_of(row)).parts[-depth:]

    return [path_of, *(suffix_key(depth) for depth in range(LONGEST_PATH_SUFFIX, 0, -1))]


def _recipe_values(row: Row) -> Hashable:
    return value_digest(row.setting.recipe or row.setting.nms)


class Difference(NamedTuple):
    """Something that two rows do not share, such as their runtime, with both of its values."""

    name: str
    before: object
    after: object


def differences(before: Row, after: Row) -> list[Difference]:
    """List what differs between two rows: settings, hashes, versions and imported code."""
    first = _described(before)
    second = _described(after)
    if before.stored.hash_scheme == after.stored.hash_scheme:
        first |= _hashes(before)
        second |= _hashes(after)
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
    """Return a row's settings and where it ran, by the names that the user sees."""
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
    """Return the short hashes of a row's weights, plugins and calibration images."""
    fingerprint = row.plan.fingerprint
    hashes = {"weights": fingerprint.weights, **fingerprint.code}
    if row.setting.calibration:
        hashes["calibration"] = fingerprint.calibration
    return {f"hash of {name}": digest[:HASH_DIGITS] for name, digest in hashes.items()}


def _edited_imports(before: Row, after: Row) -> list[Difference]:
    """List the packages that both rows' plugin imported with other contents.

    Those that a fingerprint names are left out, since `differences` has listed them already.
    """
    first = before.stored.imports()
    second = after.stored.imports()
    named = {*before.plan.fingerprint.code, *before.plan.fingerprint.versions}
    packages = {name.partition(".")[0]: name for name in conflicts(first, second)}
    return [
        Difference(package, first[name].content[:HASH_DIGITS], second[name].content[:HASH_DIGITS])
        for package, name in packages.items()
        if package not in named and first[name].path not in before.setting.plugins
    ]
