"""Build the tables of a run's rows, and the notes under them.

A *row* is one setting of a detector, with its results.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from detbench.core.errors import counted, some_of
from detbench.metrics.latency import FEWEST_CALLS
from detbench.models.setting import DEPLOY, NATIVE
from detbench.reports.blocks import Table
from detbench.reports.data_notes import data_line
from detbench.reports.figures import EMPTY, figure, points
from detbench.runs.baselines import uncorrupted_row
from detbench.runs.row import Row
from detbench.runs.row_names import NAME_PARTS, axis_values, axis_words, varying_axes
from detbench.runs.run import Run
from detbench.suppression.recipe import DEPLOY_FLOOR

# Set by judgement: a first call of over this many times the p50 gets a note.
SLOW_FIRST_CALL_RATIO = 1.5
LEFT_OUT_STATUSES = ("skipped", "dropped")
TIMING_FLAG_CAUSES = {
    "busy": "other processes used the processor",
    "throttled": "the processor was throttled",
    "drifting": "calls got slower or faster along the way",
}
COLUMNS: dict[str, Callable[[Row], str]] = {
    "AP": lambda row: points(row.accuracy.ap.value),
    "±": lambda row: points((row.accuracy.ap.high - row.accuracy.ap.low) / 2),
    "clean AP": lambda row: points(row.accuracy.ap_without_copies.value),
    "ΔAP": lambda row: points(row.accuracy.change.value, signed=True),
    "AP50": lambda row: points(row.accuracy.metrics.get("AP50")),
    "mask AP": lambda row: points(row.accuracy.mask_ap),
    "net ms": lambda row: figure(row.latency.stages.get("network")),
    "p50 ms": lambda row: figure(row.latency.p50.value),
    "p95 ms": lambda row: figure(row.latency.p95.value),
    "img/s": lambda row: figure(row.latency.images_per_s),
    "MB": lambda row: figure(row.memory.peak_mb),
}
# These columns are added in results.md and report.html, which have more room than a terminal.
WIDE_COLUMNS: dict[str, Callable[[Row], str]] = {
    "px": lambda row: str(row.execution.size or row.setting.size or EMPTY),
    "p99 ms": lambda row: figure(row.latency.p99.value),
    "new shape ms": lambda row: figure(row.latency.first_shape_ms),
    "GPU MB": lambda row: figure(row.memory.gpu_peak_mb),
    "M params": lambda row: figure((row.execution.parameters or math.nan) / 1e6),
    "GFLOPs": lambda row: figure(row.execution.gflops),
}


def plan_lines(run: Run, numbers: Sequence[int]) -> list[str]:
    """Describe the rows that are about to run, given by their numbers, with a line per axis."""
    rows = [run.rows[number - 1] for number in numbers]
    lines = [f"Plan: {counted(len(rows), 'row')} on {data_line(run.manifest)}"]
    if finished := len(run.rows) - len(rows):
        lines[0] += f" The run keeps {counted(finished, 'other row')}."
    values = [{"detector": row.setting.detector, **axis_values(row)} for row in rows]
    for name in ("detector", *NAME_PARTS):
        distinct = list(
            dict.fromkeys(str(row_values[name]) for row_values in values if row_values[name])
        )
        if distinct not in ([], [NATIVE]):
            lines.append(f"  {name + ':':11}{some_of(distinct, 24)}")
    if (repeats := max((row.plan.repeats for row in rows), default=0)) > 1:
        lines.append(f"  {'repeats:':11}{repeats}")
    return lines


def named(row: Row) -> str:
    """Name a row within a sentence, as in `row 3, yolo11n 640`."""
    return f"row {row.reference}, {row.name}"


def numbered(rows: Sequence[Row], most: int = 6) -> str:
    """Refer to rows within a sentence, as in `row 3` or `rows 3, 4`, with up to `most` numbers."""
    noun = "row" if len(rows) == 1 else "rows"
    return f"{noun} {some_of([row.reference for row in rows], most)}"


def opening(rows: Sequence[Row]) -> str:
    """Describe the data, the hardware, and the shared settings that the rows' names leave out."""
    shared = []
    if row := next((row for row in rows if not row.setting.is_file), None):
        varying = varying_axes(rows)
        words = axis_words(row, [axis for axis in NAME_PARTS if axis not in varying])
        shared = [f"{word} NMS" if word == row.label.nms else word for word in words]
    sentences = [f"{part}." for part in (hardware_of(rows), ", ".join(shared)) if part]
    return " ".join([data_line(rows[0].manifest), *sentences])


