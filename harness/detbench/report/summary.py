"""A run's table for people: the terminal's last word, and results.md."""

from collections.abc import Callable, Sequence

from detbench.datasets.built_in import SMOKE_TEST
from detbench.report.blocks import Block, Code, Table
from detbench.report.formats import EMPTY, counted, figure, is_missing, points
from detbench.run.columns import SETTINGS, setting_words, varying
from detbench.run.folder import Row, Run

FLAGS = {
    "busy": "other processes used the processor",
    "throttled": "the processor was throttled",
    "drifting": "calls got slower or faster along the way",
}


def data_line(run: Run) -> str:
    data = run.manifest.data
    line = f"{data.name} {data.split}".rstrip() + f", {counted(data.images, 'photo')}."
    return f"{line} {SMOKE_TEST}" if run.manifest.config.data == "sample" else line


def plan_lines(run: Run) -> list[str]:
    """What is about to run."""
    cells, config = run.manifest.cells, run.manifest.config
    rows = counted(sum(len(cell.nms) for cell in cells), "row")
    lines = [f"Plan: {rows} on {data_line(run)}"]
    for name in ("detector", "device", "runtime", "precision", "threads", "batch", "size"):
        values = dict.fromkeys(str(getattr(cell, name)) for cell in cells if getattr(cell, name))
        lines += [f"  {name + ':':11}{', '.join(values)}"] * bool(values)
    lines += [f"  {'nms:':11}{', '.join(config.nms)}"] * bool(config.nms)
    return lines + [f"  {'repeats:':11}{config.repeats}"] * (config.repeats > 1)


def shared_settings(run: Run) -> str:
    """The settings that every row has, which the rows' names leave out."""
    row = next((row for row in run.rows if row["device"]), None)
    names = [name for name in SETTINGS[2:] if name not in varying(run.table)]
    words = (
        [w + " NMS" * (w == row["nms"]) for w in setting_words(row.values, names)] if row else []
    )
    hardware = sorted({row["hardware"] for row in run.rows} - {""})
    return " ".join(f"{part}." for part in ("; ".join(hardware), ", ".join(words)) if part)


def _half_width(row: Row) -> str:
    return EMPTY if row["AP_low"] is None else points((row["AP_high"] - row["AP_low"]) / 2)


def _figure_of(column: str) -> Callable[[Row], str]:
    return lambda row: figure(row[column])


def results_table(rows: Sequence[Row], wide: bool) -> Table:
    """Columns that no row fills are left out."""
    columns: dict[str, Callable[[Row], str]] = {
        "AP": lambda row: points(row["AP"]),
        "±": _half_width,
        "ΔAP": lambda row: points(row["AP_change"], signed=True),
        "AP50": lambda row: points(row["AP50"]),
        "mask AP": lambda row: points(row["mask_AP"]),
        "net ms": _figure_of("network_ms"),
        "p50 ms": _figure_of("p50_ms"),
        "p95 ms": _figure_of("p95_ms"),
        "img/s": _figure_of("images_per_s"),
        "MB": _figure_of("peak_mb"),
    }
    if wide:
        columns["GPU MB"] = _figure_of("gpu_peak_mb")
        columns["M params"] = lambda row: figure(row["parameters"] and row["parameters"] / 1e6)
        columns["GFLOPs"] = _figure_of("gflops")
    cells = {header: [show(row) for row in rows] for header, show in columns.items()}
    cells = {header: own for header, own in cells.items() if set(own) != {EMPTY}}
    first = [[row["row"] for row in rows], [row.name for row in rows]]
    status = [row["status"] + "*" * bool(row["flags"]) for row in rows]
    return Table(
        ["#", "detector", "status", *cells],
        list(zip(*first, status, *cells.values(), strict=True)),
        3,
    )


def notes(rows: Sequence[Row]) -> list[str]:
    """Each distinct note once, with the rows that it is about."""
    about: dict[str, list[str]] = {}
    for row in rows:
        flagged = " and ".join(FLAGS.get(flag, flag) for flag in row["flags"].split())
        deploys = row["nms"] == "deploy" and row.scored
        floor = "deploy drops low scores, so its AP is below the one that papers give." * deploys
        for note in filter(None, [row["note"], floor, flagged and f"* While timing, {flagged}."]):
            about.setdefault(note, []).append(str(row["row"]))
    return [f"Row{'s' * (len(own) > 1)} {', '.join(own)}: {note}" for note, own in about.items()]


def legend(rows: Sequence[Row]) -> str:
    gaps = [row["cross_check_gap"] for row in rows if row["cross_check_gap"] is not None]
    said = (
        [f"AP is in points, ± its 95% interval; the largest gap to pycocotools is {max(gaps):.0e}."]
        if gaps
        else []
    )
    if any(not is_missing(row["AP_change"]) for row in rows):
        said.append("ΔAP is the change from torch fp32.")
    if any((row["batch"] or 1) > 1 for row in rows):
        said.append("Times are per call, that is, per whole batch.")
    if any(row["status"] == "untrained" for row in rows):
        said.append("Untrained rows time seeded weights, and only as far as the network.")
    return " ".join(said).replace("is 0e+00", "is 0")


def summary(run: Run, wide: bool = False) -> list[Block]:
    blocks: list[Block] = [f"{data_line(run)} {shared_settings(run)}".rstrip()]
    blocks += [results_table(run.rows, wide), legend(run.rows), notes(run.rows)]
    if wide:
        versions = ", ".join(f"{name} {number}" for name, number in run.manifest.versions.items())
        blocks += [
            f"Run on {run.manifest.created[:10]} with {versions}:",
            Code(run.manifest.command),
        ]
    return blocks
