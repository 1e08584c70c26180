"""rows/N/sweep.json. A figure that is not defined is null."""

import msgspec

from detbench.suppression.recipe import Recipe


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


class ClassPoint(msgspec.Struct):
    """The threshold of one class or of all, with the precision and recall that it gives."""

    name: str
    threshold: float | None
    precision: float | None
    recall: float | None
    objects: int


class SweepRecord(msgspec.Struct, kw_only=True):
    """What a sweep found. The recipes' figures are from images that had no say in the choice."""

    gain: tuple[float | None, float | None, float | None]
    """The best recipe's change in AP, with its 95% bounds."""
    clear: bool
    """Whether the gain's interval lies above zero. If not, the row's own recipe stays."""
    goal: str
    points: list[ClassPoint]
    """All classes together, and then each class, as they stood at the time of the sweep."""
    calibration_error: float | None
    images: tuple[int, int] = msgspec.field(name="photos")
    """How many tuned, and how many were held out."""
    trials: list[Trial] = []
    """The best on the tuning images first."""
    flags: list[str] | None = None
    """Those of the command that repeats it. Format 1 kept none."""
    recipe: Recipe | None = None
    """The best recipe without any threshold, if it is clearly better than the row's own."""
    nms: str = ""
    """That recipe as `METHOD:IOU`, if it differs from the detector's own in nothing else."""
