"""Sweep one row of a run, store what was found beside it, and word it."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import pandas as pd

from detbench.analysis.sweep import Choice, Grid, Sweep
from detbench.analysis.thresholds import Goal
from detbench.core.errors import DetbenchError
from detbench.core.files import read_record, write_file, write_record
from detbench.plugin.registry import Registry
from detbench.report.blocks import Block, Table
from detbench.report.formats import EMPTY, change, figure, is_missing, points
from detbench.run.columns import read_table, write_table
from detbench.run.folder import Row

LINES_SHOWN, CLASSES_SHOWN = 10, 15


def sweep_row(
    row: Row,
    grid: Grid,
    goal: Goal,
    per_class: bool,
    registry: Registry,
    report: Callable[[str, float, str], None],
) -> None:
    """Write sweep.csv, sweep.json and recipe.toml in the row's folder."""
    facts = next(row.run.chunks(row.cell)).facts()
    own = facts.recipe(row["row"] - row.cell.first_row)
    stored = min(facts.recipe(index).score_floor for index in range(len(facts.recipes)))
    if grid.floors and min(grid.floors) < stored:
        raise DetbenchError(
            f"Row {row['row']} stored no candidates below score {stored:g}, so a floor of "
            f"{min(grid.floors):g} cannot be replayed. Run it again with a recipe that has that "
            "floor."
        )
    sweep = Sweep(row.run.dataset, row.candidates(), facts.class_names, registry)
    recipes = sweep.recipes(own, grid)
    table = sweep.table(recipes, lambda share: report(row.name, share, "sweeping"))
    choice, shipped = sweep.choose(own, recipes[int(table["tuning_AP"].argmax())], goal, per_class)
    write_table(
        row.folder / "sweep.csv", table.sort_values("tuning_AP", ascending=False, kind="stable")
    )
    write_record(row.folder / "sweep.json", choice)
    write_file(recipe_path(row), shipped.as_toml())


def recipe_path(row: Row) -> Path:
    return row.folder / "recipe.toml"


def sweep_blocks(row: Row) -> list[Block]:
    """The row's latest sweep, or nothing if it has none."""
    if not (row.folder / "sweep.json").exists():
        return []
    choice = read_record(row.folder / "sweep.json", Choice)
    table = read_table(row.folder / "sweep.csv", ["method", "own", "tuning_AP", "AP", "nms_ms"])
    shown = table[(table.index < LINES_SHOWN) | table["own"]]
    lines = [
        [line["method"] + " (own)" * line["own"]]
        + [_plain(line[name]) for name in ("iou", "score_floor", "max_detections")]
        + [
            *(points(line[name]) for name in ("tuning_AP", "AP", "AP50", "AR100")),
            f"{line['nms_ms']:.3f}",
        ]
        for line in shown.to_dict("records")
    ]
    headers = ["method", "IoU", "floor", "cap", "tuning AP", "AP", "AP50", "AR100", "NMS ms"]
    opening = (
        f"The best of {len(table)} recipes on {choice.photos[0]} tuning photos. All other "
        "figures are "
        f"from the {choice.photos[1]} photos that were held out."
    )
    return [opening, Table(headers, lines), _gain(choice, table), *_operating_point(choice)]


def _plain(value: float) -> str:
    return EMPTY if pd.isna(value) else f"{value:g}"


def _gain(choice: Choice, table: pd.DataFrame) -> str:
    best = table.iloc[0]
    if best["own"]:
        return "No recipe beats the row's own."
    name = best["method"] + ("" if is_missing(best["iou"]) else f" at IoU {best['iou']:g}")
    said = f"Against the row's own recipe, {name} changes held-out AP by {change(choice.gain)}"
    if choice.clear:
        return f"{said}, which is clear, so it is chosen."
    return (
        f"{said}. That is {'a loss' if (choice.gain[2] or 0) < 0 else 'within noise'}, so the "
        "row's own stays."
    )


def _operating_point(choice: Choice) -> list[Block]:
    overall, *classes = choice.points
    if overall.threshold is None:
        return [f"No threshold gives {choice.goal}, so the recipe keeps its floor."]
    classes = sorted(classes, key=lambda point: -point.objects)
    lines = [
        [name, objects, EMPTY if cut is None else f"{cut:.3f}", points(precision), points(recall)]
        for name, cut, precision, recall, objects in map(
            msgspec.structs.astuple, [overall, *classes[:CLASSES_SHOWN]]
        )
    ]
    rest = f" sweep.json has all {len(classes)} classes." * (len(classes) > CLASSES_SHOWN)
    return [
        f"Score thresholds for {choice.goal}, at IoU 0.5:",
        Table(["class", "objects", "threshold", "precision", "recall"], lines),
        "The calibration error (ECE) of scores from 0.1 up is "
        f"{figure(choice.calibration_error)}.{rest}",
    ]
