"""The records in `rows/N/sweep.json`. A figure that is not defined is null.

A sweep tries many recipes (NMS settings) on a row's stored boxes. It chooses a recipe on some of
the images, the tuning images, and reports its figures on the others.
"""

import msgspec

from detbench.suppression.recipe import Recipe


class Trial(msgspec.Struct, kw_only=True):
    """One recipe's scores. `tuning_ap` is from the tuning images, the rest from held-out ones."""

    method: str
    iou: float | None
    score_floor: float | None
    max_detections: int | None
    is_measured: bool = msgspec.field(name="own")
    """Whether this is the recipe that the row was measured with."""
    tuning_ap: float | None = msgspec.field(name="tuning_AP")
    ap: float | None = msgspec.field(name="AP")
    ap50: float | None = msgspec.field(name="AP50")
    recall: float | None = msgspec.field(name="AR100")
    nms_ms: float


class ClassPoint(msgspec.Struct):
    """The score threshold of one class or of all, with the precision and recall that it gives."""

    name: str
    threshold: float | None
    precision: float | None
    recall: float | None
    objects: int


class SweepRecord(msgspec.Struct, kw_only=True):
    """What a sweep found. The recipes' figures are from images that did not affect the choice."""

    gain: tuple[float | None, float | None, float | None]
    """The best recipe's change in AP, with its 95% bounds."""
    clear: bool
    """Whether the gain's interval lies above zero. If not, the row's own recipe stays."""
    goal: str
    points: list[ClassPoint]
    """The thresholds at the time of the sweep: for all classes together, then for each class."""
    calibration_error: float | None
    images: tuple[int, int] = msgspec.field(name="photos")
    """The numbers of tuning images and of held-out images."""
    trials: list[Trial] = []
    """The recipes that were tried, from the best on the tuning images to the worst."""
    flags: list[str] | None = None
    """The flags of a command that repeats the sweep, or `None` if they were not stored."""
    recipe: Recipe | None = None
    """The best recipe without any threshold, if it is clearly better than the row's own."""
    nms: str = ""
    """That recipe as `METHOD:IOU`, if it differs from the detector's own in nothing else."""
