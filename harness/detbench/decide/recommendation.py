"""The row that a report recommends, and the few that are worth setting beside it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from detbench.decide.budget import parse_budget
from detbench.decide.pick import Pick, pick
from detbench.decide.ranking import ap_change, by_accuracy, frontier
from detbench.results.row import Row
from detbench.results.run import search_winner

SHORTLIST = 30


class Recommendation(NamedTuple):
    pick: Pick
    terms: Sequence[str]
    """The budget of the run's search, if it had one."""
    shortlist: Sequence[Row]
    """The recommended row or the nearest miss, the frontier, each model's best, and others."""
    fitting: int
    ties: Sequence[Row]
    """The rows of the shortlist that fit, and that the images cannot tell from it."""


def recommend(rows: Sequence[Row]) -> Recommendation | None:
    """A search's winner, or else what `pick` gives. The rows must be on one basis."""
    if not (scored := by_accuracy([row for row in rows if row.can_ship])):
        return None
    search = rows[0].stored.run.search() if len({row.run_folder for row in rows}) == 1 else None
    winner, is_whole = search_winner(scored), len(rows) == len(rows[0].manifest.rows)
    terms = search.budget if search and (winner or is_whole) else []
    budget = parse_budget(terms)
    fitting = [row for row in scored if not any(limit.miss(row) for limit in budget)]
    notable = [*scored[:2], *frontier(scored)[::-1], *_best_of_each(scored), *scored]
    chosen = pick([winner] if winner else list(dict.fromkeys(notable))[:SHORTLIST], budget)
    if terms and not winner:  # a row may seem to fit, and have failed its proof
        chosen = replace(chosen, row=None)
    best, *others = list(dict.fromkeys([chosen.nearest, *notable]))[:SHORTLIST]
    ties = [row for row in others if row in fitting and not ap_change(best, row).excludes_zero]
    return Recommendation(chosen, terms, [best, *others], len(fitting), ties)


def _best_of_each(rows: Sequence[Row]) -> list[Row]:
    """Of each detector, as `pick` would choose among its rows."""
    detectors = dict.fromkeys(row.label.detector for row in rows)
    return [by_accuracy([r for r in rows if r.label.detector == name])[0] for name in detectors]