def hardware_of(rows: Sequence[Row]) -> str:
    """List the distinct hardware that the rows ran on."""
    return "; ".join(sorted({row.execution.hardware for row in rows} - {""}))


def results_table(rows: Sequence[Row], wide: bool = False) -> Table:
    """Tabulate the rows' results, leaving out any column that is empty in all of them.

    An asterisk after a row's status means that its timing was disturbed.
    """
    columns = COLUMNS | WIDE_COLUMNS if wide else COLUMNS
    cells = {header: [show(row) for row in rows] for header, show in columns.items()}
    filled = {header: column for header, column in cells.items() if set(column) != {EMPTY}}
    lines = [
        [row.reference, row.name, f"{row.status}*" if row.latency.flags else row.status, *figures]
        for row, *figures in zip(rows, *filled.values(), strict=True)
    ]
    return Table(["#", "detector", "status", *filled], lines, left=3)


def listed(rows: Sequence[Row]) -> list[Row]:
    """Return the rows of the main table. Skipped, dropped and corrupted rows have their own."""
    return [
        row
        for row in rows
        if row.status not in LEFT_OUT_STATUSES
        and not (row.setting.corruption and row.is_scored and uncorrupted_row(row, rows))
    ]


def left_out_table(rows: Sequence[Row]) -> Table:
    """Tabulate the skipped and dropped rows, with the reason for each."""
    lines = [
        [f"{row.reference}. {row.name}", " ".join(row_notes(row)), figure(row.latency.p50.value)]
        for row in rows
        if row.status in LEFT_OUT_STATUSES
    ]
    return Table(["row", "why", "p50 ms"], lines, left=2)


def row_notes(row: Row, footnote_mark: str = "* ") -> list[str]:
    """Return a sentence for each caveat on a row's results.

    `footnote_mark` starts the note on disturbed timing, to match the asterisk in `results_table`.
    """
    texts = [caveat.text for caveat in row.caveats]
    if row.setting.nms == DEPLOY and row.is_scored:
        texts.append(
            f"The recipe deploy keeps scores from {DEPLOY_FLOOR}, as an application would, "
            "so its AP is lower."
        )
    if row.latency.flags:
        causes = " and ".join(TIMING_FLAG_CAUSES.get(flag, flag) for flag in row.latency.flags)
        texts.append(f"{footnote_mark}While timing, {causes}.")
    if row.latency.first_shape_ms > SLOW_FIRST_CALL_RATIO * row.latency.p50.value:
        texts.append(
            f"Its first call on a new image shape takes {figure(row.latency.first_shape_ms)} ms."
        )
    return texts


def notes_by_row(rows: Sequence[Row], noun: str = "Row") -> list[str]:
    """Return each distinct note once, after the rows that it is about, as in `Rows 1, 2: ...`."""
    rows_by_note: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        for text in row_notes(row):
            rows_by_note[text].append(row.reference)
    return [
        f"{noun}{'s' if len(numbers) > 1 else ''} {some_of(numbers, 12)}: {text}"
        for text, numbers in rows_by_note.items()
    ]


def legend(rows: Sequence[Row]) -> str:
    """Explain the columns of `results_table`, as far as these rows need it."""
    sentences = []
    scored = [row for row in rows if row.accuracy.ap.is_known]
    if gaps := [row.accuracy.cross_check_gap for row in scored]:
        gap = f"{max(gaps):.0e}" if max(gaps) else "0"
        is_partial = any((row.accuracy.cross_check_images or 0) < row.images for row in scored)
        where = "pycocotools, on a sample," if is_partial else "pycocotools"
        sentences.append(
            f"AP is in points, ± its 95% interval; the largest gap to {where} is {gap}."
        )
    if any(row.accuracy.change.is_known for row in rows):
        runtime = next((row.setting.runtime for row in rows if row.plan.is_baseline), "plain")
        sentences.append(f"ΔAP is the change from {runtime} fp32.")
    if any(row.latency.p50.is_known and not row.latency.p95.is_known for row in rows):
        sentences.append(f"p95 needs {FEWEST_CALLS[95]} timed calls.")
    if any(row.setting.batch > 1 for row in rows):
        sentences.append("Times are per call, that is, per whole batch.")
    if any(row.status == "untrained" for row in rows):
        sentences.append("Untrained rows time random weights, and only as far as the network.")
    return " ".join(sentences)
