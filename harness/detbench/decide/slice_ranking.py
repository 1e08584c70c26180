"""Score a run's rows on slices of their images, and find the slices where their ranking flips.

A slice is the images that share one value of a field, such as `camera=gate`.
"""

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

MOST_RANKED = 8  # rows; set by judgement: every pair of them is tested on every slice
COLUMNS = "row field value images AP AP_low AP_high gap gap_low gap_high weak".split()


class Flip(NamedTuple):
    """A slice on which a row clearly beats one that is better overall."""

    field: str
    value: str
    overall: Row
    """The row that is better on all the images."""
    here: Row
    """The row that is better on this slice."""
    ap_change: Interval
    """The lead of `here` on this slice, as a fraction."""


@dataclass(frozen=True, repr=False)
class Slices(Tabular):
    """The outcome of `slices`.

    Example:
        >>> found = detbench.slices("results/latest", by="brightness")
        >>> found.table.query("weak"), found.flips
    """

    scores: Mapping[Any, list[SliceScore]]
    """Each row's scores. Those of a bare evaluation are under the key `None`."""
    flips: Sequence[Flip] = ()

    def __repr__(self) -> str:
        return f"<Slices: {self.table['weak'].sum()} weak, {len(self.flips)} flips>"

    @property
    def table(self) -> pd.DataFrame:
        """A DataFrame with the columns of slices.csv: a line for each row and slice."""
        lines = [
            (row.number if row else 1, *score[:3], *score.ap, *score.gap, score.is_weak)
            for row, scores in self.scores.items()
            for score in scores
        ]
        return pd.DataFrame(lines, columns=COLUMNS)


def slice_rows(rows: Sequence[Row], dataset: Dataset) -> Slices:
    """Score rows on the slices of `dataset`, which holds the images that they are judged on.

    Flips are looked for among the best row of each model or, with one model, among all its rows.
    """
    ranked = best_of_each_model([row for row in rows if row.can_ship])
    tests = len(ranked) or 1  # the rows of one model are weak together, so they count as one test
    scores = {row: score_slices(row.evaluate(dataset), tests) for row in rows if row.is_scored}
    if len(ranked) == 1:
        ranked = sorted((row for row in scores if row.can_ship), key=lambda r: -r.judged.ap.value)
    pairs = list(combinations(ranked[:MOST_RANKED], 2))
    flips = []
    for better, worse in pairs:
        for one, other in zip(scores[better], scores[worse], strict=True):
            change, strict = change_on(
                one.resampled, other.resampled, one.images, len(pairs) * len(scores[better])
            )
            # `strict` is the same change, with its interval widened for the number of tests.
            if strict.low > 0:
                flips.append(Flip(one.field, one.value, better, worse, change))
    return Slices(scores, sorted(flips, key=lambda flip: -flip.ap_change.low))


def stored_slices(rows: Sequence[Row]) -> Slices | None:
    """Score rows on the slices that their run has stored, or return `None` if it has none."""
    scored = tuple(row for row in rows if row.can_ship)
    return _remembered(scored) if scored and scored[0].judged_images.slices else None


@lru_cache(1)  # the terminal, the tables and the page all ask in turn
def _remembered(rows: tuple[Row, ...]) -> Slices:
    return slice_rows(rows, rows[0].judged_images)
