"""Limits on a row, such as `p95<=50ms`."""

import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from detbench.analysis.latency import calls_to_prove
from detbench.core.errors import DetbenchError, suggestion
from detbench.core.interval import Interval
from detbench.results.row import Row

UNMEASURED_MISS, LICENCE_MISS = 1e3, 1e6  # further than any measured figure is likely to miss
_TIME, _MEMORY = {"ms": 1.0, "s": 1000.0}, {"mb": 1.0, "gb": 1024.0}
_RATE, _POINTS = dict.fromkeys(("", "/s", "fps", "img/s"), 1.0), {"": 0.01}


class Measure(NamedTuple):
    """A figure that a budget can limit."""

    name: str
    kind: str
    """`accuracy`, `speed` or `memory`."""
    of: Callable[[Row], Interval]
    units: dict[str, float]
    """What each unit that may be written is worth in the figure's own."""
    is_minimum: bool = False
    percent: int | None = None
    """Set for a tail latency, which only enough calls can prove."""


def _gpu_memory(row: Row) -> Interval:
    return Interval(0.0 if row.setting.device == "cpu" else row.memory.gpu_peak_mb)


def _tail(row: Row, shown: Interval, percent: int) -> Interval:
    """The row's own figure; with too few calls for that, the best guess that they give."""
    if shown.is_known or not row.latency.p50.is_known:
        return shown
    return Interval(float(np.percentile(np.concatenate(row.call_times()), percent)))


def _metric(name: str) -> Callable[[Row], Interval]:
    return lambda row: Interval(row.judged.metrics.get(name, math.nan))


MEASURES = {
    measure.name.lower(): measure
    for measure in (
        Measure("p50", "speed", lambda row: row.latency.p50, _TIME),
        Measure("p95", "speed", lambda row: _tail(row, row.latency.p95, 95), _TIME, percent=95),
        Measure("p99", "speed", lambda row: _tail(row, row.latency.p99, 99), _TIME, percent=99),
        Measure("throughput", "speed", lambda row: Interval(row.latency.images_per_s), _RATE, True),
        Measure("memory", "memory", lambda row: Interval(row.memory.peak_mb), _MEMORY),
        Measure("gpu-memory", "memory", _gpu_memory, _MEMORY),
        Measure("AP", "accuracy", lambda row: row.judged.ap, _POINTS, True),
        Measure("AP50", "accuracy", _metric("AP50"), _POINTS, True),
    )
}


class Bound(NamedTuple):
    """A limit on a figure, in that figure's own unit."""

    measure: Measure
    limit: float

    def miss(self, row: Row) -> float:
        """How far the row is from the limit, as a share of it. 0 if it fits."""
        figure = self.measure.of(row)
        if not figure.is_known:
            return UNMEASURED_MISS
        return max(0.0, self._excess(figure.value) / self.limit)

    def worst_case(self, row: Row) -> float:
        """The end of the row's interval that is nearer to breaking the limit."""
        figure = self.measure.of(row)
        return figure.low if self.measure.is_minimum else figure.high

    def fits_narrowly(self, row: Row) -> bool:
        return self.measure.percent is None and self._excess(self.worst_case(row)) > 0

    def unproven(self, row: Row) -> "Unproven | None":
        """What a tail latency that seems to fit still needs, if its calls are too few."""
        if self.measure.percent is None:
            return None
        calls = np.concatenate(row.call_times())
        needed = calls_to_prove(calls, self.measure.percent, self.limit)
        if needed == len(calls):
            return None
        return Unproven(self, len(calls), int((calls > self.limit).sum()), needed)

    def _excess(self, value: float) -> float:
        return self.limit - value if self.measure.is_minimum else value - self.limit


class Unproven(NamedTuple):
    """A tail latency that is likely within its limit, but not shown to be."""

    bound: Bound
    calls: int
    over: int
    """How many of the calls broke the limit."""
    needed: int | None
    """How many calls would prove it. `None` if it is too near the limit."""


class BarredLicence(NamedTuple):
    """A licence that the row must not have. One that is not stated does not fit."""

    words: str

    def miss(self, row: Row) -> float:
        licence = row.plan.licence.lower()
        return LICENCE_MISS if not licence or self.words in licence else 0.0


Limit = Bound | BarredLicence


def parse_budget(terms: Iterable[str]) -> list[Limit]:
    """Read terms such as `p95<=50ms`, `memory<=2GB`, `AP>=35` and `licence!=AGPL`."""
    return [_parse_term(term) for term in terms]


def _parse_term(term: str) -> Limit:
    text = term.lower().replace(" ", "").replace("≤", "<=").replace("≥", ">=")
    if barred := re.fullmatch(r"licen[cs]e!=(.+)", text):
        return BarredLicence(barred[1])
    found = re.fullmatch(r"([\w-]+)([<>])=?(\d*\.?\d+)(.*)", text)
    if not found or found[1] not in MEASURES or not float(found[3]):
        hint = suggestion(found[1], MEASURES) if found and found[1] not in MEASURES else ""
        raise DetbenchError(
            f"--budget {term!r}: write, in quotes, such as 'p95<=50ms', 'memory<=2GB', "
            f"'throughput>=30', 'AP>=35' or 'licence!=AGPL'.{hint}"
        )
    name, sign, number, unit = found.groups()
    measure = MEASURES[name]
    wanted = ">" if measure.is_minimum else "<"
    if sign != wanted or unit not in measure.units:
        example = f"{measure.name}{wanted}={number}{next(iter(measure.units))}"
        raise DetbenchError(f"--budget {term!r}: write {example}")
    if measure.kind == "accuracy" and float(number) < 1:
        raise DetbenchError(f"--budget {term!r}: AP is in points, such as {measure.name}>=35")
    return Bound(measure, float(number) * measure.units[unit])
