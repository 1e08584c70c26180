"""The candidates that a search chooses among, and the interface through which it measures them.

A search sorts its candidates at three levels:

- A *model* is a detector with its weights, options, tiling and NMS.
- A *network* is a model at one input size.
- A *variant* is a way to execute a network, such as a runtime and a precision. The variants of one
  network give the same detections, apart from rounding error.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from detbench.core.interval import Interval
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.latency import Timing
from detbench.models.setting import EXECUTION_AXES, MODEL_AXES, Setting

# The precisions, ranked by how far rounding may move their detections from those of fp32.
ROUNDING_LEVELS = {"fp32": 0, "fp16": 1, "bf16": 1, "int8": 2, "int8-bf16": 3}


@dataclass(frozen=True, eq=False)
class Candidate:
    """One setting that takes part in a search. Candidates are compared by identity."""

    number: int
    """The number of its row in the run's results table, from 1."""
    setting: Setting
    exports: bool = False
    """Whether its runtime can be exported as a bundle."""
    is_preferred: bool = False
    """Whether its runtime is the first to try on its device."""
    is_plain: bool = False
    """Whether it is fp32 on the detector's default runtime, which every detector supports."""
    licence: str = ""

    @cached_property
    def model(self) -> tuple[object, ...]:
        """A key that is equal for all the sizes and variants of one model."""
        setting = self.setting
        on_axes = setting.values_on(axis for axis in MODEL_AXES if axis.name != "size").values()
        options = sorted(setting.options.items())
        return setting.detector, setting.weights, setting.nms, *on_axes, *options

    @cached_property
    def network(self) -> tuple[object, ...]:
        """A key that is equal for all the variants of one model at one size."""
        return self.model, self.setting.size

    @cached_property
    def variant(self) -> tuple[object, ...]:
        """A key that is equal for candidates that are executed in the same way."""
        return tuple(self.setting.values_on(EXECUTION_AXES).values())

    @property
    def rounding(self) -> int:
        """The level of its precision in `ROUNDING_LEVELS`, where fp32 is 0."""
        return ROUNDING_LEVELS[self.setting.precision]

    @property
    def order(self) -> tuple[object, ...]:
        """A sort key for the order of trial: small sizes first, and then high precisions first.

        The int8 forms of one runtime are kept together.
        """
        size = self.setting.size or math.inf
        rounding = min(self.rounding, ROUNDING_LEVELS["int8"])
        return size, rounding, not self.is_preferred, not self.exports, self.rounding, self.number


class Refusal(NamedTuple):
    """Why a candidate failed or was skipped."""

    text: str
    cause: str = ""
    """The cause as in `Unsupported`, which tells which other candidates cannot run either."""


class Reason(NamedTuple):
    """Why a candidate did not win."""

    kind: Literal[
        "refused",  # It cannot run, as `other` showed.
        "licence",  # The budget bars its licence.
        "same",  # It has no size set, and its default size makes it a duplicate of `other`.
        "over",  # Its `figure` breaks the speed or memory limit on `measure`.
        "unproven",  # It seems to fit, but the search is looking for a proven alternative.
        "larger",  # It is `other` at a larger size, and `other` is over the budget.
        "estimated",  # Its estimated latency, `figure`, is over the budget.
        "no faster",  # It is no faster than `other`, a variant of at least its precision.
        "short",  # Its `figure` is below the minimum for the accuracy term `measure`.
        "behind",  # It is not ahead of `other`, and `figure` is the difference.
        "variant",  # It is a variant of `other`, which is short or far behind.
        "slower",  # It is no faster than `other`, the fastest that fits.
        "untried",  # The time ran out.
    ]
    other: Candidate | None = None
    measure: str = ""
    figure: Interval = Interval()
    samples: int = 0
    """How many timed calls (for "over") or images `figure` was measured on."""
    is_disturbed: bool = False
    """Whether it rests on calls that were timed while the machine was busy or throttled."""


class Measurer(Protocol):
    """Measures candidates on request, and never repeats a measurement.

    Every candidate sees the images in one seeded order. A parameter called `images` is a count,
    and means the first that many.
    """

    image_count: int
    """The size of the whole dataset."""
    timing_image_count: int
    """How many distinct images can be timed, including spare ones without labels."""

    def measure(self, give_up_ms: Mapping[Candidate, float], images: int, seconds: float) -> None:
        """Score and time each key of `give_up_ms` on `images` images, for up to about `seconds`.

        If most of a candidate's first calls take longer than its `give_up_ms`, it is stopped, and
        keeps those times but no detections.
        """

    def scored(self, candidate: Candidate) -> int:
        """Return how many images the candidate has detections for."""

    def evaluation(self, candidate: Candidate, images: int) -> Evaluation:
        """Evaluate the candidate's stored detections on the first `images` images."""

    def timing(self, candidate: Candidate) -> Timing:
        """Return the calls that `measure` has timed so far."""

    def forget_doubtful_timing(self, candidate: Candidate) -> bool:
        """Delete times that were disturbed or are an earlier search's, and return whether it did.

        This happens at most once for each candidate.
        """

    def refusal(self, candidate: Candidate) -> Refusal | None:
        """Return why the candidate could not run, if it was tried and could not."""

    def input_size(self, candidate: Candidate) -> int | None:
        """Return the longer side, in pixels, to which a measured candidate resized every image."""

    def time_afresh(self, candidate: Candidate, calls: int) -> Timing:
        """Return at least `calls` timed calls from several processes, apart from `measure`'s.

        These calls had no part in choosing the candidate, so they are free of selection bias.
        """

    def better_recipe(self, candidate: Candidate) -> Candidate | None:
        """Return the candidate with other NMS settings, if an NMS sweep shows a clear gain."""

    def seconds_left(self) -> float:
        """Return the time until the search's deadline, which is negative once it has passed."""

    def show(self, leader: Candidate | None, left: int) -> None:
        """Report the best candidate so far, and how many candidates are left."""
