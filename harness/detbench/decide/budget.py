"""Limits on a row, such as `p95<=50ms`."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from detbench.analysis.latency import calls_to_prove
from detbench.analysis.slices import Slice, on_slices
from detbench.analysis.thresholds import Goal, Outcomes
from detbench.core.errors import DetbenchError, some_of, suggestion
from detbench.core.interval import Interval
from detbench.datasets.classes import class_key
from detbench.datasets.slicing import slicing_by
from detbench.metrics.evaluation import Evaluation
from detbench.results.row import Row

UNMEASURED_MISS, LICENCE_MISS = 1e3, 1e6  # further than any measured figure is likely to miss
_TIME, _MEMORY = {"ms": 1.0, "s": 1000.0}, {"mb": 1.0, "gb": 1024.0}
_RATE, _POINTS = dict.fromkeys(("", "/s", "fps", "img/s"), 1.0), {"": 0.01}
_SHARE = {"": 1.0, "%": 0.01}
AP_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")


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
    on: Callable[[Evaluation], Interval] | None = None
    """For accuracy: the same figure on any images."""
    field: str = ""
    """For a slice: what the images are sliced by."""


def _gpu_memory(row: Row) -> Interval:
    return Interval(0.0 if row.setting.device == "cpu" else row.memory.gpu_peak_mb)


def _tail(row: Row, shown: Interval, percent: int) -> Interval:
    """The row's own figure; with too few calls for that, the best guess that they give."""
    if shown.is_known or not row.latency.p50.is_known:
        return shown
    return Interval(float(np.percentile(np.concatenate(row.call_times()), percent)))


def _metric(name: str) -> Measure:
    def of(row: Row) -> Interval:
        return row.judged.ap if name == "AP" else Interval(row.judged.metrics.get(name, math.nan))

    return Measure(
        name, "accuracy", of, _POINTS, True, on=lambda e: e.resampled(name).ap_interval()
    )


def _rescored(name: str, on: Callable[[Evaluation], Interval], units: dict[str, float]) -> Measure:
    """A figure that rows do not store."""
    return Measure(name, "accuracy", lambda row: on(row.evaluate(row.basis)), units, True, on=on)


def _at_best_f1(index: int, evaluation: Evaluation) -> Interval:
    """Precision or recall, with the widest interval that a share over these groups can have."""
    outcomes, half = Outcomes.of(evaluation), evaluation.grouping.size**-0.5
    value = float(np.nan_to_num(outcomes.at(outcomes.threshold(Goal()))[index]))
    return Interval(value, max(0.0, value - half), min(1.0, value + half))


def _of_class(name: str, metric: str, evaluation: Evaluation) -> Interval:
    names = evaluation.dataset.class_names
    labels = [label for label, known in enumerate(names) if class_key(known) == class_key(name)]
    if not labels:
        raise DetbenchError(f"--budget: there is no class {name!r}.{suggestion(name, names)}")
    return evaluation.resampled(metric).of_class(labels[0]).ap_interval()


