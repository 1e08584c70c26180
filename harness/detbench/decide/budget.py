"""Budgets: terms such as `p95<=50ms`, how they are read, and what they make the best row."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from detbench.core.errors import DetbenchError, suggestion
from detbench.core.interval import Interval
from detbench.metrics.tail_proof import TailEvidence

Kind: TypeAlias = Literal["speed", "memory", "AP", "threshold", "licence"]
Status: TypeAlias = Literal["proven", "unproven", "missed"]
Rule: TypeAlias = Literal["most accurate", "fastest", "most precise", "highest recall"]
NO_BUDGET = "none"

# For each kind of figure: what a unit that users may write is worth in the figure's own unit.
MILLISECONDS = {"ms": 1.0, "s": 1000.0}
MEGABYTES = {"mb": 1.0, "gb": 1024.0}
PER_SECOND = dict.fromkeys(("", "/s", "fps", "img/s"), 1.0)
POINTS = {"": 0.01}
FRACTION = {"": 1.0, "%": 0.01}


@dataclass(frozen=True, eq=False)
class Metric:
    """A figure that a budget can limit."""

    name: str
    kind: Kind
    units: dict[str, float]
    is_minimum: bool = False
    percentile: int | None = None


LICENCE = Metric("licence", "licence", {})
METRICS = {
    metric.name.lower(): metric
    for metric in (
        *(Metric(f"p{p}", "speed", MILLISECONDS, percentile=p) for p in (50, 95, 99)),
        Metric("throughput", "speed", PER_SECOND, is_minimum=True),
        Metric("memory", "memory", MEGABYTES),
        Metric("gpu-memory", "memory", MEGABYTES),
        *(Metric(f"AP{end}", "AP", POINTS, True) for end in ("", "50", "75", "s", "m", "l")),
        Metric("precision", "threshold", FRACTION, is_minimum=True),
        Metric("recall", "threshold", FRACTION, is_minimum=True),
    )
}


class Term(NamedTuple):
    """One requirement of a budget."""

    text: str
    """The term as the user wrote it."""
    metric: Metric
    limit: float = 0.0
    """In milliseconds, MB or images a second. Accuracy is a fraction."""
    field: str = ""
    """`class`, or the field that a slice is by; empty for all the objects."""
    value: str = ""
    """The class or the slice. For a licence term, the words that are barred."""

    @property
    def name(self) -> str:
        """The limited figure, such as `p95` or `recall[class=person]`."""
        return f"{self.metric.name}[{self.field}={self.value}]" if self.field else self.metric.name

    @property
    def is_of_class(self) -> bool:
        """Whether the term is about one class."""
        return self.field == "class"

    def excess(self, figure: float) -> float:
        """Return how far a figure is past the limit. It is negative if there is room to spare."""
        return self.limit - figure if self.metric.is_minimum else figure - self.limit


class TermResult(NamedTuple):
    """How a row stands against one term.

    A term is `missed` if the best estimate breaks it, or if there is no estimate. It is `proven`
    if the confidence bound meets it too, and otherwise `unproven`.
    """

    term: Term
    status: Status
    figure: Interval = Interval()
    bound: float = float("nan")
    """The worst value that the measurements leave plausible; NaN if they are too few to say."""
    tail: TailEvidence | None = None
    """For p95 and p99, this takes the place of `bound`."""

    @classmethod
    def of(cls, term: Term, figure: Interval, bound: float) -> "TermResult":
        """Judge a term by an estimate and its confidence bound."""
        if not term.excess(figure.value) <= 0:
            return cls(term, "missed", figure, bound)
        return cls(term, "proven" if term.excess(bound) <= 0 else "unproven", figure, bound)


class Budget(tuple[Term, ...]):
    """The terms that a row must meet."""

    @classmethod
    def parse(cls, texts: Iterable[str]) -> "Budget":
        """Read terms such as `p95<=50ms`, `AP>=35` and `licence!=AGPL`. `none` is no term."""
        return cls(_parse_term(text.strip()) for text in texts if text.lower() != NO_BUDGET)

    @property
    def texts(self) -> list[str]:
        """The terms as the user wrote them."""
        return [term.text for term in self]

    def of_kind(self, *kinds: Kind) -> "Budget":
        """Return the terms of these kinds."""
        return Budget(term for term in self if term.metric.kind in kinds)

    @property
    def merit(self) -> str:
        """The name of the figure that accuracy is ranked by: `AP`, `precision` or `recall`."""
        return {"most precise": "precision", "highest recall": "recall"}.get(self.rule, "AP")

    @property
    def ranks_by_tradeoff(self) -> bool:
        """Whether rows are ranked by their precision at a recall, or the reverse."""
        return self.merit != "AP"

    @property
    def rule(self) -> Rule:
        """How the rows that fit are ranked.

        Almost any model reaches a recall at some threshold, so a recall term with no precision
        term ranks by the precision there, and the reverse.
        """
        held = {term.metric.name for term in self.of_kind("threshold")}
        if held == {"recall"}:
            return "most precise"
        if held == {"precision"}:
            return "highest recall"
        if self.of_kind("AP", "threshold") and not self.of_kind("speed"):
            return "fastest"
        return "most accurate"


def parse_goal(text: str) -> Budget:
    """Read a sweep's `--goal`: recall and precision terms, or `f1`, which is no term."""
    refusal = DetbenchError(f"--goal {text!r}: write f1, 'precision>=0.9' or 'recall>=0.8'")
    if text.strip().lower() == "f1":
        return Budget()
    try:
        goal = Budget.parse(text.split(","))
    except DetbenchError:
        raise refusal from None
    if goal != goal.of_kind("threshold"):
        raise refusal
    return goal


