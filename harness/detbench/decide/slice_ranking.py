"""Some rows on the slices of their data: the weak ones, and where the ranking flips."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import pandas as pd

from detbench.core.dataset import Dataset
from detbench.core.interval import Interval
from detbench.core.tables import Tabular
from detbench.decide.ranking import best_of_each_model
from detbench.metrics.slice_scores import SliceScore, change_on, score_slices
from detbench.runs.row import Row

MOST_RANKED = 8
COLUMNS = "row field value images AP AP_low AP_high gap gap_low gap_high weak".split()


class Flip(NamedTuple):
    """A slice on which a row clearly beats one that is better overall."""

    field: str
    value: str
    overall: Row
    here: Row
    ap_change: Interval


@dataclass(frozen=True, repr=False)
class Slices(Tabular):
    """The outcome of `slices`.

    Example:
        >>> found = detbench.slices("results/latest", by="brightness")
        >>> found.table.query("weak"), found.flips
    """

    scores: Mapping[Any, list[SliceScore]]
    """By row, or under `None` for an evaluation."""
    flips: Sequence[Flip] = ()

    def __repr__(self) -> str:
        return f"<Slices: {self.table['weak'].sum()} weak, {len(self.flips)} flips>"

    @property
    def table(self) -> pd.DataFrame:
        """As in slices.csv."""
        lines = [
            (row.number if row else 1, *score[:3], *score.ap, *score.gap, score.is_weak)
            for row, scores in self.scores.items()
            for score in scores
        ]
        return pd.DataFrame(lines, columns=COLUMNS)


def slice_rows(rows: Sequence[Row], dataset: Dataset) -> Slices:
    """`dataset` is the rows' judged_images, with the slices to take."""
    ranked = best_of_each_model([row for row in rows if row.can_ship])
    looks = len(ranked) or 1  # rows of one model fail together
    scores = {row: score_slices(row.evaluate(dataset), looks) for row in rows if row.is_scored}
    if len(ranked) == 1:
        ranked = sorted((row for row in scores if row.can_ship), key=lambda r: -r.judged.ap.value)
    pairs, flips = list(combinations(ranked[:MOST_RANKED], 2)), []
    for better, worse in pairs:
        for one, other in zip(scores[better], scores[worse], strict=True):
            change, strict = change_on(
                one.resampled, other.resampled, one.images, len(pairs) * len(scores[better])
            )
            if strict.low > 0:
                flips.append(Flip(one.field, one.value, better, worse, change))
    return Slices(scores, sorted(flips, key=lambda flip: -flip.ap_change.low))


def stored_slices(rows: Sequence[Row]) -> Slices | None:
    """On the slices that the rows' run has, if it has any."""
    scored = tuple(row for row in rows if row.can_ship)
    return _remembered(scored) if scored and scored[0].judged_images.slices else None


@lru_cache(1)  # the terminal, the tables and the page all ask in turn
def _remembered(rows: tuple[Row, ...]) -> Slices:
    return slice_rows(rows, rows[0].judged_images)
