"""The record in budget.json: what the user last required of a run's rows.

It never names the chosen row, which is worked out again from these requirements each time.
"""

import msgspec


class SweepGoal(msgspec.Struct, kw_only=True):
    """The goal for which a sweep was told to choose the score threshold."""

    row: int | None
    """The row that was swept, or `None` if the whole run was."""
    terms: list[str]
    """Budget terms on recall and precision. With no terms, the goal is the best F1."""
    per_class: bool = False


class Requirements(msgspec.Struct, kw_only=True):
    """Everything that a decision needs from a run folder, besides the measurements."""

    budget: list[str] = []
    """The terms of the latest `search`, or of the latest `export --budget`."""
    sweep_goals: list[SweepGoal] = []
    """The goals of past sweeps, oldest first."""
    excluded_rows: list[int] = []
    """The rows that contradict a flag of the latest search, such as its `--size`."""
    exported_as: dict[int, int] = {}
    """Maps a row that `export` had to measure in another form to the new row for that form."""
