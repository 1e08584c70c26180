"""bundle.json: what `export` writes beside a model's card and graphs."""

import re
from pathlib import Path
from typing import Any

import msgspec

from detbench.core.errors import DetbenchError
from detbench.core.files import read_record

FORMAT = 2
FILE = "bundle.json"


class Threshold(msgspec.Struct, kw_only=True):
    """The score from which boxes are worth showing."""

    score: float
    goal: str
    """What it was chosen for, in words."""
    terms: list[str] = []
    """The same as budget terms. With none, it was chosen for the best F1."""
    by_class: dict[str, float] = {}
    is_in_recipe: bool = False
    """Whether the NMS recipe applies it too, so that the row's AP is after the threshold."""
    precision: float | None = None
    """Like `recall`, at IoU 0.5 on the row's images."""
    recall: float | None = None
    precision_interval: tuple[float, float] | None = None
    """Like `recall_interval`, at 95%. It is `None` if the images were too few."""
    recall_interval: tuple[float, float] | None = None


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
    model_id: str = ""
    """A hash that is the same for every bundle of one model, so that `compare` knows it again."""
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
    format: int


def bundle_in(folder: Path) -> Bundle | None:
    if not (file := folder / FILE).is_file():
        return None
    if (version := read_record(file, _Versioned).format) > FORMAT:
        raise DetbenchError(
            f"{folder}: has format {version}, and this detbench reads up to {FORMAT}. Upgrade it."
        )
    bundle = read_record(file, Bundle)
    if version == 1 and bundle.threshold:
        bundle.threshold.terms = goal_in_words_as_terms(bundle.threshold.goal)
    return bundle


def goal_in_words_as_terms(words: str) -> list[str]:
    """Migrate a threshold's goal that an older format stored only as words, such as `best F1`."""
    found = re.fullmatch(r"(precision|recall) of at least (\S+)", words)
    return [f"{found[1]}>={found[2]}"] if found else []
