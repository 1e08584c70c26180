"""Format accuracy by slice and under image corruption.

A *slice* is the set of images that share a metadata value, such as `weather=rain`. A slice is
*weak* if its AP is significantly below that of the same classes in the other images.
"""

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

MAX_SLICES_NAMED = 5  # set by judgement: in one sentence
MAX_TERMINAL_COLUMNS = 4  # set by judgement
MAX_TERMINAL_LINES = 20  # set by judgement


def failure_blocks(rows: Sequence[Row], wide: bool = False) -> list[Block]:
    """Lay out the rows' results by slice and under corruption, if they have any."""
    slices = stored_slices(rows)
    return [*(slice_blocks(slices, wide) if slices else ()), *_corruption_blocks(rows)]


def slice_blocks(slices: Slices, wide: bool = False) -> list[Block]:
    """Tabulate AP with a line per slice and a column for the best row of each model.

    Without `wide`, the table is cut to fit a terminal. `evaluate` has no rows, and its scores are
    under the key `None`.
    """
    rows = [row for row in slices.scores if row]
    shown: list[Row | None] = [*best_of_each_model([row for row in rows if row.can_ship])]
    shown = shown[: None if wide else MAX_TERMINAL_COLUMNS] or list(slices.scores)[:1]
    if not shown:
        return []
    lines = list(zip(*(slices.scores[row] for row in shown), strict=True))
    findings = _weak_slices(slices, shown) + _ranking_flips(slices)
    total = len(lines)
    if not wide and total > MAX_TERMINAL_LINES:
        lines = sorted(lines, key=lambda line: _lowest_first(line[0]))[:MAX_TERMINAL_LINES]
        findings.append(f"The table has the {MAX_TERMINAL_LINES} lowest of {total:,} slices.")
    cells = [[_name(line[0]), line[0].images, *map(_cell, line)] for line in lines]
    table = Table(["slice", "images", *(row.name if row else "AP" for row in shown)], cells)
    return [table, findings]


def _name(score: SliceScore) -> str:
    return f"{score.field}={score.value}"


def _lowest_first(score: SliceScore) -> tuple[bool, float]:
    """Return a sort key that puts weak slices first, and then the lowest AP gaps."""
    return not score.is_weak, score.gap.value if score.gap.is_known else 1.0


def _cell(score: SliceScore) -> str:
    return f"{'weak ' * score.is_weak}{with_bounds(score.ap)}"


def _weak_slices(slices: Slices, shown: Sequence[Row | None]) -> list[str]:
    """Name each row's weak slices, and count the slices that are too small to judge."""
    sentences = []
    for row in shown:
        weak = sorted((score for score in slices.scores[row] if score.is_weak), key=_lowest_first)
        named = [f"{_name(score)} by {change(score.gap)}" for score in weak[:MAX_SLICES_NAMED]]
        if len(weak) > MAX_SLICES_NAMED:
            named.append(f"and {len(weak) - MAX_SLICES_NAMED} more")
        if named:
            sentences.append(f"{row.name if row else 'It'} is weak on {'; '.join(named)}.")
    scores = slices.scores[shown[0]]
    correction = f"allowing for the {counted(len(scores), 'slice')} looked at"
    if sentences:
        sentences.append(f"Gaps are in AP from the same classes in the other images, {correction}.")
    else:
        sentences.append(f"No slice is clearly weak, {correction} and for their mix of classes.")
    if without_interval := sum(not score.gap.has_bounds for score in scores):
        sentences.append(
            f"Too few independent images to tell: {counted(without_interval, 'slice')}."
        )
    return sentences


def _ranking_flips(slices: Slices) -> list[str]:
    """Name the slices on which a row beats one that is better overall."""
    return [
        f"On {flip.field}={flip.value} the ranking flips: {flip.here.name} beats "
        f"{flip.overall.name} by {change(flip.ap_change)}."
        for flip in slices.flips[:MAX_SLICES_NAMED]
    ]


def _corruption_blocks(rows: Sequence[Row]) -> list[Block]:
    """Tabulate the share of AP kept, with a line per row and corruption and a column per level."""
    cells: dict[tuple[int, str, str], dict[int, str]] = defaultdict(dict)
    for row in rows:
        if row.setting.corruption and (clean := uncorrupted_row(row, rows)):
            kind, _, level = row.setting.corruption.partition(":")
            kept = row.accuracy.kept
            text = f"{kept.value:.0%}" if kept.is_known else EMPTY
            if kept.has_bounds:
                text += f" ({100 * kept.low:.0f} to {100 * kept.high:.0f})"
            cells[clean.number, clean.name, kind][int(level)] = text
    if not cells:
        return []
    levels = [level for level in LEVELS if any(level in line for line in cells.values())]
    lines = [[*key, *(line.get(level, EMPTY) for level in levels)] for key, line in cells.items()]
    return [
        "The share of AP kept under bad conditions, with its 95% interval. The levels are "
        "detbench's own, not COCO-C's.",
        Table(["#", "detector", "condition", *(f"level {level}" for level in levels)], lines, 3),
    ]
