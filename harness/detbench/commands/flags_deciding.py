"""`detbench pick`, `compare`, `sweep` and `report`"""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import detbench
from detbench.commands import options
from detbench.commands.exit_codes import DONE, FAILED, INCONCLUSIVE
from detbench.commands.options import Texts, joined, many
from detbench.reports.blocks import to_markdown
from detbench.reports.terminal import printable, show, show_blocks, show_json, show_utf8

EXIT_CODES = {None: DONE, "pass": DONE, "regression": FAILED, "inconclusive": INCONCLUSIVE}


def pick(
    runs: options.Runs,
    budget: options.Budget = None,
    as_json: options.Json = False,
) -> None:
    """Name the best row under a budget, and its score threshold. Exit 1 if none fits."""
    from detbench.reports.picks import pick_blocks, pick_json

    chosen = detbench.pick(runs, budget=joined(budget))
    if as_json:
        show_json(pick_json(chosen))
    else:
        show_blocks(pick_blocks(chosen))
    raise Exit(DONE if chosen.row else FAILED)


def compare(
    before: Annotated[str, Argument(metavar="BEFORE", help=options.RUN_HELP)],
    after: Annotated[str, Argument(metavar="AFTER", help="The same, for the later side.")],
    max_ap_drop: Annotated[float | None, Option(min=0, metavar="POINTS")] = None,
    max_latency_rise: Annotated[float | None, Option(min=0, metavar="PERCENT")] = None,
    max_p95_rise: Annotated[float | None, Option(min=0, metavar="PERCENT")] = None,
    if_unsure: Annotated[
        str, Option(metavar="fail|pass", help="What an interval that spans its limit does.")
    ] = "fail",
    by: options.By = None,
    metadata: options.Metadata = None,
    markdown: Annotated[bool, Option("--markdown", help="Print for a pull request.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what changed. With a limit, exit 0 on a pass, 1 on a regression, 3 if unclear."""
    from detbench.reports.comparisons import comparison_blocks, comparison_json

    comparison = detbench.compare(
        before,
        after,
        max_ap_drop=max_ap_drop,
        max_latency_rise=max_latency_rise,
        max_p95_rise=max_p95_rise,
        if_unsure=if_unsure,
        by=joined(by),
        metadata=metadata,
    )
    if as_json:
        show_json(comparison_json(comparison))
    elif markdown:
        show_utf8(printable(to_markdown(comparison_blocks(comparison))))
    else:
        show_blocks(comparison_blocks(comparison))
    raise Exit(EXIT_CODES[comparison.verdict])


def sweep(
    run: Annotated[str, Argument(metavar="RUN", help=options.RUN_HELP)],
    method: Annotated[Texts, many("M", "Default: every NMS method.")] = None,
    iou: Annotated[Texts, many("T", "Default: 0.4 to 0.8.")] = None,
    floor: Annotated[Texts, many("S", "Score floors. Default: the row's own.")] = None,
    cap: Annotated[Texts, many("N", "Boxes per image. Default: the row's own.")] = None,
    goal: Annotated[str, Option(help="f1, 'precision>=0.9' or 'recall>=0.8'.")] = "f1",
    per_class: Annotated[bool, Option("--per-class", help="Save a threshold per class.")] = False,
    plugins: options.Plugins = None,
) -> None:
    """Try NMS recipes on a run's stored candidates, and choose a score threshold to ship."""
    from detbench.reports.data_notes import data_line
    from detbench.reports.sweeps import sweep_blocks, threshold_blocks

    sweeps = detbench.sweep(
        run,
        method=joined(method),
        iou=joined(iou),
        floor=joined(floor),
        cap=joined(cap),
        goal=goal,
        per_class=per_class,
        plugin=plugins,
    )
    show(data_line(sweeps[0].row.manifest))
    for found in sweeps:
        show(f"\nRow {found.row.number}, {found.row.name}")
        use = f"To use it: --nms {shlex.quote(str(found.recipe_path))}, or nms= in load_detector."
        show_blocks([*sweep_blocks(found.record), *threshold_blocks(found), use])


def report(
    runs: options.Runs,
    out: Annotated[
        Path | None, Option(help="Default: report.html in the run, or here for several.")
    ] = None,
    no_photos: options.NoPhotos = False,
    by: options.By = None,
    metadata: options.Metadata = None,
) -> None:
    """Write one page that works offline, and its frontier as a picture."""
    from detbench.reports.slices import slice_blocks

    page = detbench.report(runs, out=out, no_photos=no_photos, by=joined(by), metadata=metadata)
    show_blocks([*(slice_blocks(detbench.slices(runs)) if by or metadata else ()), f"Open {page}"])
