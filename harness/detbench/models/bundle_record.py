"""The schema of `bundle.json`, and how to read it.

A bundle is the folder that `export` writes: a model's graphs, its card (how to feed and read them)
and this record, which says what was measured and which score threshold to use. "The row" is the
measured setting that the bundle was exported from.
"""

import re
from pathlib import Path
from typing import Any

import msgspec

from detbench.core.errors import DetbenchError
from detbench.core.files import read_record

FORMAT = 2  # the newest version of the record that this release reads, and the one that it writes
FILE = "bundle.json"


class Threshold(msgspec.Struct, kw_only=True):
    """The lowest score at which a box is reported, and how well that worked on the row's images."""

    score: float
    goal: str
    """What the threshold was chosen for, in words."""
    terms: list[str] = []
    """The same goal as budget terms. With none, the goal was the best F1."""
    by_class: dict[str, float] = {}
    """Thresholds by class name, which take the place of `score` for those classes."""
    is_in_recipe: bool = False
    """Whether NMS applies the threshold too, so that the row's AP counts only boxes above it."""
    precision: float | None = None
    """The precision at IoU 0.5 on the row's images. `recall` is measured in the same way."""
    recall: float | None = None
    precision_interval: tuple[float, float] | None = None
    """The 95% interval, like `recall_interval`. It is `None` if the images were too few."""
    recall_interval: tuple[float, float] | None = None


class Check(msgspec.Struct, kw_only=True):
    """How closely the bundle's boxes matched the row's when it was exported."""

    images: int
    matched: float
    """The share of boxes that had a matching box within both tolerances."""
    score_tolerance: float
    box_tolerance: float
    """How far each corner may move, as a share of the image's longer side."""


class Bundle(msgspec.Struct, kw_only=True):
    """The contents of `bundle.json`."""

    format: int = FORMAT
    name: str
    licence: str
    model_id: str = ""
    """A hash that is the same for every bundle of one model, so that `compare` recognises it."""
    runtime: str
    precision: str
    tile: int | None = None
    threshold: Threshold | None
    terms: dict[str, str] = {}
    """Each term of its budget and goal, and whether it is `proven`, `unproven` or `missed`."""
    measured: dict[str, Any]
    """Columns of results.csv, with the versions that they were measured under."""
    check: Check | None = None


class _Versioned(msgspec.Struct):
    """The one field that every format has, which is read before the rest."""

    format: int


def bundle_in(folder: Path) -> Bundle | None:
    """Read the bundle record in a folder. Return `None` if the folder is not a bundle."""
    file = folder / FILE
    if not file.is_file():
        return None
    version = read_record(file, _Versioned).format
    if version > FORMAT:
        raise DetbenchError(
            f"{folder}: has format {version}, and this detbench reads up to {FORMAT}. Upgrade it."
        )
    bundle = read_record(file, Bundle)
    if version == 1 and bundle.threshold:
        bundle.threshold.terms = goal_in_words_as_terms(bundle.threshold.goal)
    return bundle


def goal_in_words_as_terms(words: str) -> list[str]:
    """Convert a goal such as `recall of at least 0.9` to budget terms, such as `recall>=0.9`.

    Older formats stored a threshold's goal only as words. `best F1` gives no terms.
    """
    match = re.fullmatch(r"(precision|recall) of at least (\S+)", words)
    return [f"{match[1]}>={match[2]}"] if match else []
