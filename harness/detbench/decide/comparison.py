"""Compare two runs: pair their rows, and measure what changed within each pair.

A row is one detector under one setting. `gate` then judges each pair against the user's limits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import pandas as pd

from detbench.core.dataset import Dataset
from detbench.core.tables import Tabular
from detbench.decide.decision import decide, stored_budget
from detbench.decide.gate import Gate, judge_pair, worst_verdict
from detbench.decide.harm import allowing_for_rare_failures, threshold_change
from detbench.decide.judging import terms_known_to
from detbench.decide.pairing import Partners, differences, pair_up
from detbench.decide.row_pair import Pair, Standing, Verdict
from detbench.metrics import latency
from detbench.metrics.slice_scores import change_on, resampled_slices, slices_of
from detbench.runs.comparability import (
    Obstacle,
    data_obstacle,
    image_obstacle,
    on_common_images,
    replaced_rows,
)
from detbench.runs.row import Row
from detbench.runs.run import is_whole_run

SIZE_METRICS = {"small": "APs", "medium": "APm", "large": "APl"}


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """The outcome of `compare`.

    Example:
        >>> comparison = detbench.compare("baseline", "results/latest", max_ap_drop=0.5)
        >>> comparison.verdict, comparison.pairs[0].ap_change.low
    """

    gate: Gate
    verdict: Verdict | None
    """The worst verdict of any pair, or `None` if no limit was set."""
    pairs: Sequence[Pair]

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.pairs)} rows: {self.verdict or 'no gate'}>"

    @property
    def table(self) -> pd.DataFrame:
        """A DataFrame with a line for each pair."""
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
    """Pair two runs' rows, measure each pair's changes, and judge them by a gate.

    `slice_up` adds to a dataset the slices that the user asked for, besides those of the runs.
    """
    pairs = _pairs(before, after)
    sliced = cache(partial(_with_slices, slice_up))
    pairs = [judge_pair(_by_slice(pair, sliced, len(pairs)), gate, len(pairs)) for pair in pairs]
    verdict = worst_verdict(pair.verdict for pair in pairs) or "inconclusive"
    return Comparison(gate, verdict if gate.is_set else None, pairs)


def _pairs(before: Sequence[Row], after: Sequence[Row]) -> list[Pair]:
    """Compare two runs' rows by their settings or, if one is a search, what each would ship."""
    if not (_is_search(before) or _is_search(after)):
        return [
            _compared(partners) for partners in pair_up(_current_rows(before), _current_rows(after))
        ]
    old = _chosen(before, after)
    new = _chosen(after, before)
    pairs = [_compared(partners) for partners in pair_up(old, new)]
    # A run that kept its old model would pass by that alone, so its best new model is judged too.
    known = {row.plan.model_id for row in before}
    added = [row for row in _current_rows(after) if row.plan.model_id not in known]
    if len(old) == 1 and added and all(row.plan.model_id in known for row in new):
        challenger = Partners(old[0], _chosen(added, before)[0])
        pairs.append(replace(_compared(challenger), is_challenger=True))
    return pairs


def _is_search(rows: Sequence[Row]) -> bool:
    """Whether these rows are a whole run that was searched under a budget."""
    return is_whole_run(rows) and any(command.budget for command in rows[0].manifest.invocations)


def _current_rows(rows: Sequence[Row]) -> list[Row]:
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
    return [decision.nearest] if decision else _current_rows(rows)


def _standing(partners: Partners) -> Standing:
    """Classify a pair by which of its two rows have figures."""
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
    """Work out the changes between two rows, as far as both have figures."""
    before, after, _ = partners
    pair = Pair(before=before, after=after, standing=_standing(partners))
    if not before or not after or pair.standing not in (Standing.COMPARED, Standing.UNTRAINED):
        return pair
    pair = replace(pair, differences=differences(before, after))
    if pair.standing is Standing.UNTRAINED:
        return pair
    return _with_latency(_with_accuracy(pair, before, after), before, after)


def _with_accuracy(pair: Pair, before: Row, after: Row) -> Pair:
    """Add the changes in accuracy to a pair, or else why the rows' data cannot be compared."""
    if obstacle := data_obstacle(before, after):
        return replace(pair, accuracy_obstacle=obstacle)
    before, after = on_common_images([before, after])
    earlier = before.evaluate(before.judged_images)
    later = after.evaluate(after.judged_images)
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
    """Return the later dataset with the slices of both, and those that were asked for."""
    known = earlier.slices if list(earlier.image_ids) == list(later.image_ids) else {}
    return slice_up(replace(later, slices={**known, **later.slices}))


def _by_slice(pair: Pair, sliced: Callable[[Dataset, Dataset], Dataset], pairs: int) -> Pair:
    """Add the change in AP on each slice to a pair, which is one of `pairs` in the comparison."""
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
    """Add the changes in p50 and p95 to a pair, or else why the rows' times cannot be compared."""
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
