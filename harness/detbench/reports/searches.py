"""A search in words: while it runs, why each setting was dropped, and its verdict."""

import shlex
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from detbench.core.errors import counted, some_of
from detbench.decide.search.findings import Compared, Search
from detbench.decide.search.measurer import Candidate, Reason
from detbench.reports.alternatives import NOTABLY_FASTER
from detbench.reports.blocks import Block
from detbench.reports.diagnoses import RowDiagnosis
from detbench.reports.figures import change, figure, with_bounds
from detbench.reports.picks import pick_json
from detbench.reports.slices import failure_blocks
from detbench.reports.tables import named, notes_by_row, numbered, opening, results_table
from detbench.reports.terminal import log
from detbench.reports.terms import unit_of
from detbench.reports.verdict import caveats_of, verdict_on
from detbench.runs.row import Row
from detbench.runs.table import columns_of

MOST_RIVALS = 2


class SearchProgress:
    """One bar for the whole search, and a line whenever the lead changes."""

    def __init__(self, rows: Sequence[Row], show: Callable[[str, float, str], None]) -> None:
        self._names, self._show = {row.number: row.name for row in rows}, show
        self._started, self._left, self._leader = time.monotonic(), len(rows), ""
        self._announced = ""

    def on_job(self, task: str, share: float, status: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        heading = f"{minutes}:{seconds:02}, {counted(self._left, 'setting')} left"
        name = task.partition("] ")[2]
        if status.startswith("failed"):
            log(f"{name}: {status}")
        if self._leader != self._announced:  # only now, since deciding again passes many leaders
            log(f"Leader: {self._leader}, with {counted(self._left, 'setting')} left.")
            self._announced = self._leader
        leader = f"; leader: {self._leader}" if self._leader else ""
        done = min(0.999, 1 - self._left / len(self._names))
        self._show("search", done, f"{heading}{leader}; now: {name}, {status}")

    def on_leader(self, leader: Candidate | None, left: int) -> None:
        self._left = left
        if leader:
            self._leader = self._names.get(leader.number, self._leader)


def reason_text(reason: Reason) -> str:
    other = f"row {reason.other.number}" if reason.other else ""
    amount = f"{figure(reason.figure.value)} {unit_of(reason.measure)}"
    measured = f"its {reason.measure} was {amount} in {counted(reason.images, 'call')}"
    images = counted(reason.images, "image")
    return {
        "refused": f"It cannot run, as {other} showed.",
        "licence": "Its licence is barred, or not stated.",
        "same": f"Its own size is that of {other}.",
        "over": f"Over the budget: {measured}.",
        "unproven": "It seems to fit, but that is not proven.",
        "larger": f"Over the budget, as {other} is at a smaller size.",
        "estimated": f"Over the budget: other rows' times put its p50 near {amount}.",
        "no faster": f"No faster than {other}, the same network with no more rounding.",
        "short": f"Short of the budget: its {reason.measure} was {with_bounds(reason.figure)} on "
        f"{images}.",
        "behind": f"Not ahead of {other}: {reason.measure} {change(reason.figure)} on {images}.",
        "variant": f"The same network as {other}, which is too far behind.",
        "slower": f"No faster than {other}, which fits.",
        "untried": "Not tried: the time was up.",
    }[reason.kind]


def search_blocks(found: Search) -> list[Block]:
    """Lay out the run's verdict, with what only the search knows: the race and its cost."""
    run, decision = found.run, found.decision
    verdict = verdict_on(run.rows, decision)
    scored = [row for row in run.rows if row.can_ship]
    failed = [row for row in run.rows if row.status == "failed" or row.plan.refusal]
    remarks = list(verdict.certainty)
    if decision:
        remarks += RowDiagnosis(decision.nearest, decision.threshold).findings()[:1]
        remarks += [*caveats_of(decision.nearest), *_race(found, decision.budget.merit)]
    chosen = (found.row, *found.frontier)
    return [
        opening(run.rows),
        *verdict.opening(),
        "With no budget, this is the frontier:" if found.frontier else "",
        results_table(found.frontier or scored) if scored else "",
        [*remarks, *_unfinished(found), *notes_by_row(failed)],
        *failure_blocks([row for row in run.rows if row.setting.corruption or row in chosen]),
        f"{_effort(found)} Each has its reason in {run.folder / 'report.html'}",
        *verdict.closing(),
    ]


def _race(found: Search, merit: str) -> list[str]:
    """Name the settings that were dropped while still close, and what more time would buy."""
    remarks = []
    dropped = [rival for rival in found.rivals if not rival.row.is_scored]
    for rival in dropped[:MOST_RIVALS]:
        text = f"Row {rival.row.number}, {rival.row.name}, was dropped while still close"
        text += f": {_gain(rival, merit)}."
        is_faster = rival.speedup > NOTABLY_FASTER
        remarks.append(f"{text} It is {rival.speedup:.1f} times as fast." if is_faster else text)
    if more := [rival.row for rival in dropped[MOST_RIVALS:]]:
        remarks.append(f"The same holds for {numbered(more)}.")
    if beyond := found.beyond:
        verb = "would buy" if beyond.ap_change.low > 0 else "gave no clear gain. It would admit"
        more_time = f"{max(0, 1 / beyond.speedup - 1):.0%} more time"
        name = named(beyond.row)
        remarks.append(f"A larger budget {verb} {name}: {_gain(beyond, merit)}, for {more_time}.")
    return remarks


def _unfinished(found: Search) -> list[str]:
    remarks = []
    if not found.is_complete:
        untried = Counter(row.label.detector for row in found.untried)
        which = some_of([f"{count} of {name}" for name, count in untried.items()]) or "none"
        resume = shlex.join(["detbench", "search", "--resume", str(found.run.folder)])
        remarks.append(
            f"The time was up, so this is the best so far. Settings not tried: {which}. "
            f"To go on: {resume}"
        )
    return remarks


def _gain(other: Compared, merit: str) -> str:
    return f"{merit} {change(other.ap_change)} on {counted(other.images, 'image')}"


def _effort(found: Search) -> str:
    rows = [row for row in found.run.rows if not row.setting.corruption]
    whole = sum(row.is_scored for row in rows)
    partly = sum(row.status == "dropped" and row.images > 0 for row in rows)
    return (
        f"Of {counted(len(rows), 'setting')}, {whole} ran on all the images, {partly} on some, and "
        f"{len(rows) - whole - partly} on none."
    )


def search_json(found: Search) -> dict[str, Any]:
    """That of `pick`, and what only a search has."""

    def described(other: Compared) -> dict[str, Any]:
        changes = dict(
            zip(("AP_gain", "AP_gain_low", "AP_gain_high"), other.ap_change, strict=True)
        )
        return columns_of(other.row) | changes | {"AP_gain_images": other.images}

    return (
        pick_json(found.decision) if found.decision else {"threshold": None, "unproven": []}
    ) | {
        "row": columns_of(found.row) if found.row else None,
        "run": str(found.run.folder),
        "rivals": [described(rival) for rival in found.rivals],
        "beyond": described(found.beyond) if found.beyond else None,
        "frontier": [columns_of(row) for row in found.frontier],
        "complete": found.is_complete,
        "untried": [row.number for row in found.untried],
    }
