"""report.html: one file that works offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from detbench.core.files import write_file
from detbench.decide.ranking import (
    TIE,
    ap_change,
    by_accuracy,
    frontier,
    per_image,
    plotted,
    slowness,
    tied_best,
)
from detbench.decide.suspects import suspects_in
from detbench.render import details, summary
from detbench.render.blocks import Table
from detbench.render.data import data_line
from detbench.render.formats import change, figure, points, with_bounds
from detbench.render.frontier import COLOURS, draw_frontier
from detbench.render.slices import failure_blocks
from detbench.render.suspects import SHOWN, suspect_crops
from detbench.render.sweeps import sweep_blocks
from detbench.results.basis import on_one_basis
from detbench.results.comparability import require_same_data
from detbench.results.row import Row
from detbench.results.table import columns_of

PAGE = Path(__file__).with_name("page")
SCRIPTS = ("charts.js", "images.js", "report.js")
MOST_DETAILED, MOST_EXPLORED = 60, 6  # rows, the most accurate first
NOTABLY_FASTER = 1.05
CHARTED = ("row", "status", "hardware")


def write_page(rows: Sequence[Row], page: Path, picture: Path, with_images: bool) -> None:
    require_same_data(rows, "share a report")
    manifests = {row.run_folder.resolve(): row.manifest for row in rows}
    dropped = summary.dropped_table(rows)
    settings, rows = summary.shared_settings(rows), on_one_basis(rows)
    failures, rows = failure_blocks(rows, wide=True), summary.listed(rows) or rows
    ranked = by_accuracy([row for row in rows if row.can_ship])
    suspects = suspects_in(ranked[0].dataset, ranked, SHOWN) if ranked else []
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE), autoescape=True, trim_blocks=True
    )
    pages.tests["table"] = lambda block: isinstance(block, Table)
    data = msgspec.json.encode(_page_data(rows, ranked, with_images)).decode()
    about_data = data_line(rows[0].manifest)
    content = pages.get_template("report.html").render(
        title=rows[0].manifest.data.name,
        data_line=about_data,
        settings=settings,
        dropped=dropped,
        failures=failures,
        suspects=suspect_crops(suspects, rows[0].dataset, with_images),
        verdict=verdict(ranked),
        table=summary.results_table(rows, wide=True),
        legend=summary.legend(rows),
        notes=summary.notes(rows),
        sweeps=[(row.name, sweep_blocks(found)) for row in ranked if (found := row.stored.sweep())],
        invocations=[
            (folder.name, invocation)
            for folder, manifest in manifests.items()
            for invocation in manifest.invocations
        ],
        data=data.replace("<", "\\u003c"),  # so that no name can end its script element
        style=(PAGE / "report.css").read_text("utf-8"),
        script="\n".join((PAGE / name).read_text("utf-8") for name in SCRIPTS),
    )
    write_file(page, content)
    if plotted(rows):
        hardware = "; ".join(sorted({row.execution.hardware for row in plotted(rows)}))
        draw_frontier(rows, f"{about_data} {hardware}", picture)


def verdict(ranked: Sequence[Row]) -> list[str]:
    """The most accurate row, the fastest that is as good, and the fastest of all."""
    if not ranked:
        return ["No row has an accuracy, so there is nothing to choose by."]
    best, *others = ranked
    heading = "Most accurate"
    if len(tied := tied_best(ranked)) > 1 and best.latency.p50.is_known:
        heading += f" (the fastest of {len(tied)} within {points(TIE)} of the best AP)"
    ap = "AP" if len(best.basis) == len(best.dataset) else "clean AP"
    lines = [f"{heading}: {best.name}, with {ap} {with_bounds(best.judged.ap)}{_speed(best)}."]
    faster = [
        row
        for row in sorted(plotted(others), key=slowness)
        if row.execution.hardware == best.execution.hardware
        and slowness(row) < slowness(best) / NOTABLY_FASTER
    ]
    headings = dict.fromkeys(faster[:1], "Fastest")
    if equal := next((row for row in faster if not ap_change(best, row).excludes_zero), None):
        headings[equal] = "Fastest that these images cannot tell from it"
    for row, heading in reversed(headings.items()):
        lines.append(
            f"{heading}: {row.name}{_speed(row)}, {slowness(best) / slowness(row):.1f} times as "
            f"fast, for AP {change(ap_change(best, row))}."
        )
    if others and not headings:
        row = others[0]
        lines.append(f"Next: {row.name}{_speed(row)}, for AP {change(ap_change(best, row))}.")
    return lines


def _speed(row: Row) -> str:
    return f" at {figure(per_image(row).value)} ms an image" if row.latency.p50.is_known else ""


def _best_of_each_detector(ranked: Sequence[Row]) -> list[Row]:
    best: dict[str, Row] = {}
    for row in ranked:
        best.setdefault(row.label.detector, row)
    return list(best.values())


def _page_data(rows: Sequence[Row], ranked: Sequence[Row], with_images: bool) -> dict[str, Any]:
    dataset, unbeaten = rows[0].dataset, set(frontier(rows))
    thumbnails = details.Thumbnails(dataset, with_images)
    rivals = _best_of_each_detector(ranked)[:2]
    if len(rivals) == 1 and len(ranked) > 1:
        rivals.append(ranked[-1])
    analysed, shown = {}, []
    for row in dict.fromkeys([*rivals, *ranked[:MOST_DETAILED]]):
        analysed[row], boxes = details.analyse(row)
        if row in rivals:
            shown.append(boxes)
    explored = _best_of_each_detector([row for row in ranked if row.has_candidates])
    commonest = details.commonest_classes(dataset, details.CURVE_CLASSES)
    return {
        "colours": COLOURS,
        "classes": [dataset.class_names[label] for label in commonest],
        "other_classes": int((dataset.objects_per_class() > 0).sum()) > details.CONFUSION_CLASSES,
        "rows": [_row_data(row, row in unbeaten, analysed.get(row)) for row in rows],
        "rivals": [row.name for row in rivals],
        "disagreements": details.disagreements(shown[0], shown[1], thumbnails) if shown[1:] else [],
        "explorers": [details.explorer(row, thumbnails) for row in explored[:MOST_EXPLORED]],
        "images": thumbnails.embedded,
    }


def _row_data(row: Row, is_unbeaten: bool, analysis: dict[str, Any] | None) -> dict[str, Any]:
    columns = columns_of(row)
    return {name: columns[name] for name in columns if name in CHARTED or name.endswith("_ms")} | {
        **dict(zip(("AP", "AP_low", "AP_high"), row.judged.ap, strict=True)),
        **dict(zip(("p50_ms", "p50_low_ms", "p50_high_ms"), per_image(row), strict=True)),
        "name": row.name,
        "detector": row.label.detector,
        "frontier": is_unbeaten,
        "details": analysis,
    }
