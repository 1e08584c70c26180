"""The one decision that every command shows: which row to ship, and at which score threshold.

A row is one detector under one setting. Its *merit* is the figure that the budget ranks accuracy
by: AP, or else the precision at a required recall, or the reverse. `Assessment.merit` holds its
bootstrap resamples, and `Assessment.merit_value` its estimate.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import pandas as pd

from detbench.core.errors import DetbenchError
from detbench.core.interval import Interval
from detbench.core.tables import Tabular
from detbench.decide.assessment import Assessment
from detbench.decide.budget import Budget, TermResult
from detbench.decide.operating_point import OperatingPoint
from detbench.decide.ranking import by_accuracy, frontier, images_to_tell, per_image, slowness
from detbench.runs.comparability import (
    current_rows,
    on_common_images,
    require_same_data,
    rival_hardware,
)
from detbench.runs.row import Row
from detbench.runs.table import as_table

# Set by judgement: each shortlisted row costs a bootstrap and, on the page, a diagnosis.
SHORTLIST_ROWS = 30
UNMEASURED_DISTANCE = 1e3  # in limits; further than any measured figure is likely to miss


class Rival(NamedTuple):
    """A row that fits, and is not significantly different from the chosen one."""

    row: Row
    change: Interval
    """From the chosen row, in the figure that accuracy is ranked by, as a fraction."""
    speedup: float
    """How many times as fast as the chosen row it is, per image. NaN on other hardware."""
    more_images: float
    """About how many more images would tell the two apart. NaN if no number would."""

    @property
    def ap_change(self) -> Interval:
        """The same as `change`, which is in AP unless a recall or precision term ranks the rows."""
        return self.change


@dataclass(frozen=True, kw_only=True, repr=False)
class Decision(Tabular):
    """The row to ship, its score threshold, and how sure that is. `pick` returns one.

    Example:
        >>> decision = detbench.pick("results/latest", budget="p95<=50ms")
        >>> decision.row, decision.threshold.score, decision.unproven
    """

    budget: Budget
    rows: Sequence[Row]
    """All the rows that were given, also those that could not be chosen."""
    candidates: Sequence[Row]
    """The rows that could be chosen."""
    fitting: Sequence[Row]
    """The candidates that meet the budget by their best estimates. The best comes first."""
    nearest: Row
    """The chosen row, or else the one that misses the budget by least."""
    assess: Callable[[Row], Assessment]
    """Gives any row's threshold and standing under this budget."""

    def __repr__(self) -> str:
        return f"<Decision {self.row}>"

    @property
    def row(self) -> Row | None:
        """The row to ship, or `None` if nothing fits."""
        return self.fitting[0] if self.fitting else None

    @property
    def threshold(self) -> OperatingPoint:
        """The score thresholds of `nearest`, with its precision and recall there."""
        return self.assess(self.nearest).point

    @property
    def terms(self) -> list[TermResult]:
        """Each term's status for `nearest`: `proven`, `unproven` or `missed`."""
        return self.assess(self.nearest).results

    @property
    def unproven(self) -> list[str]:
        """The terms that `nearest` seems to meet, but that these measurements do not prove."""
        return [result.term.text for result in self.terms if result.status == "unproven"]

    @cached_property
    def best_proven(self) -> Row | None:
        """The best row for which every term of the budget is proven."""
        return next((row for row in self.fitting if self.assess(row).is_proven), None)

    @cached_property
    def shortlist(self) -> list[Row]:
        """`nearest`, and the rows that are most worth setting beside it."""
        ranked = by_accuracy(self.candidates)
        detectors = dict.fromkeys(row.label.detector for row in ranked)
        # Each detector's rows are ranked again, because speed only breaks ties for first place.
        best_of_each = [
            by_accuracy([row for row in ranked if row.label.detector == detector])[0]
            for detector in detectors
        ]
        # The frontier comes fastest first, so it is reversed to favour the most accurate.
        notable = [self.nearest, *self.fitting[:2], *frontier(ranked)[::-1], *best_of_each]
        others = [row for row in self.rows if row.can_ship]
        return list(dict.fromkeys([*notable, *self.fitting, *ranked, *others]))[:SHORTLIST_ROWS]

    @cached_property
    def rivals(self) -> list[Rival]:
        """The shortlisted rows that fit, and tie with `row` in the figure that ranks them."""
        others = [self._against(row) for row in self.fitting[1:] if row in self.shortlist]
        if self.budget.rule == "fastest":
            slowest_plausible = per_image(self.nearest).high
            return [other for other in others if per_image(other.row).low <= slowest_plausible]
        return [other for other in others if not other.change.excludes_zero]

    @cached_property
    def disturbed(self) -> list[Row]:
        """The rows that might be better than `row`, had their timing not been disturbed."""
        best_merit = self.assess(self.row).merit_value if self.row else -1.0
        # A search leaves this caveat on a row that it dropped while the timing was disturbed. Such
        # a row always counts, whereas a candidate counts only if a better time could make it win.
        found = [row for row in self.rows if any(c.kind == "disturbed" for c in row.caveats)]
        for row in self.candidates:
            if row is self.row or not row.latency.is_disturbed:
                continue
            missed = {result.term.metric.kind for result in self.assess(row).misses}
            if self.budget.rule == "fastest":
                might_win = not missed and self.row is not None
            else:
                might_win = missed == {"speed"} and self.assess(row).merit_value > best_merit
            if might_win:
                found.append(row)
        return found

    @property
    def table(self) -> pd.DataFrame:
        """The chosen row and its rivals, or else the nearest miss."""
        table = as_table([self.nearest, *(rival.row for rival in self.rivals)])
        table.insert(0, "picked", [self.row is not None] + [False for _ in self.rivals])
        return table

    def _against(self, other: Row) -> Rival:
        row = self.nearest
        change = (self.assess(other).merit - self.assess(row).merit).interval()
        is_same_hardware = row.execution.hardware == other.execution.hardware
        speedup = slowness(row) / slowness(other) if is_same_hardware else math.nan
        return Rival(
            other, change, speedup, images_to_tell(change, change.value, len(row.judged_images))
        )


