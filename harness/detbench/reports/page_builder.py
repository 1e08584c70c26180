"""Write report.html, a single file that works offline, from the template and scripts in `page/`.

A *row* is one setting with its results. Only the decision's *shortlist*, which is the chosen row
and its closest rivals, is analysed in detail.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import numpy as np

from detbench.core.errors import counted
from detbench.core.files import write_file
from detbench.decide.decision import Decision, decide
from detbench.decide.label_review import suspects_in
from detbench.decide.ranking import TIE, per_image, plotted, slowness
from detbench.reports import charts, page_data, row_tables
from detbench.reports.blocks import Table
from detbench.reports.data_notes import data_line, data_notes
from detbench.reports.diagnoses import RowDiagnosis
from detbench.reports.evaluations import MAX_SUSPECTS_SHOWN
from detbench.reports.figures import figure, points
from detbench.reports.repeating import commands_to_repeat
from detbench.reports.slices import failure_blocks
from detbench.reports.sweeps import sweep_blocks
from detbench.reports.terms import threshold_sentence
from detbench.reports.verdict import caveats_of, verdict_on
from detbench.runs.comparability import on_common_images, require_same_data
from detbench.runs.row import Row

PAGE_FOLDER = Path(__file__).with_name("page")
SCRIPTS = ("images.js", "report.js")
FIRST_COLUMNS = ("AP", "p50 ms", "p95 ms")  # A phone has room for only these.
MAX_UNFOLDED_ROWS = 15  # set by judgement
# Set by judgement: rows whose latencies are within this ratio count as equally fast.
SAME_SPEED_RATIO = 1.1


def write_page(rows: Sequence[Row], page: Path, picture: Path, with_images: bool) -> None:
    """Write the report on `rows` to `page`, and its accuracy-latency chart to the PNG `picture`.

    The rows may come from several runs on the same data. Without `with_images`, the page holds no
    pixels from the dataset. The picture is written only if some row has both an AP and a latency.
    """
    require_same_data(rows, "share a report")
    decision = decide(rows)
    all_rows = decision.rows if decision else on_common_images(rows)
    shown = sorted(row_tables.listed(all_rows) or all_rows, key=_best_first)
    if decision:
        shown = list(dict.fromkeys([decision.nearest, *shown]))
    best = shown[0]
    chart = charts.frontier_chart(shown)

    # `context` fills the template, and `script_data` is what the page's scripts draw.
    script_data: dict[str, Any] = {
        "rows": [{"name": row.name, "key": row.reference} for row in shown],
        "frontier": chart,
    }
    runs: dict[Path, list[Row]] = {}
    for row in rows:
        runs.setdefault(row.run_folder, []).append(row)
    context: dict[str, Any] = {
        "title": rows[0].manifest.data.name,
        "about": row_tables.opening(rows),
        "verdict": verdict_on(all_rows, decision),
        "caveats": caveats_of(best, footnote_mark="") if decision else data_notes(rows),
        "rows": shown,
        "table": _figures_table(shown),
        "folded": _folded_rows(shown, decision.shortlist if decision else ()),
        "legend": row_tables.legend(shown),
        "notes": row_tables.notes_by_row(shown),
        "left_out": row_tables.left_out_table(all_rows),
        "has_frontier": chart is not None,
        "runs": [
            (commands_to_repeat(run), run[0].manifest.invocations[-1]) for run in runs.values()
        ],
        "style": (PAGE_FOLDER / "report.css").read_text("utf-8"),
        "script": "\n".join((PAGE_FOLDER / name).read_text("utf-8") for name in SCRIPTS),
    }
    if decision:
        dataset = best.judged_images
        suspects = suspects_in(best.dataset, shown, MAX_SUSPECTS_SHOWN)
        context |= {
            "best": best,
            "analysed": _analyse_shortlist(decision, shown, with_images, script_data),
            "classes": [
                dataset.class_names[label] for label in page_data.commonest_classes(dataset)
            ],
            "failures": failure_blocks(all_rows, wide=True),
            "suspects": [
                page_data.suspect_crop(each, best.dataset, with_images) for each in suspects
            ],
            "library": charts.chart_library(),
        }
    # Escaping "<" keeps a name in the data from ending its script element.
    data = msgspec.json.encode(script_data).decode().replace("<", "\\u003c")
    write_file(page, _template().render(context, data=data))
    if chart:
        title = f"{data_line(rows[0].manifest)} {row_tables.hardware_of(plotted(shown))}"
        charts.write_picture(chart, title, picture)


def _template() -> jinja2.Template:
    """Load report.html, with the filters and tests that it uses."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE_FOLDER), autoescape=True, trim_blocks=True
    )
    environment.tests["table"] = lambda block: isinstance(block, Table)
    for function in counted, points, figure, per_image, report_command:
        environment.filters[function.__name__] = function
    return environment.get_template("report.html")


