"""Bring the records that older releases stored up to date as they are read. No file is changed.

Format 1 differs so much that it has a reader of its own, in `format_1.py`.
"""

from pathlib import Path

from msgspec.structs import replace

from detbench.core.files import read_record
from detbench.models.bundle_record import goal_in_words_as_terms
from detbench.runs.store.manifest import Manifest
from detbench.runs.store.outcome import Caveat, Outcome
from detbench.runs.store.requirements import Requirements, SweepGoal
from detbench.runs.store.sweep_record import SweepRecord


def requirements_before_format_3(folder: Path, manifest: Manifest) -> Requirements:
    """Gather the requirements of a folder without budget.json, from its manifest and its sweeps."""
    budgets = [command.budget for command in manifest.invocations if command.budget is not None]
    goals = []
    for plan in manifest.rows:
        path = folder / "rows" / str(plan.number) / "sweep.json"
        if path.exists():
            sweep = read_record(path, SweepRecord)
            terms = goal_in_words_as_terms(sweep.goal)
            per_class = "--per-class" in (sweep.flags or [])
            if terms or per_class:  # a search sweeps its winner unasked, for the default goal
                goals.append(SweepGoal(row=plan.number, terms=terms, per_class=per_class))
    return Requirements(budget=budgets[-1] if budgets else [], sweep_goals=goals)


def with_download_caveats(outcome: Outcome) -> Outcome:
    """Give the kind "download" to a failed download that was stored before that kind existed.

    Such a caveat had the kind "weights", or it was the only note of an untrained row. Other caveats
    were stored in the same way, so only the text that those releases wrote can identify it.
    """
    caveats = []
    for caveat in outcome.caveats:
        is_about_weights = caveat.kind == "weights" or outcome.status == "untrained"
        is_download = is_about_weights and caveat.text.startswith("Cannot fetch")
        caveats.append(Caveat("download", caveat.text) if is_download else caveat)
    return replace(outcome, caveats=tuple(caveats))