Pick = Decision  # the name under which `pick` has always returned it


def decide(rows: Sequence[Row], budget: Budget | None = None) -> Decision | None:
    """Choose among rows by their stored measurements, or return `None` if none has an accuracy.

    With no budget, that of the rows' run folder is used.
    """
    require_same_data(rows, "be ranked together")
    rows = on_common_images(rows)
    # Rows whose model has been replaced, or that the latest search excluded, are left out.
    candidates = current_rows([row for row in rows if row.can_ship])
    if not candidates:
        return None
    terms = stored_budget(rows) if budget is None else budget
    if terms.rule == "fastest" or terms.of_kind("speed"):
        candidates = _on_one_machine(candidates, must_be=budget is not None)

    assess = cache(lambda row: Assessment(row, terms))
    fitting = _without_exported([row for row in candidates if assess(row).fits])
    if terms.rule == "fastest":
        fitting.sort(key=lambda row: (slowness(row), -row.judged.ap.value))
    else:
        can_compare_speed = not rival_hardware(candidates)
        fitting = by_accuracy(fitting, lambda row: assess(row).merit_value, can_compare_speed)
    nearest = fitting[0] if fitting else min(map(assess, candidates), key=_distance).row
    return Decision(
        budget=terms,
        rows=rows,
        candidates=candidates,
        fitting=fitting,
        nearest=nearest,
        assess=assess,
    )


def stored_budget(rows: Sequence[Row]) -> Budget:
    """Return the budget of the rows' run folder. Runs with different budgets share none."""
    budgets = {tuple(row.stored.run.requirements.budget) for row in rows}
    return Budget.parse(budgets.pop() if len(budgets) == 1 else ())


def _on_one_machine(rows: list[Row], must_be: bool) -> list[Row]:
    """Keep the rows whose latency can be ranked: those from the last timed row's machine.

    With `must_be`, rows from several machines are refused instead.
    """
    rivals = rival_hardware(rows)
    if rivals and must_be:
        places = [f"{row.execution.hardware} ({row.run_folder}:{row.number})" for row in rivals]
        raise DetbenchError(
            f"Latency cannot be ranked across hardware: {' and '.join(places)}. Name rows from one "
            "machine, or measure the others there."
        )
    # `rival_hardware` only returns timed rows, so this is not empty if there are rivals.
    timed = [row for row in rows if row.latency.samples]
    return [row for row in rows if not rivals or not rival_hardware([timed[-1], row])]


def _without_exported(fitting: Sequence[Row]) -> list[Row]:
    """Let a row that `export` measured in a bundle's form take the place of its source."""
    places = {(row.run_folder, row.number) for row in fitting}
    return [
        row
        for row in fitting
        if (row.run_folder, row.stored.run.requirements.exported_as.get(row.number)) not in places
    ]


def _distance(assessment: Assessment) -> tuple[bool, bool, float, float]:
    """Order the rows that do not fit, by the sum of their misses as shares of the limits.

    Rows with an AP of 0.0 come last, and those with a barred licence just before them. A licence
    has no figure, so it counts as unmeasured. Every other term has a limit above zero.
    """
    misses = assessment.misses
    is_barred = any(miss.term.metric.kind == "licence" for miss in misses)
    shares = (
        miss.term.excess(miss.figure.value) / miss.term.limit
        if miss.figure.is_known
        else UNMEASURED_DISTANCE
        for miss in misses
    )
    return assessment.finds_nothing, is_barred, sum(shares), -assessment.row.judged.ap.value
