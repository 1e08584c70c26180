"""What a run was asked to do, in the words of its flags."""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from detbench.models.setting import AXES

Count = Annotated[int, msgspec.Meta(ge=1)]
MOST_REPEATS = 100
LISTS = ("detector", *(axis.flag for axis in AXES), "by", "classes", "read_as", "plugin")
DATA_FIELDS = ("data", "split", "images", "limit", "classes", "map")


class _ConfigWithoutAxes(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Each field is named as its flag is."""

    detector: list[str] = []
    data: str | None = None
    split: str | None = None
    images: str | None = None
    limit: Count | None = None
    classes: list[str] = []
    map: dict[str, list[str]] = {}
    group: str | None = None
    max_detections: Count | None = None
    read_as: list[str] = []
    subset: bool = False
    by: list[str] = []
    metadata: str | None = None
    option: dict[str, list[str]] = {}
    repeats: Annotated[int, msgspec.Meta(ge=1, le=MOST_REPEATS)] = 1
    calibration: str | None = None
    plugin: list[str] = []
    survey: bool = False
    timing: bool = True
    candidates: bool = True
    photos: bool = True
    cross_check_all: bool = False
    timeout: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 600

    def axis(self, flag: str) -> list[Any]:
        """Return the values that were asked for on an axis. With none, it has its default."""
        return list(getattr(self, flag))


if TYPE_CHECKING:
    RunConfig = _ConfigWithoutAxes
else:  # the real class also has a list for each axis
    _axis_lists = [(axis.flag, list[axis.values], []) for axis in AXES]
    RunConfig = msgspec.defstruct(
        "RunConfig", _axis_lists, bases=(_ConfigWithoutAxes,), module=__name__
    )
