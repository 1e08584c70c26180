"""Write what a search found into its run folder, and give it as a typed result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from msgspec.structs import replace

from detbench.analysis.latency import FEWEST_CALLS
from detbench.core.interval import Interval
from detbench.core.tables import Tabular
from detbench.decide.budget import Limit
from detbench.decide.pick import Pick, pick
from detbench.results.row import Row
from detbench.results.run import Run
from detbench.results.table import as_table
from detbench.results.timings import with_timings
from detbench.searching.folder_lab import FolderLab
from detbench.searching.lab import Entrant
from detbench.searching.strategy import Alternative, Findings
from detbench.store.folder import RunFolder
from detbench.store.measurement import SAMPLING
from detbench.store.outcome import Caveat, Outcome
from detbench.store.search_record import SearchRecord


class Compared(NamedTuple):
    """Another row, against the winner."""

    row: Row
    ap_change: Interval
    """As a fraction, on the images that both were scored on."""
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
    row: Row | None
    """The winner, or with no budget the most accurate. `None` if nothing fits."""
    pick: Pick | None
    """`row` or the nearest miss, against the budget. `None` if nothing could be measured."""
    frontier: Sequence[Row] = ()
    """With no budget: each row that nothing faster matches, the fastest first."""
    rivals: Sequence[Compared] = ()
    """Rows that fit, and could not be told from it."""
    beyond: Compared | None = None
    """What a slightly larger budget would buy."""
    untried: Sequence[Row] = ()
    is_complete: bool = True
    """Whether it ended before its time did."""

    def __repr__(self) -> str:
        return f"<Search {self.row}>"

    def __fspath__(self) -> str:
        return self.run.__fspath__()

    @property
    def table(self) -> pd.DataFrame:
        """The rows that were scored on all the images."""
        return as_table([row for row in self.run.rows if row.is_scored] or self.run.rows)


def store_findings(
    findings: Findings, reasons: Mapping[Entrant, str], lab: FolderLab, folder: RunFolder
) -> None:
    """A row with all its images gets its AP. Any other gets its reason, and never a partial AP."""
    for entrant, reason in reasons.items():
        if lab.refusal(entrant) or lab.row(entrant).has_figures():
            continue
        row, scored = lab.row(entrant), lab.scored(entrant)
        if scored == lab.images:
            outcome = lab.finish(entrant).outcome()
            outcome = replace(outcome, caveats=(*outcome.caveats, Caveat("choice", reason)))
        else:
            caveats = (Caveat("status", reason),)
            key = row.plan.fingerprint.key
            outcome = Outcome(key=key, status="dropped", images=scored, caveats=caveats)
        if (
            any(row.measurement.times(SAMPLING))
            and len(lab.timing(entrant).calls) >= FEWEST_CALLS[50]
        ):
            outcome = replace(outcome, execution=row.description().execution)
            outcome = with_timings(outcome, row, [SAMPLING])
        row.save_outcome(outcome)
    for entrant, (optimism, among) in findings.optimism.items():
        row = lab.row(entrant)
        row.save_outcome(_allowing_for(optimism, among, row.outcome()))
    terms = folder.manifest.invocations[-1].budget or []
    winner = findings.proved[0].number if findings.proved and terms else None
    folder.save_search(SearchRecord(winner, terms))


def _allowing_for(optimism: float, among: int, outcome: Outcome) -> Outcome:
    caveats = [caveat for caveat in outcome.caveats if caveat.kind != "choice"]
    if among > 1:
        text = f"Its interval allows for its having been chosen from {among} settings."
        caveats.append(Caveat("choice", text))
    return replace(
        outcome, accuracy=outcome.accuracy.allowing_for(optimism), caveats=tuple(caveats)
    )


def as_search(findings: Findings, budget: Sequence[Limit], run: Run) -> Search:
    def row_of(entrant: Entrant) -> Row:
        return run.rows[entrant.number - 1]

    def compared(other: Alternative) -> Compared:
        return Compared(row_of(other.entrant), *other[1:])

    return Search(
        run=run,
        row=row_of(findings.proved[0]) if findings.proved else None,
        pick=pick([row_of(findings.nearest)], budget) if findings.nearest else None,
        frontier=[] if budget else [row_of(entrant) for entrant in findings.proved[::-1]],
        rivals=[compared(rival) for rival in findings.rivals],
        beyond=compared(findings.beyond) if findings.beyond else None,
        untried=[row_of(e) for e, reason in findings.reasons.items() if reason.kind == "untried"],
        is_complete=findings.is_complete,
    )
