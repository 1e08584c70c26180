"""Put a budget's terms and a score threshold into words, for verdicts and bundles.

A *term* is one limit, such as `p95<=30ms`. It is *proven* when its confidence bound is within the
limit, *unproven* when only the measured value is, and otherwise *missed*.
"""

import math
import shlex

from detbench.core.errors import counted, some_of
from detbench.decide.assessment import Assessment
from detbench.decide.budget import Term, TermResult
from detbench.metrics.tail_proof import TailEvidence
from detbench.models.bundle_record import Threshold
from detbench.reports.figures import figure, points, with_bounds
from detbench.runs.row import Row
from detbench.runs.store.config import MOST_REPEATS

UNITS = {"throughput": "img/s", "memory": "MB", "gpu-memory": "MB"}


def unit_of(metric_name: str) -> str:
    """Return the unit of a figure on speed or memory."""
    return UNITS.get(metric_name, "ms")


def score_text(score: float) -> str:
    """Write a score with three decimals, or more if it is tiny."""
    return f"{score:.3f}" if abs(score) >= 0.01 else f"{score:.2g}"


def threshold_sentence(threshold: Threshold | None) -> str:
    """State a threshold, what it was chosen for, and the precision and recall that it gives."""
    if threshold is None:
        return "It has no score threshold, because none of its boxes is right."
    text = f"Score threshold {score_text(threshold.score)}"
    if threshold.by_class:
        own = [f"{score_text(score)} for {name}" for name, score in threshold.by_class.items()]
        text += f", but {some_of(own, 4)}"
    text += f", chosen for {threshold.goal}"
    if threshold.precision is not None:
        no_bounds = (math.nan, math.nan)
        precision = with_bounds((threshold.precision, *(threshold.precision_interval or no_bounds)))
        recall = with_bounds((threshold.recall, *(threshold.recall_interval or no_bounds)))
        text += f": precision {precision} and recall {recall} at IoU 0.5"
    return (
        f"{text}. AP is measured {'after' if threshold.is_in_recipe else 'before'} this threshold."
    )


def term_sentences(assessment: Assessment) -> list[str]:
    """Say for each term whether it is proven, unproven or missed, and why. The worst come first."""
    order = ("missed", "unproven", "proven")
    results = sorted(assessment.results, key=lambda result: order.index(result.status))
    return [
        f"{result.term.text} is {result.status}: {_evidence(result, assessment)}"
        for result in results
    ]


def misses_in_words(assessment: Assessment, misses: list[TermResult]) -> str:
    """Join some missed terms into one clause, such as `its p95 is 61.3 ms, against 60.0 ms`."""
    clauses = [_miss_clause(result, assessment) for result in misses]
    if assessment.finds_nothing:
        clauses.insert(0, "its AP is 0.0")
    return ", and ".join(clauses)


def _amount(term: Term, value: float) -> str:
    if term.metric.kind in ("AP", "threshold"):
        return points(value)
    return f"{figure(value)} {unit_of(term.metric.name)}"


def _evidence(result: TermResult, assessment: Assessment) -> str:
    """Give the measurement behind a term's status, with its confidence bound if it has one."""
    term = result.term
    if result.status == "missed" or term.metric.kind == "licence":
        return f"{_miss_clause(result, assessment)}."
    estimate = f"its {term.name} is {_amount(term, result.figure.value)}"
    if term.metric.kind == "memory":
        return f"{estimate}."
    if result.tail:
        return f"{estimate}, and {_tail_evidence(result, result.tail, assessment.row)}"
    if math.isnan(result.bound):
        return f"{estimate}, but there are too few independent images for a confidence bound."
    side = "a lower" if term.metric.is_minimum else "an upper"
    return f"{estimate}, with {side} bound of {_amount(term, result.bound)}."


def _miss_clause(result: TermResult, assessment: Assessment) -> str:
    """Say how a row misses a term. For recall or precision, give the other of the two as well."""
    term = result.term
    if term.metric.kind == "licence":
        return f"its licence is {assessment.row.plan.licence or 'not stated'}"
    if not result.figure.is_known:
        return f"its {term.name} was not measured"
    amount = _amount(term, result.figure.value)
    if term.metric.kind != "threshold":
        return f"its {term.name} is {amount}, against {_amount(term, term.limit)}"
    point = assessment.point
    other = "precision" if term.metric.name == "recall" else "recall"
    cost = f"at a {other} of {points(point.tradeoffs[term].value)}"
    if point.goal.fixed:
        return f"its own threshold gives a {term.name} of {amount}, {cost}"
    if len(point.goal.terms) > 1:
        return f"no threshold meets every term; the nearest gives a {term.name} of {amount}, {cost}"
    return f"the most {term.name} that any threshold reaches is {amount}, {cost}"


def _tail_evidence(result: TermResult, tail: TailEvidence, row: Row) -> str:
    """Say what the calls show of a tail latency, and what would prove it if they do not."""
    text = (
        f"{tail.calls_over} of {tail.calls:,} calls on {counted(tail.images, 'distinct image')} "
        "were over the limit."
    )
    if result.status == "proven":
        return text
    if tail.calls_needed is None or tail.images_needed is None:
        return f"{text} That is too near the limit for more calls to prove."
    text += f" A proof takes {max(tail.calls_needed, tail.images_needed):,} such calls"
    text += f" on {tail.images_needed:,} images." if tail.images_needed > tail.images else "."
    data = row.manifest.data
    if tail.images_needed * row.setting.batch > data.images + data.spare_images:
        return f"{text} Add images to the data or to its training split; they need no labels."
    repeats = _repeats_to_prove(row, tail.calls_needed - tail.calls, tail.images_needed)
    if repeats > MOST_REPEATS:
        return text
    place = f"{row.run_folder}:{row.number}"
    command = ["detbench", "run", "--add-to", place, "--repeats", str(repeats)]
    return f"{text} To prove it: {shlex.join(command)}"


def _repeats_to_prove(row: Row, more_calls: int, images: int) -> int:
    """Return how many repeats in all would add these calls, and reach this many distinct images."""
    per_repeat = row.plan.timed_calls or max(1, row.manifest.data.images // row.setting.batch)
    for_calls = row.plan.repeats + max(1, math.ceil(more_calls / per_repeat))
    return max(for_calls, math.ceil(images / per_repeat))
