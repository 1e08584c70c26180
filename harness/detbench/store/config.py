"""What a run was asked to do, in the words of its flags."""

from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1)]
Side = Annotated[int, msgspec.Meta(ge=32, le=8192)]
MOST_REPEATS = 100
AXES = ("detector", "device", "runtime", "precision", "threads", "batch", "size", "tile", "nms")
LISTS = (*AXES, "corrupt", "by", "classes", "read_as", "plugin")
DATA_FIELDS = ("data", "split", "images", "limit", "classes", "map")


class RunConfig(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Each field is named as its flag is. An empty axis has its one default value."""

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
    device: list[str] = []
    runtime: list[str] = []
    precision: list[str] = []
    threads: list[Annotated[int, msgspec.Meta(ge=1, le=1024)]] = []
    batch: list[Annotated[int, msgspec.Meta(ge=1, le=1024)]] = []
    size: list[Side] = []
    tile: list[Annotated[int, msgspec.Meta(ge=0)]] = []
    nms: list[str] = []
    corrupt: list[str] = []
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
