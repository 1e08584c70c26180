"""Write what a search found into its run folder, and give it as a typed result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from msgspec.structs import replace

from detbench.core.interval import Interval
from detbench.core.tables import Tabular
from detbench.decide.decision import Decision, decide
from detbench.decide.search.folder_measurer import FolderMeasurer
from detbench.decide.search.measurer import Candidate
from detbench.decide.search.speed import SpeedLimits
from detbench.decide.search.strategy import Alternative, Findings
from detbench.metrics.latency import FEWEST_CALLS
from detbench.runs.row import Row
from detbench.runs.run import Run
from detbench.runs.store.folder import RunFolder
from detbench.runs.store.measurement import SAMPLING
from detbench.runs.store.outcome import Caveat, Latency, Outcome
from detbench.runs.table import as_table
from detbench.runs.timings import disturbances, with_timings

DROPPED_WHILE_DISTURBED = Caveat(
    "disturbed", "Its timing was disturbed, so the next search of this run times it again."
)


class Compared(NamedTuple):
    """Another row, against the winner."""

    row: Row
    ap_change: Interval
    """As a fraction, on the images that both were scored on.

    It is in precision or recall if the budget ranks rows by that.
    """
    images: int
    speedup: float


@dataclass(frozen=True, kw_only=True, repr=False)
class Search(Tabular):
    """The outcome of `search`. It can stand wherever its run's path can.

    Example:
        >>> found = detbench.search(detector="best.pt", data="data.yaml", budget="p95<=30ms")
        >>> found.row, found.run.table
    """

    run: Run
    decision: Decision | None
    """What `pick` gives for the run. `None` if nothing could be measured."""
    frontier: Sequence[Row] = ()
    """With no budget: each row that nothing faster matches, the fastest first."""
    rivals: Sequence[Compared] = ()
    """Rows that fit, and could not be told from it."""
    beyond: Compared | None = None
    """What a slightly larger budget would buy."""
    untried: Sequence[Row] = ()
    is_complete: bool = True
    """Whether it ended before its time did."""

    @property
    def row(self) -> Row | None:
        """The winner, or with no budget the most accurate. `None` if nothing fits."""
        return self.decision.row if self.decision else None

    def __repr__(self) -> str:
        return f"<Search {self.row}>"

    def __fspath__(self) -> str:
        return self.run.__fspath__()

    @property
    def table(self) -> pd.DataFrame:
        """The rows that were scored on all the images."""
        return as_table([row for row in self.run.rows if row.is_scored] or self.run.rows)


def store_findings(
    findings: Findings, reasons: Mapping[Candidate, str], measurer: FolderMeasurer
) -> None:
    """A row with all its images gets its AP. Any other gets its reason, and never a partial AP."""
    for candidate, reason in reasons.items():
        if measurer.refusal(candidate):
            continue
        row, scored = measurer.row(candidate), measurer.scored(candidate)
        if scored == measurer.images or row.has_figures():
            outcome = measurer.finish(candidate).outcome()
            if row.plan.repeats:
                continue
            outcome = _with_choice(outcome, reason)
        else:
            caveats = (Caveat("status", reason),)
            key = row.plan.fingerprint.key
            outcome = Outcome(key=key, status="dropped", images=scored, caveats=caveats)
        if any(row.measurement.times(SAMPLING)):
            outcome = replace(outcome, latency=Latency(flags=tuple(disturbances(row, SAMPLING))))
            if len(measurer.timing(candidate).call_ms) >= FEWEST_CALLS[50]:
                outcome = replace(outcome, execution=row.description().execution)
                outcome = with_timings(outcome, row, [SAMPLING])
        if outcome.status == "dropped" and findings.reasons[candidate].is_disturbed:
            outcome = replace(outcome, caveats=(*outcome.caveats, DROPPED_WHILE_DISTURBED))
        row.save_outcome(outcome)
    for candidate, (selection_bias, among) in findings.selection_bias.items():
        row = measurer.row(candidate)
        row.save_outcome(_allowing_for(selection_bias, among, row.outcome()))


def time_the_choice_afresh(
    folder: RunFolder, measurer: FolderMeasurer, candidates: Sequence[Candidate]
) -> None:
    """Make sure that the decision's row has been timed in full, and not only while it was raced.

    The decision may name another row than the race did, such as a faster one that ties with it.
    """
    waiting = {candidate.number: candidate for candidate in candidates}
    while (decision := decide(Run(folder).rows)) and (row := decision.row):
        if row.plan.repeats or row.number not in waiting:
            return
        candidate = waiting.pop(row.number)
        SpeedLimits(decision.budget, measurer).time_until_settled(candidate)
        stored = measurer.row(candidate)
        stored.save_outcome(_with_choice(stored.outcome(), ""))


def _with_choice(outcome: Outcome, text: str) -> Outcome:
    """Replace what an outcome says about the search's choice."""
    caveats = [caveat for caveat in outcome.caveats if caveat.kind != "choice"]
    return replace(outcome, caveats=(*caveats, *([Caveat("choice", text)] if text else [])))


def _allowing_for(selection_bias: float, among: int, outcome: Outcome) -> Outcome:
    text = f"Its interval allows for its having been chosen from {among} settings."
    outcome = _with_choice(outcome, text if among > 1 else "")
    return replace(outcome, accuracy=outcome.accuracy.allowing_for(selection_bias))


def as_search(findings: Findings, run: Run) -> Search:
    """Join what the race found with the decision on the finished run."""
    decision = decide(run.rows)

    def row_of(candidate: Candidate) -> Row:
        return run.rows[candidate.number - 1]

    def compared(other: Alternative) -> Compared:
        return Compared(row_of(other.candidate), *other[1:])

    winners = [row_of(candidate) for candidate in findings.proved]
    has_won_the_race = bool(winners and decision and decision.row is winners[0])
    return Search(
        run=run,
        decision=decision,
        frontier=[] if decision and decision.budget else winners[::-1],
        rivals=[compared(rival) for rival in findings.rivals if has_won_the_race],
        beyond=compared(findings.beyond) if findings.beyond and has_won_the_race else None,
        untried=[row_of(e) for e, reason in findings.reasons.items() if reason.kind == "untried"],
        is_complete=findings.is_complete,
    )
