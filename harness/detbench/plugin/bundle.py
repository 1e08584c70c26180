"""bundle.json: what `export` writes beside a model's card and graphs."""

from pathlib import Path
from typing import Any

import msgspec

from detbench.core.errors import DetbenchError
from detbench.core.files import read_record

FORMAT = 1
FILE = "bundle.json"


class Threshold(msgspec.Struct, kw_only=True):
    """The score from which boxes are worth showing."""

    score: float
    goal: str
    by_class: dict[str, float] = {}
    precision: float | None = None
    """Like `recall`, at IoU 0.5 on images that had no say in the threshold, if there were any."""
    recall: float | None = None


class Check(msgspec.Struct, kw_only=True):
    """How closely the bundle gave the row's boxes."""

    images: int
    matched: float
    """The share of boxes that had a twin within both tolerances."""
    score_tolerance: float
    box_tolerance: float
    """For each corner, as a share of the image's longer side."""


class Bundle(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    name: str
    licence: str
    runtime: str
    precision: str
    tile: int | None = None
    threshold: Threshold | None
    measured: dict[str, Any]
    """Columns of results.csv, with the versions that they were measured under."""
    check: Check | None = None


class _Versioned(msgspec.Struct):
    format: int


def bundle_in(folder: Path) -> Bundle | None:
    if not (file := folder / FILE).is_file():
        return None
    if (version := read_record(file, _Versioned).format) > FORMAT:
        raise DetbenchError(
            f"{folder}: has format {version}, and this detbench reads up to {FORMAT}. Upgrade it."
        )
    return read_record(file, Bundle)
