"""What changed between two runs or two rows, and whether that passes a gate."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache, partial
from typing import Literal, NamedTuple, TypeAlias

import pandas as pd

from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.core.interval import Interval
from detbench.core.tables import Tabular
from detbench.data.similarity.groups import grouping_of
from detbench.decide.decision import decide, stored_budget
from detbench.decide.harm import ThresholdChange, allowing_for_rare_failures, threshold_change
from detbench.decide.judging import terms_known_to
from detbench.decide.pairing import Difference, Partners, differences, pair_up
from detbench.decide.ranking import images_to_tell
from detbench.metrics import latency
from detbench.metrics.bootstrap import FEWEST_GROUPS
from detbench.metrics.slice_scores import change_on, resampled_slices, slices_of, widened
from detbench.runs.comparability import (
    Obstacle,
    data_obstacle,
    image_obstacle,
    on_common_images,
    replaced_rows,
)
from detbench.runs.row import Row
from detbench.runs.run import is_whole_run

Verdict: TypeAlias = Literal["pass", "inconclusive", "regression"]
BY_SEVERITY: tuple[Verdict, ...] = ("pass", "inconclusive", "regression")
SIZE_METRICS = {"small": "APs", "medium": "APm", "large": "APl"}
UNKNOWN = Interval()
# Chosen: a class's AP, or a figure at the threshold, may drop by this many points even under a
# stricter limit on AP. They move more than the mean does between two equally good models.
LEAST_MARGIN = 2.0


@dataclass(frozen=True)
class Gate:
    """The most harm that may pass."""

    max_ap_drop: float | None = None
    """In points."""
    max_latency_rise: float | None = None
    """In per cent of p50. A rise in p95 that is clearly over it is a regression too."""
    max_p95_rise: float | None = None
    if_unsure: str = "fail"
    """With `pass`, an interval that spans its limit passes."""

    def __post_init__(self) -> None:
        if not all(limit >= 0 for limit in self._limits()):
            raise DetbenchError("A gate's limit is a number from 0 up")
        if self.if_unsure not in ("fail", "pass"):
            raise DetbenchError(f"--if-unsure {self.if_unsure!r}: write fail or pass")

    @property
    def is_set(self) -> bool:
        return bool(self._limits())

    def _limits(self) -> list[float]:
        limits = self.max_ap_drop, self.max_latency_rise, self.max_p95_rise
        return [limit for limit in limits if limit is not None]


class Standing(Enum):
    """Whether a pair has figures on both sides, and if not, why."""

    COMPARED = auto()
    FAILED = auto()
    """The later row failed."""
    LOST = auto()
    """The earlier row worked, and the later one is absent, skipped or untrained."""
    NEW = auto()
    """No earlier row worked."""
    UNTRAINED = auto()
    AMBIGUOUS = auto()
    """Several rows could be its partner."""


_STANDING_VERDICTS: dict[Standing, Verdict] = {
    Standing.FAILED: "regression",
    Standing.LOST: "regression",
    Standing.AMBIGUOUS: "inconclusive",
}


class Finding(NamedTuple):
    """One limit of a gate, applied to one pair."""

    measure: str
    """`AP`, `p50`, `p95`, or a figure at the score threshold such as `recall`."""
    limit: float
    verdict: Verdict
    obstacle: Obstacle | None = None
    more_images: float = math.nan
    """For an inconclusive change in AP: about how many would settle it, with 80% power."""
    slice: str = ""
    """`FIELD=VALUE`, if it is about one slice or class."""
    is_unsure: bool = False
    """Whether its interval spans the limit."""


@dataclass(frozen=True, kw_only=True)
class Pair:
    """An earlier and a later row. Changes are later minus earlier, with 95% intervals."""

    before: Row | None
    after: Row | None
    standing: Standing
    ap_change: Interval = UNKNOWN
    """As a fraction, like `by_size` and `by_class`."""
    by_size: dict[str, Interval] = field(default_factory=dict)
    by_class: dict[str, Interval] = field(default_factory=dict)
    class_groups: dict[str, float] = field(default_factory=dict)
    """By class: the effective number of groups that hold its objects."""
    at_threshold: ThresholdChange | None = None
    by_slice: dict[str, Interval] = field(default_factory=dict)
    least_harm: dict[str, float] = field(default_factory=dict)
    """By slice: the drop in AP that is sure, allowing for how many slices there are."""
    latency_change: Interval = UNKNOWN
    """In p50, relative: 0.1 is 10% slower."""
    p95_change: Interval = UNKNOWN
    accuracy_obstacle: Obstacle | None = None
    latency_obstacle: Obstacle | None = None
    differences: Sequence[Difference] = ()
    findings: Sequence[Finding] = ()
    verdict: Verdict | None = None
    is_challenger: bool = False
    """Whether the later row is a new model that its run did not choose."""

    @property
    def smallest_drop_ruled_out(self) -> float:
        """The drop in AP, as a fraction, from which up these images show that there is none."""
        return max(-self.ap_change.low, 0.0) if self.ap_change.has_bounds else math.nan

    @property
    def name(self) -> str:
        return " → ".join(dict.fromkeys(row.name for row in (self.before, self.after) if row))


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """The outcome of `compare`.

    Example:
        >>> comparison = detbench.compare("baseline", "results/latest", max_ap_drop=0.5)
        >>> comparison.verdict, comparison.pairs[0].ap_change.low
    """

    gate: Gate
    verdict: Verdict | None
    """The worst of the pairs'. `None` if no limit was set."""
    pairs: Sequence[Pair]

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.pairs)} rows: {self.verdict or 'no gate'}>"

    @property
    def table(self) -> pd.DataFrame:
        """A line per pair."""
        ends = "", "_low", "_high"
        bounds = [
            f"{name}{end}" for name in ("AP_change", "p50_change", "p95_change") for end in ends
        ]
        lines = [
            (p.name, p.verdict, *p.ap_change, *p.latency_change, *p.p95_change) for p in self.pairs
        ]
        return pd.DataFrame(lines, columns=["row", "verdict", *bounds])


