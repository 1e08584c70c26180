"""The best row under a budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from detbench.core.errors import DetbenchError
from detbench.core.interval import Interval
from detbench.core.tables import Tabular
from detbench.decide.budget import Bound, Limit, Unproven, seeks_speed
from detbench.decide.ranking import (
    ap_change,
    by_accuracy,
    images_to_tell,
    per_image,
    slowness,
    tied_best,
)
from detbench.decide.sweep import Sweep, stored_sweep
from detbench.results.basis import on_one_basis
from detbench.results.comparability import require_same_data, rival_hardware
from detbench.results.row import Row
from detbench.results.table import as_table


class Rival(NamedTuple):
    """A row that fits, and that the measurements cannot tell from the picked one."""

    row: Row
    ap_change: Interval
    """From the picked row, as a fraction."""
    speedup: float
    """How many times as fast as the picked row, per image. NaN on other hardware."""
    more_images: float
    """About how many would tell the two apart in AP. NaN if no number would."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Pick(Tabular):
    """The outcome of `pick`.

    Example:
        >>> chosen = detbench.pick("results/latest", budget="p95<=50ms")
        >>> chosen.row, [rival.row for rival in chosen.rivals]
    """

    row: Row | None
    """`None` if nothing fits."""
    budget: Sequence[Limit]
    by_speed: bool
    """Whether `row` is the fastest that fits, rather than the most accurate."""
    fitting: Sequence[Row] = ()
    """The best first."""
    tied: int = 1
    """Among how many rows of nearly the best AP speed decided."""
    rivals: Sequence[Rival] = ()
    narrow_fits: Sequence[Bound] = ()
    """The limits that lie within `row`'s interval."""
    unproven: Sequence[Unproven] = ()
    """The tail limits that `row` likely meets, but has too few calls to show."""
    best_proven: Row | None = None
    """If any is unproven: the best row that does show them."""
    sweep: Sweep | None = None
    """`row`'s latest, with the threshold to ship."""
    weights_have_changed: bool = False
    """Whether `row`'s weights on disk are no longer those that were measured."""
    nearest: Row
    """`row`, or else the row that misses by least."""
    misses: Sequence[Limit] = ()
    """The limits that `nearest` breaks."""

    def __repr__(self) -> str:
        return f"<Pick {self.row}>"

    @property
    def table(self) -> pd.DataFrame:
        """The picked row and its rivals, or else the nearest miss."""
        table = as_table([self.nearest, *(rival.row for rival in self.rivals)])
        table.insert(0, "picked", [self.row is not None] + [False for _ in self.rivals])
        return table


def pick(rows: Sequence[Row], budget: Sequence[Limit]) -> Pick:
    """The most accurate row that fits; or the fastest, if the budget sets AP and leaves speed."""
    require_same_data(rows, "be ranked together")
    scored = on_one_basis([row for row in rows if row.can_ship])
    if not scored:
        raise DetbenchError(
            "No row has an accuracy to choose by; untrained and corrupted rows never win"
        )
    bounds = [limit for limit in budget if isinstance(limit, Bound)]
    kinds = {bound.measure.kind for bound in bounds}
    by_speed = seeks_speed(budget)
    elsewhere = rival_hardware(scored)
    if elsewhere and (by_speed or "speed" in kinds):
        places = " and ".join(
            f"{r.execution.hardware} ({r.run_folder}:{r.number})" for r in elsewhere
        )
        raise DetbenchError(
            f"Latency cannot be ranked across hardware: {places}. Name rows from one machine, or "
            "measure the others there."
        )

    fitting = [row for row in scored if not any(limit.miss(row) for limit in budget)]
    if not fitting:
        nearest = min(scored, key=lambda row: sum(limit.miss(row) for limit in budget))
        misses = [limit for limit in budget if limit.miss(nearest)]
        return Pick(row=None, budget=budget, by_speed=by_speed, nearest=nearest, misses=misses)

    if by_speed:
        fitting.sort(key=lambda row: (slowness(row), -row.judged.ap.value))
    else:
        fitting = by_accuracy(fitting, speed_breaks_ties=not elsewhere)
    best, *others = fitting
    if by_speed:
        close = [row for row in others if per_image(row).low <= per_image(best).high]
    else:
        close = [row for row in others if not ap_change(best, row).excludes_zero]
    unproven = [found for bound in bounds if (found := bound.unproven(best))]
    proven = (row for row in others if not any(bound.unproven(row) for bound in bounds))
    return Pick(
        row=best,
        budget=budget,
        by_speed=by_speed,
        fitting=fitting,
        tied=1 if by_speed or elsewhere or slowness(best) == math.inf else len(tied_best(fitting)),
        rivals=[_rival(best, row) for row in close],
        narrow_fits=[bound for bound in bounds if bound.fits_narrowly(best)],
        unproven=unproven,
        best_proven=next(proven, None) if unproven else None,
        sweep=stored_sweep(best),
        weights_have_changed=best.weights_have_changed(),
        nearest=best,
    )


def _rival(picked: Row, row: Row) -> Rival:
    change = ap_change(picked, row)
    same_hardware = picked.execution.hardware == row.execution.hardware
    speedup = slowness(picked) / slowness(row) if same_hardware else math.nan
    return Rival(row, change, speedup, images_to_tell(change, 0, len(row.basis)))
