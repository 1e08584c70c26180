"""Give rows short names that distinguish them.

A row is one detector under one setting. Its name mentions only the axes (device, precision and so
on) on which the rows that are shown together differ.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from detbench.models.setting import AXES, UNTRAINED
from detbench.runs.row import Label, Row

NAME_PARTS = {"options": "{}"} | {axis.name: axis.shown for axis in AXES}
"""The parts that can follow the detector in a row's name, each with its format string."""


def axis_values(row: Row) -> dict[str, Any]:
    """Return a row's options and axis values as it really ran. A file of predictions has none."""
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
    """Return the axes on which the rows differ, ignoring files of predictions."""
    values = [axis_values(row) for row in rows if not row.setting.is_file]
    return [axis for axis in NAME_PARTS if len({row_values[axis] for row_values in values}) > 1]


def axis_words(row: Row, axes: Iterable[str]) -> list[str]:
    """Return a row's values on these axes, as they are written in its name."""
    values = axis_values(row)
    words = [NAME_PARTS[axis].format(values[axis]) for axis in axes if values[axis]]
    return ["1 thread" if word == "1 threads" else word for word in words]


def labelled(rows: Sequence[Row]) -> list[Row]:
    """Return copies of the rows, each with a label that no other of them has."""
    recipes = shortest_tails(row.setting.nms for row in rows if row.setting.recipe)
    rows = [
        replace(row, label=Label(nms=recipes.get(row.setting.nms, row.setting.nms))) for row in rows
    ]
    weights_of: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        weights_of[row.setting.detector].add(_weights(row))
    tails = {detector: shortest_tails(weights) for detector, weights in weights_of.items()}
    runs = shortest_tails(str(row.run_folder.resolve()) for row in rows)
    axes = varying_axes(rows)
    labels = []
    for row in rows:
        words = axis_words(row, axes)
        run = runs[str(row.run_folder.resolve())] if len(runs) > 1 else ""
        if run:
            words.append(f"({run})")
        detector = _detector_name(row, tails[row.setting.detector])
        labels.append(Label(detector, " ".join(words), row.label.nms, run))
    # Labels are still equal if a setting was measured again after its weights or code changed.
    uses = Counter(labels)
    return [
        replace(row, label=label if uses[label] == 1 else _numbered(label, row))
        for row, label in zip(rows, labels, strict=True)
    ]


def shortest_tails(paths: Iterable[str]) -> dict[str, str]:
    """Map each path to the fewest trailing components that distinguish it from the others."""
    parts = {path: PurePath(path).parts for path in set(paths)}
    tails: dict[str, str] = {}
    for depth in range(1, max(map(len, parts.values()), default=0) + 1):
        uses = Counter(path_parts[-depth:] for path_parts in parts.values())
        for path, path_parts in parts.items():
            if path_parts and uses[path_parts[-depth:]] == 1:
                tails.setdefault(path, os.path.join(*path_parts[-depth:]))
    return {path: tails.get(path, path) for path in parts}


def _weights(row: Row) -> str:
    return UNTRAINED if row.setting.is_untrained else row.plan.shown_weights


def _detector_name(row: Row, tails: Mapping[str, str]) -> str:
    """Name a row's detector, with its weights if needed. `tails` shortens the weights' paths."""
    weights = tails[_weights(row)]
    if weights and row.plan.named_by_weights:
        return weights
    if weights and len(tails) > 1:
        return f"{row.setting.detector}={weights}"
    return row.setting.detector


def _numbered(label: Label, row: Row) -> Label:
    return label._replace(setting=f"{label.setting} #{row.number}".strip())