def compare(
    before: Sequence[Row], after: Sequence[Row], gate: Gate, slice_up: Callable[[Dataset], Dataset]
) -> Comparison:
    """`slice_up` adds any slices that were asked for to those that the runs have."""
    pairs = _pairs(before, after)
    sliced = cache(partial(_with_slices, slice_up))
    pairs = [_judged(_by_slice(pair, sliced, len(pairs)), gate, len(pairs)) for pair in pairs]
    verdict = _worst(pair.verdict for pair in pairs) or "inconclusive"
    return Comparison(gate, verdict if gate.is_set else None, pairs)


def _pairs(before: Sequence[Row], after: Sequence[Row]) -> list[Pair]:
    """Compare two runs' rows by their settings or, if one is a search, what each would ship."""
    if not (_is_search(before) or _is_search(after)):
        return [
            _compared(partners)
            for partners in pair_up(_standing_rows(before), _standing_rows(after))
        ]
    old = _chosen(before, after)
    new = _chosen(after, before)
    pairs = [_compared(partners) for partners in pair_up(old, new)]
    # A run that kept its old model would pass by that alone, so its best new model is judged too.
    known = {row.plan.model_id for row in before}
    added = [row for row in _standing_rows(after) if row.plan.model_id not in known]
    if len(old) == 1 and added and all(row.plan.model_id in known for row in new):
        challenger = Partners(old[0], _chosen(added, before)[0])
        pairs.append(replace(_compared(challenger), is_challenger=True))
    return pairs


def _is_search(rows: Sequence[Row]) -> bool:
    return is_whole_run(rows) and any(command.budget for command in rows[0].manifest.invocations)


def _standing_rows(rows: Sequence[Row]) -> list[Row]:
    """Leave out the rows that a search dropped, and those of a model that has been replaced."""
    manifests = {row.run_folder: row.manifest for row in rows}
    replaced = {folder: replaced_rows(manifest) for folder, manifest in manifests.items()}
    standing = [row for row in rows if row.number not in replaced[row.run_folder]] or list(rows)
    return [row for row in standing if row.status != "dropped"] or standing


def _chosen(rows: Sequence[Row], other_side: Sequence[Row]) -> list[Row]:
    """Return the row that a side would ship, under its own budget or else the other side's."""
    budget = None
    if not stored_budget(rows):
        budget = terms_known_to(rows[0].judged_images, stored_budget(other_side))
    decision = decide(rows, budget)
    return [decision.nearest] if decision else _standing_rows(rows)