MEASURES = {
    measure.name.lower(): measure
    for measure in (
        Measure("p50", "speed", lambda row: row.latency.p50, _TIME),
        Measure("p95", "speed", lambda row: _tail(row, row.latency.p95, 95), _TIME, percent=95),
        Measure("p99", "speed", lambda row: _tail(row, row.latency.p99, 99), _TIME, percent=99),
        Measure("throughput", "speed", lambda row: Interval(row.latency.images_per_s), _RATE, True),
        Measure("memory", "memory", lambda row: Interval(row.memory.peak_mb), _MEMORY),
        Measure("gpu-memory", "memory", _gpu_memory, _MEMORY),
        *map(_metric, AP_METRICS),
        _rescored("precision", partial(_at_best_f1, 0), _SHARE),
        _rescored("recall", partial(_at_best_f1, 1), _SHARE),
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
        return max(0.0, self.excess(figure.value) / self.limit)

    def worst_case(self, row: Row) -> float:
        """The end of the row's interval that is nearer to breaking the limit."""
        figure = self.measure.of(row)
        return figure.low if self.measure.is_minimum else figure.high

    def fits_narrowly(self, row: Row) -> bool:
        is_exact = self.measure.percent is None and self.measure.units is not _SHARE
        return is_exact and self.excess(self.worst_case(row)) > 0

    def unproven(self, row: Row) -> "Unproven | None":
        """What a tail latency that seems to fit still needs, if its calls are too few."""
        if self.measure.percent is None:
            return None
        calls = np.concatenate(row.call_times())
        needed = calls_to_prove(calls, self.measure.percent, self.limit)
        if needed == len(calls):
            return None
        return Unproven(self, len(calls), int((calls > self.limit).sum()), needed)

    def excess(self, value: float) -> float:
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
        return LICENCE_MISS if self.bars(row.plan.licence) else 0.0

    def bars(self, licence: str) -> bool:
        return not licence or self.words in licence.lower()


Limit = Bound | BarredLicence


def seeks_speed(budget: Sequence[Limit]) -> bool:
    """Whether the best is the fastest: the budget sets accuracy, and leaves speed open."""
    kinds = {limit.measure.kind for limit in budget if isinstance(limit, Bound)}
    return "accuracy" in kinds and "speed" not in kinds


def parse_budget(terms: Iterable[str]) -> list[Limit]:
    """Read terms such as `p95<=50ms`, `memory<=2GB`, `AP>=35` and `licence!=AGPL`."""
    return [_parse_term(term) for term in terms]


def _parse_term(term: str) -> Limit:
    of_slice = re.search(r"\[(.+?)=(.*)\]", term)
    text = term.replace(of_slice[0], "") if of_slice else term
    text = text.lower().replace(" ", "").replace("≤", "<=").replace("≥", ">=")
    if barred := re.fullmatch(r"licen[cs]e!=(.+)", text):
        return BarredLicence(barred[1])
    found = re.fullmatch(r"([\w-]+)([<>])=?(\d*\.?\d+)(.*)", text)
    if not found or found[1] not in MEASURES or not float(found[3]):
        hint = suggestion(found[1], MEASURES) if found and found[1] not in MEASURES else ""
        raise DetbenchError(
            f"--budget {term!r}: write, in quotes, such as 'p95<=50ms', 'memory<=2GB', "
            f"'throughput>=30', 'AP>=35', 'recall>=0.9' or 'licence!=AGPL'.{hint}"
        )
    name, sign, number, unit = found.groups()
    measure = MEASURES[name]
    wanted = ">" if measure.is_minimum else "<"
    if sign != wanted or unit not in measure.units:
        example = f"{measure.name}{wanted}={number}{next(iter(measure.units))}"
        raise DetbenchError(f"--budget {term!r}: write {example}")
    if measure.name in AP_METRICS and float(number) < 1:
        raise DetbenchError(f"--budget {term!r}: AP is in points, such as {measure.name}>=35")
    limit = float(number) * measure.units[unit]
    if measure.units is _SHARE and limit > 1:  # which can only be per cent
        limit /= 100
    if of_slice:
        measure = _of_slice(measure, of_slice[1].strip(), of_slice[2].strip(), term)
    return Bound(measure, limit)


def _of_slice(measure: Measure, field: str, value: str, term: str) -> Measure:
    name = f"{measure.name}[{field}={value}]"
    if field.lower() == "class" and measure.name in AP_METRICS:
        return _rescored(name, partial(_of_class, value, measure.name), _POINTS)
    if field.lower() == "class" or measure.on is None:
        raise DetbenchError(f"--budget {term!r}: write such as 'AP[camera=gate]>=30'")
    on = partial(_on_slice, field, value, measure.on)
    return _rescored(name, on, measure.units)._replace(field=field)


def _on_slice(
    field: str, value: str, on: Callable[[Evaluation], Interval], evaluation: Evaluation
) -> Interval:
    name, (values, codes) = slicing_by(evaluation.dataset, field)
    known = [found.casefold() for found in values]
    if value.casefold() not in known:
        raise DetbenchError(f"--budget: {name} is never {value!r}. It is {some_of(values, 12)}.")
    images = np.flatnonzero(codes == known.index(value.casefold()))
    parts = [Slice(name, value, images)] if len(images) else []
    return next(map(on, on_slices(evaluation, parts)), Interval())
