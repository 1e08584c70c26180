"""report.html: one file that works offline."""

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
from detbench.reports import charts, page_data as details, tables as summary
from detbench.reports.blocks import Table
from detbench.reports.data_notes import data_line, data_notes
from detbench.reports.diagnoses import RowDiagnosis
from detbench.reports.figures import figure, points, with_bounds
from detbench.reports.repeating import commands_to_repeat
from detbench.reports.slices import failure_blocks
from detbench.reports.suspects import SHOWN, suspect_crops
from detbench.reports.sweeps import sweep_blocks
from detbench.reports.terms import threshold_sentence
from detbench.reports.verdict import caveats_of, verdict_on
from detbench.runs.comparability import on_common_images, require_same_data
from detbench.runs.row import Row

PAGE = Path(__file__).with_name("page")
SCRIPTS = ("images.js", "report.js")
FIRST_COLUMNS = ("AP", "p50 ms", "p95 ms")  # which a phone has room for
MOST_UNFOLDED, AS_FAST = 15, 1.1


def write_page(rows: Sequence[Row], page: Path, picture: Path, with_images: bool) -> None:
    require_same_data(rows, "share a report")
    found = decide(rows)
    everything = found.rows if found else on_common_images(rows)
    shown = sorted(summary.listed(everything) or everything, key=_best_first)
    if found:
        shown = list(dict.fromkeys([found.nearest, *shown]))
    drawings = Drawings(found, with_images)
    analysed = {row: drawings.analyse(row, found) for row in found.shortlist} if found else {}
    suspects = suspects_in(shown[0].dataset, shown, SHOWN) if found else []
    runs = {row.run_folder: [r for r in rows if r.run_folder == row.run_folder] for row in rows}
    chart = charts.frontier_chart(shown, shown[0])
    content = (
        _templates()
        .get_template("report.html")
        .render(
            title=rows[0].manifest.data.name,
            about=summary.opening(rows),
            verdict=verdict_on(everything, found),
            best=found and found.nearest,
            doubts=caveats_of(found.nearest) if found else data_notes(rows),
            rows=shown,
            table=_table(shown),
            folded=_folded(shown, found),
            legend=summary.legend(shown),
            notes=summary.notes_by_row(shown),
            left_out=summary.left_out_table(everything),
            has_frontier=chart is not None,
            analysed=analysed,
            classes=drawings.class_names,
            failures=failure_blocks(everything, wide=True),
            suspects=suspect_crops(suspects, shown[0].dataset, with_images),
            runs=[
                (commands_to_repeat(own), own[0].manifest.invocations[-1]) for own in runs.values()
            ],
            data=_as_script(drawings.data(shown) | {"frontier": chart}),
            style=(PAGE / "report.css").read_text("utf-8"),
            library=charts.chart_library() if found else "",
            script="\n".join((PAGE / name).read_text("utf-8") for name in SCRIPTS),
        )
    )
    write_file(page, content)
    if chart:
        hardware = "; ".join(sorted({row.execution.hardware for row in plotted(shown)}))
        charts.write_picture(chart, f"{data_line(rows[0].manifest)} {hardware}", picture)


def _templates() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE), autoescape=True, trim_blocks=True
    )
    pages.tests["table"] = lambda block: isinstance(block, Table)
    helpers = counted, points, figure, with_bounds, per_image, _report_command
    pages.filters |= {helper.__name__.lstrip("_"): helper for helper in helpers}
    return pages


def _report_command(row: Row) -> str:
    return shlex.join(["detbench", "report", f"{row.run_folder}:{row.number}", "--out", "row.html"])


def _as_script(data: object) -> str:
    """JSON in which no name can end its script element."""
    return msgspec.json.encode(data).decode().replace("<", "\\u003c")


def _best_first(row: Row) -> tuple[float, float]:
    return -row.judged.ap.value if row.can_ship else 1, row.latency.stages.get("network", np.inf)


