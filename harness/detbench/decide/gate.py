"""The gate for CI: judge a pair of rows as a pass, a regression, or inconclusive."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from detbench.core.errors import DetbenchError
from detbench.core.interval import Interval
from detbench.data.similarity.groups import grouping_of
from detbench.decide.ranking import images_to_tell
from detbench.decide.row_pair import Finding, Pair, Standing, Verdict
from detbench.metrics.bootstrap import FEWEST_GROUPS
from detbench.metrics.slice_scores import widened
from detbench.runs.comparability import (
    Obstacle,
)
from detbench.runs.row import Row

BY_SEVERITY: tuple[Verdict, ...] = ("pass", "inconclusive", "regression")
_STANDING_VERDICTS: dict[Standing, Verdict] = {
    Standing.FAILED: "regression",
    Standing.LOST: "regression",
    Standing.AMBIGUOUS: "inconclusive",
}
# Set by judgement: a class's AP, or a figure at the threshold, may drop by this many points even
# under a stricter limit on AP. They move more than the mean does between two equally good models.
LEAST_MARGIN = 2.0


@dataclass(frozen=True)
class Gate:
    """The limits that `compare` was given: the most harm that may pass."""

    max_ap_drop: float | None = None
    """In points of AP."""
    max_latency_rise: float | None = None
    """In per cent of p50. A rise in p95 that is clearly over it is a regression too."""
    max_p95_rise: float | None = None
    """In per cent of p95."""
    if_unsure: str = "fail"
    """With `pass`, an interval that spans its limit passes."""

    def __post_init__(self) -> None:
        if not all(limit >= 0 for limit in self._limits()):
            raise DetbenchError("A gate's limit is a number from 0 up")
        if self.if_unsure not in ("fail", "pass"):
            raise DetbenchError(f"--if-unsure {self.if_unsure!r}: write fail or pass")

    @property
    def is_set(self) -> bool:
        """Whether there is any limit. Without one, `compare` only shows the changes."""
        return bool(self._limits())

    def _limits(self) -> list[float]:
        limits = self.max_ap_drop, self.max_latency_rise, self.max_p95_rise
        return [limit for limit in limits if limit is not None]


def judge_pair(pair: Pair, gate: Gate, pairs: int) -> Pair:
    """Return a pair with its findings and its verdict. It is one of `pairs` in the comparison."""
    if not gate.is_set:
        return pair
    if pair.standing is not Standing.COMPARED or not pair.before or not pair.after:
        return replace(pair, verdict=_STANDING_VERDICTS.get(pair.standing))
    findings = []
    if gate.max_ap_drop is not None:
        findings.append(_accuracy_finding(pair, pair.before, pair.after, gate.max_ap_drop))
        findings += _clear_harms(pair, max(gate.max_ap_drop, LEAST_MARGIN), pairs)
        findings += [
            Finding("AP", gate.max_ap_drop, "regression", slice=name)
            for name, harm in pair.least_harm.items()
            if 100 * harm > gate.max_ap_drop
        ]
    if not pair.before.setting.is_file:
        findings += _latency_findings(pair, pair.before, pair.after, gate)
    if gate.if_unsure == "pass":
        findings = [f._replace(verdict="pass") if f.is_unsure else f for f in findings]
    return replace(
        pair, findings=findings, verdict=worst_verdict(found.verdict for found in findings)
    )


def _clear_harms(pair: Pair, margin: float, pairs: int) -> list[Finding]:
    """Find the promised figures and the classes that dropped by clearly more than a margin.

    They share one 5% risk by Bonferroni's rule: half for the figures, and half for the classes.
    """
    promises = pair.at_threshold.promises if pair.at_threshold else []
    classes = {name: n for name, n in pair.class_groups.items() if round(n) >= FEWEST_GROUPS}

    def is_clear(change: Interval, groups: float, tests: int) -> bool:
        return -100 * widened(change, groups - 1, 2 * pairs * tests).high > margin

    findings = [
        Finding(promise.name, margin, "regression")
        for promise in promises
        if not promise.is_kept and is_clear(promise.change, promise.groups, len(promises))
    ]
    return findings + [
        Finding("AP", margin, "regression", slice=f"class={name}")
        for name, groups in classes.items()
        if is_clear(pair.by_class[name], groups, len(classes))
    ]


def _accuracy_finding(pair: Pair, before: Row, after: Row, limit: float) -> Finding:
    """Judge the change in overall AP against a limit in points."""
    judged_images = after.judged_images
    obstacle = pair.accuracy_obstacle
    has_leaks = before.manifest.data.leaks or after.manifest.data.leaks
    if not obstacle and has_leaks and len(judged_images) == len(after.dataset):
        obstacle = Obstacle.ALL_COPIES
    if not obstacle and not pair.ap_change.has_bounds:
        is_grouped = grouping_of(judged_images).size < len(judged_images)
        obstacle = Obstacle.FEW_GROUPS if is_grouped else Obstacle.FEW_IMAGES
    finding = _finding("AP", -pair.ap_change, limit, obstacle)
    # A change that is not significant may well be none, so plan for an equally good model then.
    expected = pair.ap_change.value if pair.ap_change.excludes_zero else 0.0
    more_images = images_to_tell(pair.ap_change, expected + limit / 100, len(judged_images))
    return finding._replace(more_images=more_images)


def _latency_findings(pair: Pair, before: Row, after: Row, gate: Gate) -> list[Finding]:
    """Judge the changes in p50 and p95 against whichever limits the gate has."""
    obstacle = pair.latency_obstacle
    if not obstacle and not pair.latency_change.has_bounds:
        obstacle = Obstacle.FEW_REPEATS
    if not obstacle and (before.latency.flags or after.latency.flags):
        obstacle = Obstacle.DISTURBED
    tail_obstacle = obstacle or (None if pair.p95_change.has_bounds else Obstacle.FEW_CALLS)
    findings = []
    if gate.max_latency_rise is not None:
        findings.append(_finding("p50", pair.latency_change, gate.max_latency_rise, obstacle))
    if gate.max_p95_rise is not None:
        findings.append(_finding("p95", pair.p95_change, gate.max_p95_rise, tail_obstacle))
    elif gate.max_latency_rise is not None:
        tail = _finding("p95", pair.p95_change, gate.max_latency_rise, tail_obstacle)
        if tail.verdict == "regression":
            findings.append(tail)
    return findings


def _finding(measure: str, harm: Interval, limit: float, obstacle: Obstacle | None) -> Finding:
    """Judge a harm, which is a fraction, against a limit in points or per cent.

    It is a pass or a regression only if its whole interval lies on that side of the limit.
    """
    if obstacle:
        return Finding(measure, limit, "inconclusive", obstacle)
    if 100 * harm.high <= limit + 1e-9:
        return Finding(measure, limit, "pass")
    if 100 * harm.low > limit:
        return Finding(measure, limit, "regression")
    return Finding(measure, limit, "inconclusive", is_unsure=True)


def worst_verdict(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    return max(filter(None, verdicts), key=BY_SEVERITY.index, default=None)
