"""What a search chooses among, and what it may ask to have measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from detbench.core.interval import Interval
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.latency import Timing
from detbench.models.setting import EXECUTION_AXES, MODEL_AXES, Setting

ROUNDING = {"fp32": 0, "fp16": 1, "bf16": 1, "int8": 2, "int8-bf16": 3}


@dataclass(frozen=True, eq=False)
class Candidate:
    """A row that takes part. Its network decides its boxes, but for its variant's rounding."""

    number: int
    setting: Setting
    exports: bool = False
    is_preferred: bool = False
    """Whether its runtime is the first to try on its device."""
    is_plain: bool = False
    """Whether it has the runtime and precision that a plain detector takes."""
    licence: str = ""

    @cached_property
    def model(self) -> tuple[object, ...]:
        """What its sizes and its variants have in common."""
        setting = self.setting
        on_axes = setting.values_on(axis for axis in MODEL_AXES if axis.name != "size").values()
        return (
            setting.detector,
            setting.weights,
            setting.nms,
            *on_axes,
            *sorted(setting.options.items()),
        )

    @cached_property
    def network(self) -> tuple[object, ...]:
        return self.model, self.setting.size

    @cached_property
    def variant(self) -> tuple[object, ...]:
        return tuple(self.setting.values_on(EXECUTION_AXES).values())

    @property
    def rounding(self) -> int:
        """0 for fp32, and more the further its boxes may stray from those."""
        return ROUNDING[self.setting.precision]

    @property
    def order(self) -> tuple[object, ...]:
        """Small before large, and exact before rounded; with a runtime's int8 forms together."""
        size, rounding = self.setting.size or math.inf, min(self.rounding, ROUNDING["int8"])
        return size, rounding, not self.is_preferred, not self.exports, self.rounding, self.number


class Refusal(NamedTuple):
    text: str
    cause: str = ""
    """As in `Unsupported`: which other candidates it holds for."""


class Reason(NamedTuple):
    """Why an candidate is out."""

    kind: Literal[
        "refused",  # it cannot run, as `other` showed
        "licence",
        "same",  # as `other`, which names the size that it has of itself
        "over",  # `figure` breaks the limit on `measure`
        "unproven",  # it seems to fit, but a proven alternative is being looked for
        "larger",  # than `other`, which is over
        "estimated",  # to take `figure`, which is over
        "no faster",  # than `other`, which is at least as exact
        "short",  # `figure` misses the least `measure`, on `images`
        "behind",  # `other` by `figure`, on `images`
        "variant",  # of `other`, which is short or behind
        "slower",  # than the fastest that fits
        "untried",
    ]
    other: Candidate | None = None
    measure: str = ""
    figure: Interval = Interval()
    images: int = 0
    is_disturbed: bool = False
    """Whether it rests on calls that were timed while the machine was busy or throttled."""


class Measurer(Protocol):
    """Measures on request, and never twice. Images are a prefix of one seeded order."""

    images: int
    timing_images: int
    """How many distinct images can be timed, which includes spare ones without labels."""

    def measure(self, give_up_ms: Mapping[Candidate, float], images: int, seconds: float) -> None:
        """Score and time each on this many images, for about `seconds` at most.

        One whose first calls mostly take over its `give_up_ms` is left with only those times.
        """

    def scored(self, candidate: Candidate) -> int:
        """On how many images it has boxes."""

    def evaluation(self, candidate: Candidate, images: int) -> Evaluation: ...

    def timing(self, candidate: Candidate) -> Timing: ...

    def forget_doubtful_timing(self, candidate: Candidate) -> bool:
        """Drop its times if they were disturbed or are an earlier search's, and say if so.

        It does so at most once for each candidate.
        """

    def refusal(self, candidate: Candidate) -> Refusal | None: ...

    def input_size(self, candidate: Candidate) -> int | None:
        """The longer side that one which has run gave every image."""

    def time_afresh(self, candidate: Candidate, calls: int) -> Timing:
        """At least this many calls, in several processes, that had no say in choosing it."""

    def better_recipe(self, candidate: Candidate) -> Candidate | None:
        """The same with other NMS, if replaying its candidates shows a clear gain."""

    def seconds_left(self) -> float: ...

    def show(self, leader: Candidate | None, left: int) -> None: ...
