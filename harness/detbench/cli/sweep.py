"""`detbench sweep`"""

import shlex
from typing import Annotated

from typer import Option

from detbench.cli import options
from detbench.cli.console import progress_bars, show, show_blocks
from detbench.cli.options import listed, many
from detbench.core.errors import DetbenchError

Texts = list[str] | None


def sweep(
    run: options.Rows,
    method: Annotated[Texts, many("M", "Default: every NMS method.")] = None,
    iou: Annotated[Texts, many("T", "Default: 0.4 to 0.8.")] = None,
    floor: Annotated[Texts, many("S", "Score floors. Default: the row's own.")] = None,
    cap: Annotated[Texts, many("N", "Boxes per photo. Default: the row's own.")] = None,
    goal: Annotated[str, Option(help="f1, 'precision>=0.9' or 'recall>=0.8'.")] = "f1",
    per_class: Annotated[bool, Option("--per-class", help="Save a threshold per class.")] = False,
    plugins: options.Plugins = None,
) -> None:
    """Try NMS recipes on a run's stored candidates, and choose a score threshold to ship."""
    from detbench.analysis.sweep import Grid
    from detbench.analysis.thresholds import parse_goal
    from detbench.plugin.registry import Registry
    from detbench.report.html import write_reports
    from detbench.report.summary import data_line
    from detbench.report.sweeps import recipe_path, sweep_blocks, sweep_row
    from detbench.run.folder import open_rows

    ious, floors = listed(iou, float, "--iou"), listed(floor, float, "--floor")
    grid = Grid(listed(method, str, "--method"), ious, floors, listed(cap, int, "--cap"))
    aim, registry = parse_goal(goal), Registry(plugins or [])
    first_of_each = {row.cell.model: row for row in reversed(open_rows(run)) if row.has_candidates}
    if not first_of_each:
        raise DetbenchError(
            f"{run}: no row has stored candidates. Only trained, staged detectors do."
        )
    rows = sorted(first_of_each.values(), key=lambda row: row["row"])
    show(data_line(rows[0].run))
    for row in rows:
        with progress_bars() as report:
            sweep_row(row, grid, aim, per_class, registry, report)
        show(f"\nRow {row['row']}, {row.name}")
        show_blocks(sweep_blocks(row))
        show(f"\nTo use it: --nms {shlex.quote(str(recipe_path(row)))}, or nms= in load_detector.")
    write_reports(rows[0].run)
