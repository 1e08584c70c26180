"""The results of one row (a detector under one setting). A figure that was not measured is NaN."""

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
"""What a caveat is about. "download" means that the row's weights could not be fetched."""
NOT_MEASURED = Interval()


class Caveat(msgspec.Struct, frozen=True):
    """A note that limits a row's figures, or that says why it has none."""

    kind: CaveatKind
    text: str


class Accuracy(msgspec.Struct, frozen=True, kw_only=True):
    """A row's scores under COCO's protocol, as fractions."""

    ap: Interval = NOT_MEASURED
    metrics: dict[str, float] = {}
    """The COCO metrics by name: `AP`, `AP50`, `APs`, `AR100` and so on."""
    ap_without_copies: Interval = NOT_MEASURED
    """The AP on the images that have no copy in a training split. It is set only if some have."""
    change: Interval = NOT_MEASURED
    """The change in AP from the same model in fp32 on the default runtime."""
    kept: Interval = NOT_MEASURED
    """For corrupted images, the AP as a share of the same setting's AP on clean images."""
    mask_ap: float = math.nan
    cross_check_gap: float = math.nan
    """The largest difference from pycocotools."""
    cross_check_images: int | None = None
    """The number of images that were checked against pycocotools."""
    selection_bias: float = msgspec.field(default=0.0, name="optimism")
    """How far AP's lower bounds were lowered, because a search chose this row from many."""

    def allowing_for(self, selection_bias: float) -> "Accuracy":
        """Return a copy with AP's lower bounds reduced by this bias instead of any earlier one."""

        def lowered(interval: Interval) -> Interval:
            low = interval.low + self.selection_bias - selection_bias
            return interval._replace(low=max(low, 0.0))

        return replace(
            self,
            ap=lowered(self.ap),
            ap_without_copies=lowered(self.ap_without_copies),
            selection_bias=selection_bias,
        )


class Latency(msgspec.Struct, frozen=True, kw_only=True):
    """A row's time per call, in milliseconds unless the name gives a unit."""

    p50: Interval = NOT_MEASURED
    p95: Interval = NOT_MEASURED
    p99: Interval = NOT_MEASURED
    stages: dict[str, float] = {}
    """The median time of each stage of a staged detector."""
    images_per_s: float = math.nan
    samples: int | None = None
    """How many calls were timed."""
    repeats: int | None = None
    flags: tuple[str, ...] = ()
    """Signs that the timing was disturbed: `busy`, `throttled` or `drifting`."""
    load_s: float = math.nan
    first_call_ms: float = math.nan
    first_shape_ms: float = math.nan
    """The median first call on a new input shape. Such calls are in no other figure."""
    allocator: str = ""
    """How the worker's memory allocator was set up."""

    @property
    def is_disturbed(self) -> bool:
        """Whether the timing is flagged, so that these figures may be higher than the true ones."""
        return bool(self.flags)


class Memory(msgspec.Struct, frozen=True, kw_only=True):
    """The peak memory of a row's worker process, in MB."""

    peak_mb: float = math.nan
    gpu_peak_mb: float = math.nan


class Execution(msgspec.Struct, frozen=True, kw_only=True):
    """How a row really ran, as the worker reported it."""

    hardware: str = ""
    """The processor, and after a plus sign any accelerator."""
    provider: str = ""
    """The runtime's backend. It is empty if the detector ran its own network."""
    threads: int | None = None
    recipe: Recipe | None = None
    """The NMS settings that were used, or `None` for a detector that does its own NMS."""
    size: int | None = None
    """The longer side of the network's input, if the detector gives it."""
    parameters: int | None = None
    gflops: float = math.nan
    cannot_export: str | None = None
    """Why the row cannot be exported as a bundle: empty if it can, `None` if not recorded."""


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    """A row's status and figures, as stored in `rows/N/outcome.json`."""

    key: str
    """The key of the fingerprint (the hashes of setting, weights and code) that was measured."""
    status: Status
    images: int
    completed_repeats: int = 0
    accuracy: Accuracy = Accuracy()
    latency: Latency = Latency()
    memory: Memory = Memory()
    execution: Execution = Execution()
    caveats: tuple[Caveat, ...] = ()
