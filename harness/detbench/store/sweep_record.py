"""rows/N/sweep.json. A figure that is not defined is null."""

import msgspec


class Trial(msgspec.Struct, kw_only=True):
    """One recipe's scores: on the tuning images, and then on those held out."""

    method: str
    iou: float | None
    score_floor: float | None
    max_detections: int | None
    is_measured: bool = msgspec.field(name="own")
    """Whether it is the recipe that the row was measured with."""
    tuning_ap: float | None = msgspec.field(name="tuning_AP")
    ap: float | None = msgspec.field(name="AP")
    ap50: float | None = msgspec.field(name="AP50")
    recall: float | None = msgspec.field(name="AR100")
    nms_ms: float


class OperatingPoint(msgspec.Struct):
    """A threshold chosen on one half, with precision and recall on the other."""

    name: str
    threshold: float | None
    precision: float | None
    recall: float | None
    objects: int


class SweepRecord(msgspec.Struct, kw_only=True):
    """What a sweep found. Every figure is from the images that had no say in it."""

    gain: tuple[float | None, float | None, float | None]
    """The best recipe's change in AP, with its 95% bounds."""
    clear: bool
    """Whether the gain's interval lies above zero. If not, the row's own recipe stays."""
    goal: str
    points: list[OperatingPoint]
    """All classes together, and then each class."""
    calibration_error: float | None
    images: tuple[int, int] = msgspec.field(name="photos")
    """How many tuned, and how many were held out."""
    trials: list[Trial] = []
    """The best on the tuning images first."""
    flags: list[str] | None = None
    """Those of the command that repeats it. Format 1 kept none."""
