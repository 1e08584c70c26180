"""Slices and conditions, in words and tables."""

from collections import defaultdict
from collections.abc import Sequence

from detbench.core.corruptions import LEVELS
from detbench.core.errors import counted
from detbench.decide.ranking import best_of_each_model
from detbench.decide.slice_ranking import Slices, stored_slices
from detbench.metrics.slice_scores import SliceScore
from detbench.reports.blocks import Block, Table
from detbench.reports.figures import EMPTY, change, with_bounds
from detbench.runs.baselines import uncorrupted_row
from detbench.runs.row import Row

MOST_NAMED, MOST_COLUMNS, MOST_LINES = 5, 4, 20


def failure_blocks(rows: Sequence[Row], wide: bool = False) -> list[Block]:
    """Whatever these rows have of slices and conditions."""
    found = stored_slices(rows)
    return [*(slice_blocks(found, wide) if found else ()), *condition_blocks(rows)]


def slice_blocks(found: Slices, wide: bool = False) -> list[Block]:
    rows = [row for row in found.scores if row]
    shown: list[Row | None] = [*best_of_each_model([row for row in rows if row.can_ship])]
    shown = shown[: None if wide else MOST_COLUMNS] or list(found.scores)[:1]
    if not shown:
        return []
    lines = list(zip(*(found.scores[row] for row in shown), strict=True))
    findings, total = [*_weak(found, shown), *_flips(found)], len(lines)
    if not wide and total > MOST_LINES:
        lines = sorted(lines, key=lambda line: _lowest_first(line[0]))[:MOST_LINES]
        findings.append(f"The table has the {MOST_LINES} lowest of {total:,} slices.")
    cells = [[_name(line[0]), line[0].images, *map(_cell, line)] for line in lines]
    table = Table(["slice", "images", *(row.name if row else "AP" for row in shown)], cells)
    return [table, findings]


def _name(score: SliceScore) -> str:
    return f"{score.field}={score.value}"


def _lowest_first(score: SliceScore) -> tuple[bool, float]:
    return not score.is_weak, score.gap.value if score.gap.is_known else 1.0


def _cell(score: SliceScore) -> str:
    return f"{'weak ' * score.is_weak}{with_bounds(score.ap)}"


def _weak(found: Slices, shown: Sequence[Row | None]) -> list[str]:
    sentences = []
    for row in shown:
        weak = sorted((score for score in found.scores[row] if score.is_weak), key=_lowest_first)
        named = [f"{_name(score)} by {change(score.gap)}" for score in weak[:MOST_NAMED]]
        if len(weak) > MOST_NAMED:
            named.append(f"and {len(weak) - MOST_NAMED} more")
        if named:
            sentences.append(f"{row.name if row else 'It'} is weak on {'; '.join(named)}.")
    scores = found.scores[shown[0]]
    looked = f"allowing for the {counted(len(scores), 'slice')} looked at"
    if sentences:
        sentences.append(f"Gaps are in AP from the same classes in the other images, {looked}.")
    else:
        sentences.append(f"No slice is clearly weak, {looked} and for their mix of classes.")
    if unsure := sum(not score.gap.has_bounds for score in scores):
        sentences.append(f"Too few independent images to tell: {counted(unsure, 'slice')}.")
    return sentences


def _flips(found: Slices) -> list[str]:
    return [
        f"On {flip.field}={flip.value} the ranking flips: {flip.here.name} beats "
        f"{flip.overall.name} by {change(flip.ap_change)}."
        for flip in found.flips[:MOST_NAMED]
    ]


def condition_blocks(rows: Sequence[Row]) -> list[Block]:
    """The share of AP kept: a line for each clean row and kind, and a column for each level."""
    cells: dict[tuple[int, str, str], dict[int, str]] = defaultdict(dict)
    for row in rows:
        if row.setting.corruption and (clean := uncorrupted_row(row, rows)):
            kind, _, level = row.setting.corruption.partition(":")
            value, low, high = row.accuracy.kept
            kept = f"{value:.0%}" + (
                f" ({100 * low:.0f} to {100 * high:.0f})" if low == low else ""
            )
            cells[clean.number, clean.name, kind][int(level)] = kept if value == value else EMPTY
    if not cells:
        return []
    levels = [level for level in LEVELS if any(level in line for line in cells.values())]
    lines = [[*key, *(line.get(level, EMPTY) for level in levels)] for key, line in cells.items()]
    return [
        "The share of AP kept under bad conditions, with its 95% interval. The levels are "
        "detbench's own, not COCO-C's.",
        Table(["#", "detector", "condition", *(f"level {level}" for level in levels)], lines, 3),
    ]
