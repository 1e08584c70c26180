"""A run's configuration: its command-line flags, which are also the keys of a config file.

An axis is a part of a setting that a run can vary, such as the device or the precision.
"""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from detbench.models.setting import AXES

Count = Annotated[int, msgspec.Meta(ge=1)]
# This is the largest value that `--repeats` takes. Set by judgement.
MOST_REPEATS = 100
LISTS = ("detector", *(axis.flag for axis in AXES), "by", "classes", "read_as", "plugin")
"""The fields that take several values."""
DATA_FIELDS = ("data", "split", "images", "limit", "classes", "map")


class _ConfigWithoutAxes(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The fields of `RunConfig` that are not axes. Each is named after its flag."""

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
        """Return the values that were asked for on an axis. An empty list means the default."""
        return list(getattr(self, flag))


if TYPE_CHECKING:
    RunConfig = _ConfigWithoutAxes
else:  # the real class also has a list for each axis
    _axis_lists = [(axis.flag, list[axis.values], []) for axis in AXES]
    RunConfig = msgspec.defstruct(
        "RunConfig", _axis_lists, bases=(_ConfigWithoutAxes,), module=__name__
    )
