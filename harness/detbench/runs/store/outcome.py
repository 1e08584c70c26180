"""What became of a row. A figure that was not measured is NaN."""

import math
from typing import Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from detbench.core.interval import Interval
from detbench.suppression.recipe import Recipe

Status: TypeAlias = Literal["ok", "untrained", "skipped", "failed", "dropped"]
CaveatKind: TypeAlias = Literal[
    "status", "download", "weights", "accuracy", "latency", "choice", "disturbed"
]
NOT_MEASURED = Interval()


class Caveat(msgspec.Struct, frozen=True):
    """Something that limits a row, or why it has no figures."""

    kind: CaveatKind
    """What it is about."""
    text: str


class Accuracy(msgspec.Struct, frozen=True, kw_only=True):
    """A row's scores under COCO's protocol, as fractions."""

    ap: Interval = NOT_MEASURED
    metrics: dict[str, float] = {}
    """By name: `AP`, `AP50`, `APs`, `AR100` and so on."""
    ap_without_copies: Interval = NOT_MEASURED
    """If some of the images are also in a split that training uses: on the rest."""
    change: Interval = NOT_MEASURED
    """In AP, from the same model in fp32 on the default runtime."""
    kept: Interval = NOT_MEASURED
    """Under a corruption: AP as a share of the clean row's."""
    mask_ap: float = math.nan
    cross_check_gap: float = math.nan
    """The largest difference from pycocotools."""
    cross_check_images: int | None = None
    selection_bias: float = msgspec.field(default=0.0, name="optimism")
    """How far AP's lower bounds were lowered, because a search chose this row from many."""

    def allowing_for(self, selection_bias: float) -> "Accuracy":
        """In place of any earlier allowance."""
        ap, clean = (
            old._replace(low=max(old.low + self.selection_bias - selection_bias, 0.0))
            for old in (self.ap, self.ap_without_copies)
        )
        return replace(self, ap=ap, ap_without_copies=clean, selection_bias=selection_bias)


class Latency(msgspec.Struct, frozen=True, kw_only=True):
    """A row's time per call, in milliseconds unless the name gives a unit."""

    p50: Interval = NOT_MEASURED
    p95: Interval = NOT_MEASURED
    p99: Interval = NOT_MEASURED
    stages: dict[str, float] = {}
    """The median of each stage of a staged detector."""
    images_per_s: float = math.nan
    samples: int | None = None
    """How many calls were timed."""
    repeats: int | None = None
    flags: tuple[str, ...] = ()
    """`busy`, `throttled` or `drifting`."""
    load_s: float = math.nan
    first_call_ms: float = math.nan
    first_shape_ms: float = math.nan
    """The median first call on a new input shape. Such calls are in no other figure."""
    allocator: str = ""

    @property
    def is_disturbed(self) -> bool:
        """Whether the timing is flagged, so that these figures may be higher than the true ones."""
        return bool(self.flags)


class Memory(msgspec.Struct, frozen=True, kw_only=True):
    """The most that a row's process held, in MB."""

    peak_mb: float = math.nan
    gpu_peak_mb: float = math.nan


class Execution(msgspec.Struct, frozen=True, kw_only=True):
    """What really ran, as the worker reported it."""

    hardware: str = ""
    """The processor, and after a plus sign any accelerator."""
    provider: str = ""
    threads: int | None = None
    recipe: Recipe | None = None
    """`None` for a plain detector."""
    size: int | None = None
    """The longer side of the network's input, if the detector gives it."""
    parameters: int | None = None
    gflops: float = math.nan
    cannot_export: str | None = None
    """Why it cannot be a bundle; empty if it can, and `None` if that was not recorded."""


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    """rows/N/outcome.json"""

    key: str
    """Of the fingerprint that these figures are for."""
    status: Status
    images: int
    completed_repeats: int = 0
    accuracy: Accuracy = Accuracy()
    latency: Latency = Latency()
    memory: Memory = Memory()
    execution: Execution = Execution()
    caveats: tuple[Caveat, ...] = ()