def report_command(row: Row) -> str:
    """Return the command that writes a report on this row alone."""
    return shlex.join(["detbench", "report", f"{row.run_folder}:{row.number}", "--out", "row.html"])


def _best_first(row: Row) -> tuple[float, float]:
    """Return a sort key: the highest AP first, and then the fastest network.

    A row that cannot ship gets 1, which sorts after every negated AP.
    """
    return -row.judged.ap.value if row.can_ship else 1, row.latency.stages.get("network", np.inf)


def _figures_table(rows: Sequence[Row]) -> Table:
    """Return the numeric columns of the results table, starting with `FIRST_COLUMNS`."""
    headers, lines, text_columns = row_tables.results_table(rows, wide=True)
    order = sorted(range(text_columns, len(headers)), key=lambda i: headers[i] not in FIRST_COLUMNS)
    # "±" no longer follows "AP", so it needs a fuller name.
    names = ["AP ±" if headers[i] == "±" else headers[i] for i in order]
    return Table(names, [[line[i] for i in order] for line in lines])


def _folded_rows(rows: Sequence[Row], shortlist: Sequence[Row]) -> set[Row]:
    """Return the rows that the table hides at first: near-duplicates, and those far down the list.

    The shortlist gets the first places, and a failed row is never hidden.
    """
    visible: list[Row] = []
    for row in (*shortlist, *rows):
        is_new = not any(other is row or _are_alike(row, other) for other in visible)
        if row.status == "failed" or (is_new and len(visible) < MAX_UNFOLDED_ROWS):
            visible.append(row)
    return set(rows) - set(visible)


def _are_alike(row: Row, other: Row) -> bool:
    """Return whether two rows have the same detector, and about the same AP and speed."""
    faster, slower = sorted((slowness(row), slowness(other)))
    return (
        row.label.detector == other.label.detector
        and abs(row.judged.ap.value - other.judged.ap.value) <= TIE
        and slower <= SAME_SPEED_RATIO * faster
    )


def _analyse_shortlist(
    decision: Decision, shown: Sequence[Row], with_images: bool, script_data: dict[str, Any]
) -> dict[Row, dict[str, Any]]:
    """Return the template's text on each shortlisted row, and add the drawings to `script_data`.

    The best row is drawn beside one rival, from another detector if there is one. Every other row
    is drawn beside the best.
    """
    entries = dict(zip(shown, script_data["rows"], strict=True))
    texts = {}
    detections = {}
    for row in decision.shortlist:
        point = decision.assess(row).point
        diagnosis = RowDiagnosis(row, point)
        sweep = row.stored.sweep()
        texts[row] = {
            "findings": diagnosis.findings(),
            "losses": diagnosis.losses(),
            "classes": diagnosis.class_table(),
            "confusions": diagnosis.confusion_table(),
            "threshold": threshold_sentence(point.as_record()),
            "misses_goal": np.isfinite(point.score) and not point.is_usable,
            "sweep": sweep_blocks(sweep) if sweep else [],
        }
        entries[row] |= page_data.curves_of(diagnosis.evaluation)
        detections[row] = page_data.KeptDetections(diagnosis.evaluation, diagnosis.thresholds)
        del diagnosis  # An evaluation is large, so keep only one in memory at a time.

    best, *others = decision.shortlist
    rival = max(others, key=lambda row: row.label.detector != best.label.detector, default=None)
    examples = page_data.example_images(detections[best], detections[rival] if rival else None)
    explored = page_data.image_to_explore(best)
    for row, kept in detections.items():
        other = rival if row is best else best
        entries[row] |= {
            "other": shown.index(other) if other else None,
            "boxes": [kept.boxes_on(image) for image in examples],
            "candidates": page_data.candidates_of(row, explored) if row.has_candidates else None,
            # The NMS explorer's score slider starts at the lowest score that is kept.
            "threshold": kept.boxes.scores.min(initial=1).item(),
        }
    script_data |= {
        "examples": [
            page_data.thumbnail(best.judged_images, image, with_images) for image in examples
        ],
        "explored": page_data.thumbnail(best.dataset, explored, with_images) | {"at": explored},
        "curves": charts.curve_chart("recall", "precision"),
        "calibration": charts.curve_chart("score", "share that are right", has_diagonal=True),
    }
    return texts
