"""Short names that tell rows apart."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from detbench.models.setting import AXES, UNTRAINED
from detbench.runs.row import Label, Row

NAME_PARTS = {"options": "{}"} | {axis.name: axis.shown for axis in AXES}
"""What a row's name can say after its detector, and how each part is written."""


def axis_values(row: Row) -> dict[str, Any]:
    """Return a row's options and its value on each axis, as it really ran. A file has none."""
    setting = row.setting
    if setting.is_file:
        return dict.fromkeys(NAME_PARTS)
    return {
        "options": " ".join(f"{key}={value}" for key, value in setting.options.items()),
        **setting.values_on(AXES),
        "runtime": row.runtime,
        "threads": row.execution.threads or setting.threads,
        "tile": setting.tile or None,
        "nms": row.label.nms,
    }


def varying_axes(rows: Iterable[Row]) -> list[str]:
    """The axes that are not the same in every row that has them."""
    values = [axis_values(row) for row in rows if not row.setting.is_file]
    return [axis for axis in NAME_PARTS if len({of_row[axis] for of_row in values}) > 1]


def axis_words(row: Row, axes: Iterable[str]) -> list[str]:
    values = axis_values(row)
    words = [NAME_PARTS[axis].format(values[axis]) for axis in axes if values[axis]]
    return ["1 thread" if word == "1 threads" else word for word in words]


def labelled(rows: Sequence[Row]) -> list[Row]:
    """The same rows, each with a name that no other of them has."""
    recipes = shortest_tails(row.setting.nms for row in rows if row.setting.recipe)
    rows = [replace(r, label=Label(nms=recipes.get(r.setting.nms, r.setting.nms))) for r in rows]
    weights_of: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        weights_of[row.setting.detector].add(_weights(row))
    tails = {detector: shortest_tails(weights) for detector, weights in weights_of.items()}
    runs = shortest_tails(str(row.run_folder.resolve()) for row in rows)
    axes, labels = varying_axes(rows), []
    for row in rows:
        words = axis_words(row, axes)
        if run := runs[str(row.run_folder.resolve())] if len(runs) > 1 else "":
            words.append(f"({run})")
        detector = _detector_name(row, tails[row.setting.detector])
        labels.append(Label(detector, " ".join(words), row.label.nms, run))
    # What is left is one setting measured again, after its weights, recipe or code changed.
    uses = Counter(labels)
    return [
        replace(row, label=label if uses[label] == 1 else _numbered(label, row))
        for row, label in zip(rows, labels, strict=True)
    ]


def shortest_tails(paths: Iterable[str]) -> dict[str, str]:
    """For each path, as few of its last parts as tell it from the others."""
    parts = {path: PurePath(path).parts for path in set(paths)}
    tails: dict[str, str] = {}
    for depth in range(1, max(map(len, parts.values()), default=0) + 1):
        uses = Counter(of_path[-depth:] for of_path in parts.values())
        for path, of_path in parts.items():
            if of_path and uses[of_path[-depth:]] == 1:
                tails.setdefault(path, os.path.join(*of_path[-depth:]))
    return {path: tails.get(path, path) for path in parts}


def _weights(row: Row) -> str:
    return UNTRAINED if row.setting.is_untrained else row.plan.shown_weights


def _detector_name(row: Row, tails: Mapping[str, str]) -> str:
    weights = tails[_weights(row)]
    if weights and row.plan.named_by_weights:
        return weights
    if weights and len(tails) > 1:
        return f"{row.setting.detector}={weights}"
    return row.setting.detector


def _numbered(label: Label, row: Row) -> Label:
    return label._replace(setting=f"{label.setting} #{row.number}".strip())
