"""report.html: one file that works offline."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from detbench.core.errors import DetbenchError
from detbench.core.files import write_file
from detbench.report import details, summary
from detbench.report.blocks import Table, to_markdown
from detbench.report.compare import other_data
from detbench.report.formats import bounds, change, figure, points
from detbench.report.frontier import COLOURS, draw_frontier, frontier, placed
from detbench.report.pick import by_accuracy, rivals, slowness
from detbench.report.sweeps import sweep_blocks
from detbench.run.columns import as_table, detector_names, setting_names
from detbench.run.folder import Row, Run

PAGE = Path(__file__).with_name("page")
SCRIPTS = ("charts.js", "photos.js", "report.js")
MOST_DETAILED, MOST_EXPLORED = 60, 6  # rows, the most accurate first


def write_reports(run: Run) -> None:
    """Everything in a run folder that is for people."""
    write_file(run.folder / "results.md", to_markdown(summary.summary(run, wide=True)))
    write_page(
        run.rows,
        run.folder / "report.html",
        run.folder / "frontier.png",
        run.manifest.config.photos,
    )


def write_page(rows: Sequence[Row], page: Path, picture: Path, photos: bool) -> None:
    runs = list({id(row.run): row.run for row in rows}.values())
    for row in rows:
        if cause := other_data(rows[0], row):
            raise DetbenchError(
                f"{rows[0].run.folder} and {row.run.folder} cannot share a report: {cause}"
            )
    if len(runs) > 1:
        rows = _renamed(rows)
    ranked = sorted((row for row in rows if row.scored), key=by_accuracy)
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE), autoescape=True, trim_blocks=True
    )
    pages.tests["table"] = lambda block: isinstance(block, Table)
    # With "<" escaped, no name in the data can end its script element.
    data = msgspec.json.encode(_page_data(rows, ranked, photos)).decode().replace("<", "\\u003c")
    content = pages.get_template("report.html").render(
        title=runs[0].manifest.data.name,
        data_line=summary.data_line(runs[0]),
        settings=summary.shared_settings(runs[0]) if len(runs) == 1 else "",
        verdict=verdict(ranked),
        table=summary.results_table(rows, wide=True),
        legend=summary.legend(rows),
        notes=summary.notes(rows),
        sweeps=[(row.name, blocks) for row in ranked if (blocks := sweep_blocks(row))],
        runs=runs,
        data=data,
        style=(PAGE / "report.css").read_text("utf-8"),
        script="\n".join((PAGE / name).read_text("utf-8") for name in SCRIPTS),
    )
    write_file(page, content)
    if placed(rows):
        hardware = "; ".join(sorted({row["hardware"] for row in placed(rows)}))
        draw_frontier(rows, f"{summary.data_line(runs[0])} {hardware}", picture)


def _renamed(rows: Sequence[Row]) -> list[Row]:
    """Names that tell rows apart across runs too."""
    table = as_table([row.values for row in rows])
    named = zip(rows, detector_names(table), setting_names(table), strict=True)
    return [
        replace(row, detector=name, setting=f"{setting} ({row.run.name})".strip())
        for row, name, setting in named
    ]


def verdict(ranked: Sequence[Row]) -> list[str]:
    """The most accurate row, the fastest that is as good, and the fastest of all."""
    if not ranked:
        return ["No row has an accuracy, so there is nothing to choose by."]
    best = ranked[0]

    def speed(row: Row) -> str:
        return f" at {figure(row['p50_ms'])} ms" if row["p50_ms"] else ""

    said = [
        f"Most accurate: {best.name}, with AP {points(best['AP'])} "
        f"({bounds(best['AP_low'], best['AP_high'])}){speed(best)}."
    ]
    faster = [
        row
        for row in placed(ranked)
        if row["hardware"] == best["hardware"] and slowness(row) < slowness(best) / 1.05
    ]
    faster.sort(key=slowness)
    equal = next((row for row in faster if rivals(best, [row])), None)
    headings = dict.fromkeys(faster[:1], "Fastest")
    headings |= {equal: "Fastest that these photos cannot tell from it"} if equal else {}
    for row, heading in reversed(headings.items()):
        difference = change((row.resampled - best.resampled).interval())
        said.append(
            f"{heading}: {row.name}{speed(row)}, {slowness(best) / slowness(row):.1f} times as "
            f"fast, for AP {difference}."
        )
    if len(said) == 1 and ranked[1:]:
        difference = change((ranked[1].resampled - best.resampled).interval())
        said.append(f"Next: {ranked[1].name}{speed(ranked[1])}, for AP {difference}.")
    return said


def _page_data(rows: Sequence[Row], ranked: Sequence[Row], with_photos: bool) -> dict[str, Any]:
    dataset, best = rows[0].run.dataset, frontier(rows)
    photos = details.Photos(dataset, with_photos)
    by_detector = list({row.detector: row for row in reversed(ranked)}.values())
    by_detector.sort(key=ranked.index)
    rivals_shown = (by_detector if len(by_detector) > 1 else [*ranked[:1], *ranked[1:][-1:]])[:2]
    analysed, shown = {}, []
    for row in dict.fromkeys([*rivals_shown, *ranked[:MOST_DETAILED]]):
        analysed[row], boxes = details.analyse(row)
        shown += [boxes] * (row in rivals_shown)
    explored = {row.detector: row for row in reversed(ranked) if row.has_candidates}
    wanted = ("row", "status", "hardware", "AP", "AP_low", "AP_high")
    return {
        "colours": COLOURS,
        "classes": [
            dataset.class_names[at]
            for at in details.commonest_classes(dataset, details.CURVE_CLASSES)
        ],
        "other_classes": int((dataset.objects_per_class() > 0).sum()) > details.CONFUSION_CLASSES,
        "rows": [
            {
                name: value
                for name, value in row.values.items()
                if name in wanted or name.endswith("_ms")
            }
            | {
                "name": row.name,
                "detector": row.detector,
                "frontier": row in best,
                "details": analysed.get(row),
            }
            for row in rows
        ],
        "rivals": [each.row.name for each in shown],
        "disagreements": details.disagreements(shown[0], shown[1], photos)
        if len(shown) == 2
        else [],
        "explorers": [
            details.explorer(row, photos)
            for row in sorted(explored.values(), key=ranked.index)[:MOST_EXPLORED]
        ],
        "photos": photos.embedded,
    }