def _standing(partners: Partners) -> Standing:
    before, after, is_ambiguous = partners
    if after is not None and after.status == "failed":
        return Standing.FAILED
    if is_ambiguous:
        return Standing.AMBIGUOUS
    if before is None or before.status not in ("ok", "untrained"):
        return Standing.NEW
    if after is None or after.status not in ("ok", before.status):
        return Standing.LOST
    return Standing.UNTRAINED if before.status == "untrained" else Standing.COMPARED


def _compared(partners: Partners) -> Pair:
    before, after, _ = partners
    pair = Pair(before=before, after=after, standing=_standing(partners))
    if not before or not after or pair.standing not in (Standing.COMPARED, Standing.UNTRAINED):
        return pair
    pair = replace(pair, differences=differences(before, after))
    if pair.standing is Standing.UNTRAINED:
        return pair
    return _with_latency(_with_accuracy(pair, before, after), before, after)


def _with_accuracy(pair: Pair, before: Row, after: Row) -> Pair:
    if obstacle := data_obstacle(before, after):
        return replace(pair, accuracy_obstacle=obstacle)
    before, after = on_common_images([before, after])
    earlier, later = before.evaluate(before.judged_images), after.evaluate(after.judged_images)
    change = later.resampled() - earlier.resampled()
    classes = {name: at for at, name in enumerate(earlier.dataset.class_names) if change.groups[at]}
    return replace(
        pair,
        before=before,
        after=after,
        ap_change=allowing_for_rare_failures(change.interval(), before, after),
        by_size={
            size: (later.resampled(metric) - earlier.resampled(metric)).interval()
            for size, metric in SIZE_METRICS.items()
        },
        by_class={name: change.of_class(label).interval() for name, label in classes.items()},
        class_groups={
            name: min(change.groups[at], change.all_groups) for name, at in classes.items()
        },
        at_threshold=threshold_change(before, after, earlier, later),
    )


def _with_slices(
    slice_up: Callable[[Dataset], Dataset], earlier: Dataset, later: Dataset
) -> Dataset:
    known = earlier.slices if list(earlier.image_ids) == list(later.image_ids) else {}
    return slice_up(replace(later, slices={**known, **later.slices}))


def _by_slice(pair: Pair, sliced: Callable[[Dataset, Dataset], Dataset], pairs: int) -> Pair:
    if not pair.before or not pair.after or not pair.ap_change.is_known:
        return pair
    dataset = sliced(pair.before.judged_images, pair.after.judged_images)
    if not dataset.slices:
        return pair
    slices = slices_of(dataset)
    before, after = (
        resampled_slices(row.evaluate(dataset), slices) for row in (pair.before, pair.after)
    )
    changes = {
        f"{part.field}={part.value}": change_on(old, new, len(part.images), pairs * len(slices))
        for part, old, new in zip(slices, before, after, strict=True)
    }
    return replace(
        pair,
        by_slice={name: change for name, (change, _) in changes.items() if change.is_known},
        least_harm={name: -strict.high for name, (_, strict) in changes.items()},
    )


def _with_latency(pair: Pair, before: Row, after: Row) -> Pair:
    if not (before.latency.p50.is_known and after.latency.p50.is_known):
        return replace(pair, latency_obstacle=Obstacle.NOT_TIMED)
    if before.execution.hardware != after.execution.hardware:
        return replace(pair, latency_obstacle=Obstacle.OTHER_HARDWARE)
    if obstacle := image_obstacle(before, after):
        return replace(pair, latency_obstacle=obstacle)
    times = before.call_times(), after.call_times()
    return replace(
        pair,
        latency_change=latency.percentile_change(*times, 50),
        p95_change=latency.percentile_change(*times, 95),
    )


def _judged(pair: Pair, gate: Gate, pairs: int) -> Pair:
    """Apply a gate to one of so many pairs."""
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
    return replace(pair, findings=findings, verdict=_worst(found.verdict for found in findings))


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
    judged_images, obstacle = after.judged_images, pair.accuracy_obstacle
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
    """A verdict needs the whole interval on one side of the limit, which is in hundredths."""
    if obstacle:
        return Finding(measure, limit, "inconclusive", obstacle)
    if 100 * harm.high <= limit + 1e-9:
        return Finding(measure, limit, "pass")
    if 100 * harm.low > limit:
        return Finding(measure, limit, "regression")
    return Finding(measure, limit, "inconclusive", is_unsure=True)


def _worst(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    return max(filter(None, verdicts), key=BY_SEVERITY.index, default=None)
