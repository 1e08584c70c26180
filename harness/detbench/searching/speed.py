"""Whether timed calls fit a budget, and how long an entrant that has none would take."""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np
from msgspec.structs import replace
from scipy import special

from detbench.analysis.latency import calls_to_prove
from detbench.core.interval import Interval
from detbench.decide.budget import Bound
from detbench.plugin.setting import Setting
from detbench.searching.lab import Entrant, Reason, Timing

PROCESS_NOISE = 1.03  # one process may be this much slower than the next
GIVE_UP = 1.1  # times a limit on the median, which half of a fitting row's calls may be over
DOUBT = 0.01
PROOF_CALLS = {None: 96, 95: 288, 99: 960}
MOST_MORE_CALLS = 4  # times those
DEVICE, RUNTIME, PRECISION = ("device", "threads", "batch"), ("runtime",), ("precision",)
MOST_GAIN = 4  # of a variant that has not been timed, over the fastest that has


class SpeedLimits:
    """A budget's limits on time and memory."""

    def __init__(self, bounds: Sequence[Bound]) -> None:
        self._bounds = [bound for bound in bounds if bound.measure.kind != "accuracy"]
        self._on_time = [bound for bound in bounds if bound.measure.kind == "speed"]
        self.proof_calls = max(PROOF_CALLS[b.measure.percent] for b in bounds) if bounds else 96

    def most_ms(self, entrant: Entrant) -> float:
        """No typical call may take longer."""
        return min((_limit_ms(bound, entrant) for bound in self._on_time), default=math.inf)

    def percent(self, entrant: Entrant) -> int:
        """The percentile that `most_ms` is a limit on."""
        tightest = min(self._on_time, key=lambda bound: _limit_ms(bound, entrant), default=None)
        return (tightest and tightest.measure.percent) or 50

    def give_up_ms(self, entrant: Entrant) -> float:
        limits = (
            _limit_ms(b, entrant) * (1 if b.measure.percent else GIVE_UP) for b in self._on_time
        )
        return min(limits, default=math.inf)

    def ratio(self, entrant: Entrant, timing: Timing) -> float:
        """The most times its limit that any figure is."""
        pairs = ((bound, figure_of(bound, entrant, timing)) for bound in self._bounds)
        ratios = (b.limit / f if b.measure.is_minimum else f / b.limit for b, f in pairs)
        return max(ratios, default=0.0)

    def clearly_over(self, entrant: Entrant, timing: Timing) -> Reason | None:
        calls = timing.calls
        for bound in self._bounds:
            figure = figure_of(bound, entrant, timing)
            if bound.measure.kind == "memory":
                is_over = figure > bound.limit
            else:
                over = int((calls > _limit_ms(bound, entrant)).sum())
                allowed = 1 - (bound.measure.percent or 50) / 100
                is_over = over > 0 and special.bdtrc(over - 1, len(calls), allowed) < DOUBT
            if is_over:
                return Reason("over", None, bound.measure.name, Interval(figure), len(calls))
        return None

    def unproven(self, entrant: Entrant, timing: Timing) -> tuple[Reason | None, int]:
        """Why these calls do not show a fit; and how many would, if a few more might."""
        for bound in self._bounds:
            figure, count = figure_of(bound, entrant, timing), len(timing.calls)
            reason = Reason("over", None, bound.measure.name, Interval(figure), count)
            if not bound.excess(figure) <= 0:
                return reason, 0
            slower = timing._replace(calls=PROCESS_NOISE * timing.calls)
            if bound.excess(figure_of(bound, entrant, slower)) > 0:
                return reason._replace(kind="unproven"), 0
            if percent := bound.measure.percent:
                needed = calls_to_prove(timing.calls, percent, bound.limit)
                if needed != count:
                    is_in_reach = needed and needed <= MOST_MORE_CALLS * self.proof_calls
                    return reason._replace(kind="unproven"), needed if needed and is_in_reach else 0
        return None, 0


def _limit_ms(bound: Bound, entrant: Entrant) -> float:
    return 1000 * entrant.setting.batch / bound.limit if bound.measure.is_minimum else bound.limit


def figure_of(bound: Bound, entrant: Entrant, timing: Timing) -> float:
    match bound.measure.name:
        case "memory":
            return timing.peak_mb
        case "gpu-memory":
            return 0.0 if entrant.setting.device == "cpu" else timing.gpu_peak_mb
        case "throughput":
            return float(1000 * entrant.setting.batch / timing.calls.mean())
    return float(np.percentile(timing.calls, bound.measure.percent or 50))


def estimated_ms(entrant: Entrant, timed: Mapping[Entrant, float]) -> float:
    """A median call, from those of its model's other entrants. 0 if they do not tell.

    Time is taken as a power of the size, times a factor for the variant; or, for a new variant, one
    for its runtime and one for its precision. Beyond the timed sizes that errs on the fast
    side, since the power grows.
    """
    others = {other: ms for other, ms in timed.items() if other.model == entrant.model}
    if not others:
        return 0.0
    like_each = [replace(other.setting, size=entrant.setting.size) for other in others]
    own, *alike = _fitted(others, [entrant.setting, *like_each], (DEVICE + RUNTIME + PRECISION,))
    [by_parts] = _fitted(others, [entrant.setting], (DEVICE + RUNTIME, PRECISION))
    return next((ms for ms in (own, by_parts, min(alike) / MOST_GAIN) if ms < math.inf), 0.0)


def _fitted(
    timed: Mapping[Entrant, float], asked: Sequence[Setting], factors: Sequence[Sequence[str]]
) -> list[float]:
    """Least squares on logarithms. Infinite for a setting that the timed ones do not pin down."""
    settings = [*(entrant.setting for entrant in timed), *asked]
    columns: list[Sequence[float]] = [
        [math.log(setting.size or 1) for setting in settings],
        [setting.size is None for setting in settings],
    ]
    for names in factors:
        levels = list(map(attrgetter(*names), settings))
        columns += [[level == known for level in levels] for known in dict.fromkeys(levels)]
    table, wanted = np.split(np.array(columns, float).T, [len(timed)])
    weights = wanted @ np.linalg.pinv(table)
    is_pinned = np.abs(weights @ table - wanted).max(1) < 1e-6
    return list(
        np.where(is_pinned, np.exp(weights @ np.log(list(timed.values()))), np.inf).tolist()
    )
