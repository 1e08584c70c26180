"""The best row under a budget."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from detbench.core.errors import DetbenchError, suggestion
from detbench.report.blocks import Block, Code
from detbench.report.formats import bounds, change, figure, points
from detbench.report.summary import data_line, results_table
from detbench.run.folder import Row
from detbench.run.records import PREDICTIONS

_TIME, _MEMORY = {"ms": 1.0, "s": 1000.0}, {"mb": 1.0, "gb": 1024.0}
_RATE = dict.fromkeys(("", "/s", "fps", "img/s"), 1.0)
MEASURES = {  # name: column, the unit shown, and what each unit is worth in the column's
    "p50": ("p50_ms", " ms", _TIME),
    "p95": ("p95_ms", " ms", _TIME),
    "memory": ("peak_mb", " MB", _MEMORY),
    "gpu-memory": ("gpu_peak_mb", " MB", _MEMORY),
    "throughput": ("images_per_s", " img/s", _RATE),
    "ap": ("AP", "", {"": 0.01}),
    "ap50": ("AP50", "", {"": 0.01}),
}
AT_LEAST = ("throughput", "ap", "ap50")
SPEED = ("p50", "p95", "throughput")


class Limit(NamedTuple):
    measure: str
    bound: float = 0.0
    licence: str = ""

    def miss(self, row: Row) -> tuple[float, str]:
        """How far the row is from the limit, as a share of it, and why. 0 if it fits."""
        if self.measure == "licence":
            barred = self.licence in row["licence"].lower() or not row["licence"]
            return (1e6, f"its licence is {row['licence'] or 'not stated'}") if barred else (0, "")
        column, unit, _ = MEASURES[self.measure]
        value = 0.0 if column == "gpu_peak_mb" and row["device"] == "cpu" else row[column]
        if value is None:
            return 1e3, f"its {self.measure} was not measured"
        over = (self.bound - value if self.measure in AT_LEAST else value - self.bound) / self.bound
        show = points if self.measure.startswith("ap") else figure
        return max(
            0, over
        ), f"its {self.measure} is {show(value)}{unit}, against {show(self.bound)}"


def parse_budget(terms: Sequence[str]) -> list[Limit]:
    """Read terms such as `p95<=50ms`, `memory<=2GB`, `AP>=35` and `licence!=AGPL`."""
    limits = []
    for term in terms:
        text = term.lower().replace(" ", "").replace("≤", "<=").replace("≥", ">=")
        if barred := re.fullmatch(r"licen[cs]e!=(.+)", text):
            limits.append(Limit("licence", licence=barred[1]))
            continue
        found = re.fullmatch(r"([\w-]+)([<>])=?(\d*\.?\d+)(.*)", text)
        if not found or found[1] not in MEASURES or not float(found[3]):
            hint = suggestion(found[1], MEASURES) if found and found[1] not in MEASURES else ""
            raise DetbenchError(
                f"--budget {term!r}: write, in quotes, such as 'p95<=50ms', 'memory<=2GB', "
                f"'throughput>=30', 'AP>=35' or 'licence!=AGPL'.{hint}"
            )
        measure, sign, number, unit = found.groups()
        units, wanted = MEASURES[measure][2], ">" if measure in AT_LEAST else "<"
        if sign != wanted or unit not in units:
            raise DetbenchError(
                f"--budget {term!r}: write {measure}{wanted}={number}{next(iter(units))}"
            )
        if measure.startswith("ap") and float(number) < 1:
            raise DetbenchError(
                f"--budget {term!r}: AP is in points, such as {measure.upper()}>=35"
            )
        limits.append(Limit(measure, float(number) * units[unit]))
    return limits


def slowness(row: Row) -> float:
    return float(row["p50_ms"] or 1000 / (row["images_per_s"] or 1e-9))


def by_accuracy(row: Row) -> tuple[float, float]:
    """A sort key. Runtimes differ in AP's last digits, which must not outweigh speed."""
    return -round(row["AP"], 3), slowness(row)


def rivals(best: Row, rows: Sequence[Row]) -> list[Row]:
    """The other rows whose AP these photos cannot tell from this one's."""
    others = (row for row in rows if row is not best)
    return [row for row in others if not (row.resampled - best.resampled).interval().excludes_zero]


