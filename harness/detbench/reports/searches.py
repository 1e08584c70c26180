"""Describe a search: its progress, why each setting was dropped, and its verdict."""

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
from detbench.reports.row_tables import named, notes_by_row, numbered, opening, results_table
from detbench.reports.slices import failure_blocks
from detbench.reports.terminal import log
from detbench.reports.terms import unit_of
from detbench.reports.verdict import caveats_of, verdict_on
from detbench.runs.row import Row
from detbench.runs.runner import JobProgress
from detbench.runs.table import columns_of

MAX_RIVALS_NAMED = 2  # set by judgement


class SearchProgress:
    """Shows one progress bar for the whole search, and logs each change of leader."""

    def __init__(self, rows: Sequence[Row], show: Callable[[str, float, str], None]) -> None:
        self._names = {row.number: row.name for row in rows}
        self._show = show
        self._started = time.monotonic()
        self._left = len(rows)
        self._leader = ""
        self._announced = ""

    def on_job(self, job: JobProgress) -> None:
        """Show a worker's progress. The bar is the share of settings that have dropped out."""
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        heading = f"{minutes}:{seconds:02}, {counted(self._left, 'setting')} left"
        if job.has_failed:
            log(f"{job.name}: {job.status}")
        # This is not in `on_leader`, because a restarted race passes many leaders in an instant.
        if self._leader != self._announced:
            log(f"Leader: {self._leader}, with {counted(self._left, 'setting')} left.")
            self._announced = self._leader
        leader = f"; leader: {self._leader}" if self._leader else ""
        done = min(0.999, 1 - self._left / len(self._names))  # A share of 1 would end the bar.
        self._show("search", done, f"{heading}{leader}; now: {job.name}, {job.status}")

    def on_leader(self, leader: Candidate | None, left: int) -> None:
        """Record the best candidate so far, and how many candidates are left."""
        self._left = left
        if leader:
            self._leader = self._names.get(leader.number, self._leader)


def reason_text(reason: Reason) -> str:
    """Say in one sentence why a candidate did not win."""
    other = f"row {reason.other.number}" if reason.other else ""
    amount = f"{figure(reason.figure.value)} {unit_of(reason.measure)}"
    measured = f"its {reason.measure} was {amount} in {counted(reason.samples, 'call')}"
    images = counted(reason.samples, "image")
    return {
        "refused": f"It cannot run, as {other} showed.",
        "licence": "Its licence is barred, or not stated.",
        "same": f"Its own size is that of {other}.",
        "over": f"Over the budget: {measured}.",
        "unproven": "It seems to fit, but that is not proven.",
        "larger": f"Over the budget, as {other} is at a smaller size.",
        "estimated": f"Over the budget: other rows' times put its p50 near {amount}.",
        "no faster": f"No faster than {other}, the same network at the same or a higher precision.",
        "short": f"Short of the budget: its {reason.measure} was {with_bounds(reason.figure)} on "
        f"{images}.",
        "behind": f"Not ahead of {other}: {reason.measure} {change(reason.figure)} on {images}.",
        "variant": f"The same network as {other}, which is too far behind.",
        "slower": f"No faster than {other}, which fits.",
        "untried": "Not tried: the time was up.",
    }[reason.kind]


def search_blocks(search: Search) -> list[Block]:
    """Lay out the run's verdict, with what only the search knows: the race and its cost."""
    run = search.run
    decision = search.decision
    verdict = verdict_on(run.rows, decision)
    scored = [row for row in run.rows if row.can_ship]
    failed = [row for row in run.rows if row.status == "failed" or row.plan.refusal]
    remarks = list(verdict.certainty)
    if decision:
        remarks += RowDiagnosis(decision.nearest, decision.threshold).findings()[:1]
        remarks += [*caveats_of(decision.nearest), *_race_remarks(search, decision.budget.merit)]
    chosen = (search.row, *search.frontier)
    return [
        opening(run.rows),
        *verdict.opening(),
        "With no budget, this is the frontier:" if search.frontier else "",
        results_table(search.frontier or scored) if scored else "",
        [*remarks, *_deadline_remarks(search), *notes_by_row(failed)],
        *failure_blocks([row for row in run.rows if row.setting.corruption or row in chosen]),
        f"{_effort(search)} Each has its reason in {run.folder / 'report.html'}",
        *verdict.closing(),
    ]


def _race_remarks(search: Search, merit: str) -> list[str]:
    """Name the settings that were dropped while still close, and what more time would buy."""
    remarks = []
    dropped = [rival for rival in search.rivals if not rival.row.is_scored]
    for rival in dropped[:MAX_RIVALS_NAMED]:
        text = f"Row {rival.row.number}, {rival.row.name}, was dropped while still close"
        text += f": {_gain(rival, merit)}."
        is_faster = rival.speedup > NOTABLY_FASTER
        remarks.append(f"{text} It is {rival.speedup:.1f} times as fast." if is_faster else text)
    if more := [rival.row for rival in dropped[MAX_RIVALS_NAMED:]]:
        remarks.append(f"The same holds for {numbered(more)}.")
    if beyond := search.beyond:
        verb = "would buy" if beyond.ap_change.low > 0 else "gave no clear gain. It would admit"
        more_time = f"{max(0, 1 / beyond.speedup - 1):.0%} more time"
        name = named(beyond.row)
        remarks.append(f"A larger budget {verb} {name}: {_gain(beyond, merit)}, for {more_time}.")
    return remarks


def _deadline_remarks(search: Search) -> list[str]:
    """If the search ran out of time, say what it did not try and how to continue."""
    if search.is_complete:
        return []
    untried = Counter(row.label.detector for row in search.untried)
    which = some_of([f"{count} of {name}" for name, count in untried.items()]) or "none"
    resume = shlex.join(["detbench", "search", "--resume", str(search.run.folder)])
    return [
        f"The time was up, so this is the best so far. Settings not tried: {which}. "
        f"To go on: {resume}"
    ]


def _gain(other: Compared, merit: str) -> str:
    return f"{merit} {change(other.ap_change)} on {counted(other.images, 'image')}"


def _effort(search: Search) -> str:
    """Count the settings that ran on all, some and none of the images."""
    rows = [row for row in search.run.rows if not row.setting.corruption]
    on_all = sum(row.is_scored for row in rows)
    on_some = sum(row.status == "dropped" and row.images > 0 for row in rows)
    return (
        f"Of {counted(len(rows), 'setting')}, {on_all} ran on all the images, {on_some} on some, "
        f"and {len(rows) - on_all - on_some} on none."
    )


def search_json(search: Search) -> dict[str, Any]:
    """Return what `search --json` prints: the keys of `pick --json`, and the search's own."""
    picked = pick_json(search.decision) if search.decision else {"threshold": None, "unproven": []}
    return picked | {
        "row": columns_of(search.row) if search.row else None,
        "run": str(search.run.folder),
        "rivals": [_compared_json(rival) for rival in search.rivals],
        "beyond": _compared_json(search.beyond) if search.beyond else None,
        "frontier": [columns_of(row) for row in search.frontier],
        "complete": search.is_complete,
        "untried": [row.number for row in search.untried],
    }


def _compared_json(other: Compared) -> dict[str, Any]:
    gain, low, high = other.ap_change
    return columns_of(other.row) | {
        "AP_gain": gain,
        "AP_gain_low": low,
        "AP_gain_high": high,
        "AP_gain_images": other.images,
    }
