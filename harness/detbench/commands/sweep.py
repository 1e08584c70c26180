"""`detbench sweep`: tune NMS and the score threshold without running the model again.

A row is one detector measured under one setting. A run stores each row's candidates, which
are its boxes before NMS. A recipe is an NMS method with its parameters.
"""

import shlex
from collections.abc import Callable
from typing import Annotated

from typer import Argument, Option

from detbench.commands import flags
from detbench.commands.arguments import Numbers, Texts, numbers, paths, texts
from detbench.decide.budget import parse_goal
from detbench.decide.nms_sweep import Sweeps, rows_to_sweep, set_goal, sweep_row
from detbench.decide.nms_trials import Grid
from detbench.models.registry import Registry
from detbench.reports import outputs
from detbench.reports.data_notes import data_line
from detbench.reports.sweeps import sweep_blocks, threshold_blocks
from detbench.reports.terminal import progress_bars, show, show_blocks
from detbench.runs.run import Rows, is_whole_run, open_run, select_rows


def sweep(
    run: Rows,
    *,
    method: Texts = None,
    iou: Numbers = None,
    floor: Numbers = None,
    cap: Numbers = None,
    goal: str = "f1",
    per_class: bool = False,
    plugin: Texts = None,
) -> Sweeps:
    """Try NMS recipes on a run's stored candidates, and choose a score threshold to ship.

    It needs no model. It chooses the recipe on half of the images, and checks it on the other half.
    The run keeps the goal, so that `pick`, `export` and the report use it too.

    Args:
        run: A run, of which each model's best row is swept; or a row, or `RUN:3`.
        method: NMS methods. Default: all.
        iou: IoU thresholds. Default: 0.4 to 0.8.
        floor: The lowest scores that enter NMS. Default: the row's own.
        cap: The most boxes per image. Default: the row's own.
        goal: What the threshold is for, at IoU 0.5: `f1`, `precision>=0.9` or `recall>=0.8`.
            Recall and precision terms in the run's budget take priority over it.
        per_class: Choose a threshold for each class.
        plugin: `.py` files that offer NMS methods.

    Example:
        >>> [swept] = detbench.sweep("results/latest:1", goal="precision>=0.9")
        >>> detector = detbench.load_detector("best.onnx", nms=swept.recipe_path)
    """
    grid = Grid(
        texts(method),
        numbers(iou, float, "iou"),
        numbers(floor, float, "floor"),
        numbers(cap, int, "cap"),
    )
    goal_terms = parse_goal(goal)
    registry = Registry(paths(plugin))

    # Each sweep's record keeps the flags that would repeat it.
    by_flag = zip(("method", "iou", "floor", "cap", "goal"), (*grid, goal_terms.texts), strict=True)
    words = [f"--{flag}={','.join(map(str, values))}" for flag, values in by_flag if values]
    if per_class:
        words.append("--per-class")

    selected = select_rows(run)
    rows = rows_to_sweep(selected)
    set_goal(rows, is_whole_run(selected), goal_terms, per_class)
    sweeps = Sweeps()
    for row in rows:
        with progress_bars() as show_progress:
            on_progress = _progress_of(show_progress, row.name)
            sweeps.append(sweep_row(row, grid, registry, on_progress, words))
        outputs.write_sweep(sweeps[-1])
    for folder in {row.run_folder for row in rows}:
        outputs.write_reports(open_run(folder))
    return sweeps


def _progress_of(show: Callable[[str, float, str], None], name: str) -> Callable[[float], None]:
    """Return a callback that shows the finished fraction of a sweep on the bar called `name`."""
    return lambda fraction: show(name, fraction, "sweeping")


def sweep_command(
    run: Annotated[str, Argument(metavar="RUN", help=flags.RUN_HELP)],
    method: Annotated[flags.Strings, flags.comma_list("M", "Default: every NMS method.")] = None,
    iou: Annotated[flags.Strings, flags.comma_list("T", "Default: 0.4 to 0.8.")] = None,
    floor: Annotated[
        flags.Strings, flags.comma_list("S", "Score floors. Default: the row's own.")
    ] = None,
    cap: Annotated[
        flags.Strings, flags.comma_list("N", "Boxes per image. Default: the row's own.")
    ] = None,
    goal: Annotated[str, Option(help="f1, 'precision>=0.9' or 'recall>=0.8'.")] = "f1",
    per_class: Annotated[bool, Option("--per-class", help="Save a threshold per class.")] = False,
    plugin: flags.Plugins = None,
) -> None:
    """Try NMS recipes on a run's stored candidates, and choose a score threshold to ship."""
    sweeps = flags.forward(sweep, locals(), run)
    show(data_line(sweeps[0].row.manifest))
    for swept in sweeps:
        show(f"\nRow {swept.row.number}, {swept.row.name}")
        usage = f"To use it: --nms {shlex.quote(str(swept.recipe_path))}, or nms= in load_detector."
        show_blocks([*sweep_blocks(swept.record), *threshold_blocks(swept), usage])