def _parse_term(text: str) -> Term:
    """Read one term, or say how to write it."""
    scope = re.search(r"\[(.+?)=(.*)\]", text)
    plain = text.replace(scope[0], "") if scope else text
    plain = plain.lower().replace(" ", "").replace("≤", "<=").replace("≥", ">=")
    if barred := re.fullmatch(r"licen[cs]e!=(.+)", plain):
        return Term(text, LICENCE, value=barred[1])
    parts = re.fullmatch(r"([\w-]+)([<>])=?(\d*\.?\d+)(.*)", plain)
    if not parts or parts[1] not in METRICS or not float(parts[3]):
        hint = suggestion(parts[1], METRICS) if parts and parts[1] not in METRICS else ""
        raise DetbenchError(
            f"--budget {text!r}: write, in quotes, such as 'p95<=50ms', 'memory<=2GB', "
            f"'throughput>=30', 'AP>=35', 'recall>=0.9' or 'licence!=AGPL'.{hint}"
        )
    name, sign, number, unit = parts.groups()
    metric = METRICS[name]
    term = Term(text, metric, _parse_limit(text, metric, sign, number, unit))
    if not scope:
        return term
    if metric.kind not in ("AP", "threshold"):
        raise DetbenchError(f"--budget {text!r}: write such as 'AP[camera=gate]>=30'")
    field = scope[1].strip()
    field = "class" if field.lower() == "class" else field
    return term._replace(field=field, value=scope[2].strip())


def _parse_limit(text: str, metric: Metric, sign: str, number: str, unit: str) -> float:
    """Check a term's direction and unit, and return its limit in the metric's own unit."""
    wanted_sign = ">" if metric.is_minimum else "<"
    if sign != wanted_sign or unit not in metric.units:
        example = f"{metric.name}{wanted_sign}={number}{next(iter(metric.units))}"
        raise DetbenchError(f"--budget {text!r}: write {example}")
    if metric.kind == "AP" and float(number) < 1:
        raise DetbenchError(f"--budget {text!r}: AP is in points, such as {metric.name}>=35")
    limit = float(number) * metric.units[unit]
    if metric.kind == "threshold" and limit > 1 and not unit:  # which can only be per cent
        limit /= 100
    if metric.kind == "threshold" and limit > 1:
        raise DetbenchError(f"--budget {text!r}: {metric.name} is at most 1, or 100%")
    return round(limit, 12)  # so that 29% is exactly 0.29