def pick(rows: Sequence[Row], limits: Sequence[Limit]) -> tuple[Row | None, list[Block]]:
    """The most accurate row that fits; or the fastest, if the budget sets AP and leaves speed."""
    scored = [row for row in rows if row.scored]
    if not scored:
        raise DetbenchError("No row has an accuracy to choose by; untrained rows never win")
    blocks: list[Block] = [data_line(rows[0].run)]
    misses = {row: [found for limit in limits if (found := limit.miss(row))[0]] for row in scored}
    fitting = [row for row in scored if not misses[row]]
    if not fitting:
        nearest = min(scored, key=lambda row: sum(share for share, _ in misses[row]))
        why = ", and ".join(reason for _, reason in misses[nearest])
        blocks.append(f"Nothing fits. The nearest is row {nearest['row']}, {nearest.name}: {why}.")
        return None, [*blocks, results_table([nearest], wide=False)]

    measures = {limit.measure for limit in limits}
    by_speed = bool(measures & {"ap", "ap50"}) and not measures.intersection(SPEED)
    fitting.sort(key=lambda row: (slowness(row) * by_speed, *by_accuracy(row)))
    best = fitting[0]
    blocks.append(
        f"Pick row {best['row']}, {best.name}: the {'fastest' if by_speed else 'most accurate'} of "
        f"the {len(fitting)} that fit. AP {points(best['AP'])} "
        f"({bounds(best['AP_low'], best['AP_high'])})."
    )
    if by_speed:
        close = [
            r
            for r in fitting[1:]
            if (r["p50_low_ms"] or float("inf")) <= (best["p50_high_ms"] or 0)
        ]
        said = [f"Row {r['row']}, {r.name}, cannot be told from it in speed." for r in close]
    else:
        close = rivals(best, fitting)
        said = [_about_rival(row, best) for row in close]
    blocks += [results_table([best, *close], wide=False), said + _doubts(best, limits)]
    return best, blocks + ([] if best["detector"] == PREDICTIONS else [Code(loading_code(best))])


def _about_rival(row: Row, best: Row) -> str:
    said = f"Row {row['row']}, {row.name}, cannot be told from it in AP: "
    said += change((row.resampled - best.resampled).interval())
    ratio = slowness(best) / slowness(row)
    comparable = row["hardware"] == best["hardware"] and row["batch"] == best["batch"]
    return said + (f", and is {ratio:.1f} times as fast." if ratio > 1.1 and comparable else ".")


def _doubts(row: Row, limits: Sequence[Limit]) -> list[str]:
    doubts = [f"Its timing is flagged: {row['flags']}."] * bool(row["flags"])
    for limit in limits:
        if limit.measure in ("p50", "p95") and (row[f"{limit.measure}_high_ms"] or 0) > limit.bound:
            reach = figure(row[f"{limit.measure}_high_ms"])
            doubts.append(
                f"It fits narrowly: the interval of its {limit.measure} reaches {reach} ms."
            )
        if limit.measure == "ap" and (row["AP_low"] or 0) < limit.bound:
            doubts.append(
                f"It fits narrowly: the interval of its AP reaches {points(row['AP_low'])}."
            )
    return doubts


def loading_code(row: Row) -> str:
    """Python that loads exactly this row's setting."""
    cell, manifest = row.cell, row.run.manifest
    arguments: dict[str, object] = {
        "weights": cell.weights,
        **{
            name: getattr(cell, name)
            for name in ("device", "runtime", "precision", "threads", "size")
        },
        "batch": cell.batch if cell.batch != 1 else None,
        "nms": cell.nms[row["row"] - cell.first_row],
        "calibration": str(row.run.calibration_list.resolve()) * (cell.precision == "int8"),
        "plugins": manifest.config.plugin,
    }
    names = list(row.run.dataset.class_names)
    # A detector whose classes all come from the dataset may have been prompted with them.
    if set(names).issuperset(next(row.run.chunks(cell)).facts().class_names):
        arguments["class_names"] = names
    lines = [f"    {name}={value!r}," for name, value in arguments.items() if value]
    allocator = ["detbench.keep_freed_memory()  # as when it was timed"] * (
        "glibc" in row["allocator"]
    )
    opening = [
        "import detbench",
        "",
        *allocator,
        "detector = detbench.load_detector(",
        f"    {cell.detector!r},",
    ]
    return "\n".join(
        [*opening, *lines, ")", '[found] = detector.predict([detbench.read_image("photo.jpg")])']
    )
