"""A search in words: while it runs, why each setting was dropped, and its verdict."""

import shlex
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from detbench.core.errors import counted, some_of
from detbench.render.blocks import Block, Code
from detbench.render.diagnoses import RowDiagnosis
from detbench.render.formats import change, figure, with_bounds
from detbench.render.picks import NOTABLY_FASTER, UNITS, doubts, export_command, missed, pick_json
from detbench.render.slices import failure_blocks
from detbench.render.summary import named, notes_by_row, numbered, opening, results_table
from detbench.render.terminal import log
from detbench.results.row import Row
from detbench.results.table import columns_of
from detbench.searching.lab import Entrant, Reason
from detbench.searching.outcome import Compared, Search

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

    def on_leader(self, leader: Entrant | None, left: int) -> None:
        self._left = left
        if leader:
            self._leader = self._names.get(leader.number, self._leader)


def reason_text(reason: Reason) -> str:
    other = f"row {reason.other.number}" if reason.other else ""
    amount = f"{figure(reason.figure.value)} {UNITS.get(reason.measure, 'ms')}"
    measured = f"its {reason.measure} was {amount} in {counted(reason.images, 'call')}"
    images = counted(reason.images, "image")
    return {
        "refused": f"It cannot run, as {other} showed.",
        "licence": "Its licence is barred, or not stated.",
        "same": f"Its own size is that of {other}.",
        "over": f"Over the budget: {measured}.",
        "unproven": f"Too near the budget to prove: {measured}.",
        "larger": f"Over the budget, as {other} is at a smaller size.",
        "estimated": f"Over the budget: other rows' times put its p50 near {amount}.",
        "no faster": f"No faster than {other}, the same network with no more rounding.",
        "short": f"Short of the budget: its {reason.measure} was {with_bounds(reason.figure)} on "
        f"{images}.",
        "behind": f"Not ahead of {other}: AP {change(reason.figure)} on {images}.",
        "variant": f"The same network as {other}, which is too far behind.",
        "slower": f"No faster than {other}, which fits.",
        "untried": "Not tried: the time was up.",
    }[reason.kind]


def search_blocks(found: Search) -> list[Block]:
    run, row = found.run, found.row
    scored = [other for other in run.rows if other.can_ship]
    failed = [other for other in run.rows if other.status == "failed" or other.plan.refusal]
    blocks: list[Block] = [opening(run.rows)]
    blocks += [_verdict(found), results_table(found.frontier or scored) if scored else ""]
    causes = RowDiagnosis(row).findings() if row else []
    blocks.append([*causes[:1], *_remarks(found), *notes_by_row(failed)])
    blocks += failure_blocks(
        [other for other in run.rows if other.setting.corruption or other in (row, *found.frontier)]
    )
    blocks.append(f"{_effort(found)} Each has its reason in {run.folder / 'report.html'}")
    if row and row.execution.provider:
        command = ["detbench", "export", str(run.folder), "--out", "shipped"]
        blocks.append(Code(export_command(row) if found.frontier else shlex.join(command)))
    return blocks


def _verdict(found: Search) -> str:
    if found.pick is None:
        return "Nothing fits: no setting could be measured."
    row = found.pick.nearest
    name = named(row)
    if found.row is None:
        why = ", and ".join(missed(limit, row) for limit in found.pick.misses)
        return f"Nothing fits. The nearest is {name}: {why or 'it is too near its limit to prove'}."
    if found.frontier:
        return f"With no budget, this is the frontier. The most accurate is {name}."
    rule = "fastest" if found.pick.by_speed else "most accurate"
    ap = "AP" if len(row.basis) == len(row.dataset) else "Clean AP"
    so_far = "" if found.is_complete else " so far"
    return f"Ship {name}. It is the {rule} that fits{so_far}: {ap} {with_bounds(row.judged.ap)}."


def _remarks(found: Search) -> list[str]:
    remarks = doubts(found.pick) if found.pick else []
    for rival in found.rivals[:MOST_RIVALS]:
        text = f"Row {rival.row.number}, {rival.row.name}, cannot be told from it: {_gain(rival)}"
        is_faster = rival.speedup > NOTABLY_FASTER
        remarks.append(
            f"{text}. It is {rival.speedup:.1f} times as fast." if is_faster else f"{text}."
        )
    if more := [rival.row for rival in found.rivals[MOST_RIVALS:]]:
        remarks.append(f"Nor can {numbered(more)}.")
    if beyond := found.beyond:
        verb = "would buy" if beyond.ap_change.low > 0 else "gave no clear gain. It would admit"
        more_time = f"{max(0, 1 / beyond.speedup - 1):.0%} more time"
        name = named(beyond.row)
        remarks.append(f"A larger budget {verb} {name}: {_gain(beyond)}, for {more_time}.")
    if not found.is_complete:
        untried = Counter(row.label.detector for row in found.untried)
        which = some_of([f"{count} of {name}" for name, count in untried.items()]) or "none"
        resume = shlex.join(["detbench", "search", "--resume", str(found.run.folder)])
        remarks.append(f"The time was up. Settings not tried: {which}. To go on: {resume}")
    return remarks


def _gain(other: Compared) -> str:
    return f"AP {change(other.ap_change)} on {counted(other.images, 'image')}"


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

    return (pick_json(found.pick) if found.pick else {}) | {
        "row": columns_of(found.row) if found.row else None,
        "run": str(found.run.folder),
        "rivals": [described(rival) for rival in found.rivals],
        "beyond": described(found.beyond) if found.beyond else None,
        "frontier": [columns_of(row) for row in found.frontier],
        "complete": found.is_complete,
        "untried": [row.number for row in found.untried],
    }
