"""The record of what changed between an earlier and a later row, and of how a gate judged that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple, TypeAlias

from detbench.core.interval import Interval
from detbench.decide.harm import ThresholdChange
from detbench.decide.pairing import Difference
from detbench.runs.comparability import (
    Obstacle,
)
from detbench.runs.row import Row

Verdict: TypeAlias = Literal["pass", "inconclusive", "regression"]
UNKNOWN = Interval()


class Standing(Enum):
    """Whether a pair has figures on both sides, and if not, why."""

    COMPARED = auto()
    FAILED = auto()
    """The later row failed."""
    LOST = auto()
    """The earlier row worked, and the later one is absent, skipped or untrained."""
    NEW = auto()
    """No earlier row worked."""
    UNTRAINED = auto()
    AMBIGUOUS = auto()
    """Several rows of the other run could be the partner."""


class Finding(NamedTuple):
    """The outcome of applying one limit of a gate to one pair."""

    measure: str
    """`AP`, `p50`, `p95`, or a figure at the score threshold such as `recall`."""
    limit: float
    verdict: Verdict
    obstacle: Obstacle | None = None
    """What keeps the figure from being judged, if anything does."""
    more_images: float = math.nan
    """For an inconclusive change in AP: about how many would settle it, with 80% power."""
    slice: str = ""
    """`FIELD=VALUE`, if it is about one slice or class."""
    is_unsure: bool = False
    """Whether its interval spans the limit."""


@dataclass(frozen=True, kw_only=True)
class Pair:
    """An earlier and a later row. Changes are later minus earlier, with 95% intervals."""

    before: Row | None
    after: Row | None
    standing: Standing
    ap_change: Interval = UNKNOWN
    """The change in AP as a fraction, like `by_size`, `by_class` and `by_slice`."""
    by_size: dict[str, Interval] = field(default_factory=dict)
    by_class: dict[str, Interval] = field(default_factory=dict)
    class_groups: dict[str, float] = field(default_factory=dict)
    """By class: the effective number of groups that hold its objects."""
    at_threshold: ThresholdChange | None = None
    by_slice: dict[str, Interval] = field(default_factory=dict)
    least_harm: dict[str, float] = field(default_factory=dict)
    """By slice: a lower confidence bound on the drop in AP, corrected for the number of slices."""
    latency_change: Interval = UNKNOWN
    """The relative change in p50, so that 0.1 is 10% slower. `p95_change` is the same for p95."""
    p95_change: Interval = UNKNOWN
    accuracy_obstacle: Obstacle | None = None
    latency_obstacle: Obstacle | None = None
    differences: Sequence[Difference] = ()
    findings: Sequence[Finding] = ()
    verdict: Verdict | None = None
    is_challenger: bool = False
    """Whether the later row is a new model that its run did not choose."""

    @property
    def smallest_drop_ruled_out(self) -> float:
        """The smallest drop in AP, as a fraction, that lies outside the interval."""
        return max(-self.ap_change.low, 0.0) if self.ap_change.has_bounds else math.nan

    @property
    def name(self) -> str:
        return " → ".join(dict.fromkeys(row.name for row in (self.before, self.after) if row))
