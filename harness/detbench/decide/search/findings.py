"""Write what a search found into its run folder, and return it as a typed result.

A *row* is one setting in a run, with its results. Each of the search's candidates is one row.
"""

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
    """Another row, compared with the winner."""

    row: Row
    ap_change: Interval
    """Its AP minus the winner's, as a fraction, on the images that both were scored on.

    The change is in precision or recall instead if the budget ranks rows by that.
    """
    images: int
    speedup: float
    """The winner's time per image divided by this row's."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Search(Tabular):
    """The outcome of `search`. It can be passed wherever the path of its run is accepted.

    Example:
        >>> found = detbench.search(
        ...     detector="best.onnx", data="data.yaml", budget="p95<=30ms", out="searched"
        ... )  # doctest: +SKIP
        >>> found.row, found.run.table  # doctest: +SKIP
    """

    run: Run
    decision: Decision | None
    """What `pick` gives for the run. `None` if nothing could be measured."""
    frontier: Sequence[Row] = ()
    """With no budget, the Pareto frontier of accuracy and latency, the fastest row first."""
    rivals: Sequence[Compared] = ()
    """The rows that fit, and whose accuracy is not significantly different from the winner's."""
    beyond: Compared | None = None
    """What a slightly larger budget would buy."""
    untried: Sequence[Row] = ()
    """The rows that were not reached before the deadline."""
    is_complete: bool = True
    """Whether the search ended before its deadline."""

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
    """Save each losing row's reason for losing, and each winner's selection bias.

    A row that was scored on all the images keeps its AP. Any other is marked as dropped and gets no
    AP, because a figure from part of the images could not be compared with the rest.
    """
    for candidate, reason in reasons.items():
        if measurer.refusal(candidate):
            continue
        row = measurer.row(candidate)
        scored = measurer.scored(candidate)
        if scored == measurer.image_count or row.has_figures():
            outcome = measurer.finish(candidate).outcome()
            if row.plan.repeats:  # It has been timed in full, so its outcome is complete.
                continue
            outcome = _with_choice_note(outcome, reason)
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
    for candidate, (selection_bias, candidate_count) in findings.selection_bias.items():
        row = measurer.row(candidate)
        note = f"Its interval allows for its having been chosen from {candidate_count} settings."
        outcome = _with_choice_note(row.outcome(), note if candidate_count > 1 else "")
        row.save_outcome(replace(outcome, accuracy=outcome.accuracy.allowing_for(selection_bias)))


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
        stored.save_outcome(_with_choice_note(stored.outcome(), ""))


def _with_choice_note(outcome: Outcome, text: str) -> Outcome:
    """Replace an outcome's note on the search's choice. An empty `text` removes the note."""
    caveats = [caveat for caveat in outcome.caveats if caveat.kind != "choice"]
    return replace(outcome, caveats=(*caveats, *([Caveat("choice", text)] if text else [])))


def as_search(findings: Findings, run: Run) -> Search:
    """Combine the search's findings with the decision on the finished run.

    The comparisons with the winner are left out if the decision names another row.
    """
    decision = decide(run.rows)

    def row_of(candidate: Candidate) -> Row:
        return run.rows[candidate.number - 1]

    def compared(other: Alternative) -> Compared:
        return Compared(row_of(other.candidate), *other[1:])

    winners = [row_of(candidate) for candidate in findings.winners]
    agrees_with_search = bool(winners and decision and decision.row is winners[0])
    return Search(
        run=run,
        decision=decision,
        frontier=[] if decision and decision.budget else winners[::-1],
        rivals=[compared(rival) for rival in findings.rivals if agrees_with_search],
        beyond=compared(findings.beyond) if findings.beyond and agrees_with_search else None,
        untried=[
            row_of(candidate)
            for candidate, reason in findings.reasons.items()
            if reason.kind == "untried"
        ],
        is_complete=findings.is_complete,
    )