def _table(rows: Sequence[Row]) -> Table:
    headers, lines, left = summary.results_table(rows, wide=True)
    figures = list(range(left, len(headers)))
    figures.sort(key=lambda at: headers[at] not in FIRST_COLUMNS)
    headers = [header.replace("±", "AP ±") for header in headers]
    return Table([headers[at] for at in figures], [[line[at] for at in figures] for line in lines])


def _folded(rows: Sequence[Row], found: Decision | None) -> set[Row]:
    """Those that are all but the same as a row above, and those far down. Never a failed one."""
    kept: list[Row] = []
    for row in (*(found.shortlist if found else ()), *rows):
        is_new = not any(other is row or _are_alike(row, other) for other in kept)
        if row.status == "failed" or (is_new and len(kept) < MOST_UNFOLDED):
            kept.append(row)
    return set(rows) - set(kept)


def _are_alike(row: Row, other: Row) -> bool:
    quicker, slower = sorted((slowness(row), slowness(other)))
    return (
        row.label.detector == other.label.detector
        and abs(row.judged.ap.value - other.judged.ap.value) <= TIE
        and slower <= AS_FAST * quicker
    )


class Drawings:
    """Gathers what the script draws, row by row, so that one evaluation is in memory at a time."""

    def __init__(self, found: Decision | None, with_images: bool) -> None:
        self._shortlist: Sequence[Row] = found.shortlist if found else ()
        self._with_images = with_images
        self._drawn: dict[Row, dict[str, Any]] = {}
        self._boxes: dict[Row, details.Confident] = {}
        judged_images = found.nearest.judged_images if found else None
        labels = details.commonest_classes(judged_images) if judged_images else ()
        self.class_names = (
            [judged_images.class_names[label] for label in labels] if judged_images else []
        )

    def analyse(self, row: Row, decision: Decision) -> dict[str, Any]:
        """Return what the template writes about a row."""
        point = decision.assess(row).point
        diagnosis = RowDiagnosis(row, point)
        sweep = row.stored.sweep()
        self._drawn[row] = details.curves_of(diagnosis.evaluation)
        self._boxes[row] = details.Confident.of(diagnosis.evaluation, diagnosis.thresholds)
        return {
            "findings": diagnosis.findings(),
            "losses": diagnosis.losses(),
            "classes": diagnosis.class_table(),
            "confusions": diagnosis.confusion_table(),
            "threshold": threshold_sentence(point.as_record()),
            "misses_goal": np.isfinite(point.score) and not point.is_usable,
            "sweep": sweep_blocks(sweep) if sweep else [],
        }

    def data(self, rows: Sequence[Row]) -> dict[str, Any]:
        described: list[dict[str, Any]] = [{"name": row.name, "key": row.reference} for row in rows]
        if not self._shortlist:
            return {"rows": described}
        best, *others = self._shortlist
        rival = max(others, key=lambda r: r.label.detector != best.label.detector, default=None)
        examples = details.telling_images(self._boxes[best], self._boxes[rival] if rival else None)
        explored = details.image_to_explore(best)
        for row, drawn in self._drawn.items():
            other = rival if row is best else best
            described[rows.index(row)] |= drawn | {
                "other": rows.index(other) if other else None,
                "boxes": [self._boxes[row].drawn(image) for image in examples],
                "candidates": details.candidates_of(row, explored) if row.has_candidates else None,
                "threshold": self._boxes[row].boxes.scores.min(initial=1).item(),
            }
        return {
            "rows": described,
            "examples": [
                details.thumbnail(best.judged_images, at, self._with_images) for at in examples
            ],
            "explored": details.thumbnail(best.dataset, explored, self._with_images)
            | {"at": explored},
            "curves": charts.curve_chart("recall", "precision"),
            "calibration": charts.curve_chart("score", "share that are right", has_diagonal=True),
        }
