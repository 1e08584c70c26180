"""budget.json: what the user last asked of a run's rows. It never names a winner."""

from pathlib import Path

import msgspec

from detbench.core.files import read_record
from detbench.models.bundle_record import goal_in_words_as_terms
from detbench.runs.store.manifest import Manifest
from detbench.runs.store.sweep_record import SweepRecord

FILE = "budget.json"


class SweepGoal(msgspec.Struct, kw_only=True):
    """What a sweep was told to choose the score threshold for."""

    row: int | None
    """The row that was swept, or `None` if the whole run was."""
    terms: list[str]
    """Recall and precision terms. With none, the goal is the best F1."""
    per_class: bool = False


class Requirements(msgspec.Struct, kw_only=True):
    """All that a decision needs of a run folder, besides its measurements."""

    budget: list[str] = []
    """The terms of the latest `search`, or of the latest `export --budget`."""
    sweep_goals: list[SweepGoal] = []
    """The oldest comes first."""
    excluded_rows: list[int] = []
    """The rows that contradict a flag of the latest search, such as its `--size`."""
    exported_as: dict[int, int] = {}
    """For a row that `export` had to measure in another form, the row of that form."""


def read_requirements(folder: Path, manifest: Manifest) -> Requirements:
    """Read a folder's requirements, whatever its format."""
    if (folder / FILE).exists():
        return read_record(folder / FILE, Requirements)
    return _before_format_3(folder, manifest)


def _before_format_3(folder: Path, manifest: Manifest) -> Requirements:
    """Gather the requirements from where formats 1 and 2 kept them: the manifest and the sweeps."""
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
