"""Write what a search found into its run folder, and give it as a typed result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from msgspec.structs import replace

from detbench.analysis.latency import FEWEST_CALLS
from detbench.core.interval import Interval
from detbench.core.tables import Tabular
from detbench.decide.decision import Decision, decide
from detbench.results.row import Row
from detbench.results.run import Run
from detbench.results.table import as_table
from detbench.results.timings import disturbances, with_timings
from detbench.searching.folder_lab import FolderLab
from detbench.searching.lab import Entrant
from detbench.searching.speed import SpeedLimits
from detbench.searching.strategy import Alternative, Findings
from detbench.store.folder import RunFolder
from detbench.store.measurement import SAMPLING
from detbench.store.outcome import Caveat, Latency, Outcome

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


def store_findings(findings: Findings, reasons: Mapping[Entrant, str], lab: FolderLab) -> None:
    """A row with all its images gets its AP. Any other gets its reason, and never a partial AP."""
    for entrant, reason in reasons.items():
        if lab.refusal(entrant):
            continue
        row, scored = lab.row(entrant), lab.scored(entrant)
        if scored == lab.images or row.has_figures():
            outcome = lab.finish(entrant).outcome()
            if row.plan.repeats:
                continue
            outcome = _with_choice(outcome, reason)
        else:
            caveats = (Caveat("status", reason),)
            key = row.plan.fingerprint.key
            outcome = Outcome(key=key, status="dropped", images=scored, caveats=caveats)
        if any(row.measurement.times(SAMPLING)):
            outcome = replace(outcome, latency=Latency(flags=tuple(disturbances(row, SAMPLING))))
            if len(lab.timing(entrant).call_ms) >= FEWEST_CALLS[50]:
                outcome = replace(outcome, execution=row.description().execution)
                outcome = with_timings(outcome, row, [SAMPLING])
        if outcome.status == "dropped" and findings.reasons[entrant].is_disturbed:
            outcome = replace(outcome, caveats=(*outcome.caveats, DROPPED_WHILE_DISTURBED))
        row.save_outcome(outcome)
    for entrant, (optimism, among) in findings.optimism.items():
        row = lab.row(entrant)
        row.save_outcome(_allowing_for(optimism, among, row.outcome()))


def time_the_choice_afresh(folder: RunFolder, lab: FolderLab, entrants: Sequence[Entrant]) -> None:
    """Make sure that the decision's row has been timed in full, and not only while it was raced.

    The decision may name another row than the race did, such as a faster one that ties with it.
    """
    waiting = {entrant.number: entrant for entrant in entrants}
    while (decision := decide(Run(folder).rows)) and (row := decision.row):
        if row.plan.repeats or row.number not in waiting:
            return
        entrant = waiting.pop(row.number)
        SpeedLimits(decision.budget, lab).time_until_settled(entrant)
        stored = lab.row(entrant)
        stored.save_outcome(_with_choice(stored.outcome(), ""))


def _with_choice(outcome: Outcome, text: str) -> Outcome:
    """Replace what an outcome says about the search's choice."""
    caveats = [caveat for caveat in outcome.caveats if caveat.kind != "choice"]
    return replace(outcome, caveats=(*caveats, *([Caveat("choice", text)] if text else [])))


def _allowing_for(optimism: float, among: int, outcome: Outcome) -> Outcome:
    text = f"Its interval allows for its having been chosen from {among} settings."
    outcome = _with_choice(outcome, text if among > 1 else "")
    return replace(outcome, accuracy=outcome.accuracy.allowing_for(optimism))


def as_search(findings: Findings, run: Run) -> Search:
    """Join what the race found with the decision on the finished run."""
    decision = decide(run.rows)

    def row_of(entrant: Entrant) -> Row:
        return run.rows[entrant.number - 1]

    def compared(other: Alternative) -> Compared:
        return Compared(row_of(other.entrant), *other[1:])

    winners = [row_of(entrant) for entrant in findings.proved]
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
