"""Cut a dataset's images into slices: by a field, by folder, or by what they look like."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from detbench.core.dataset import Dataset, Slicing
from detbench.core.errors import DetbenchError, some_of, suggestion
from detbench.core.images import read_small
from detbench.core.threads import in_blocks
from detbench.data.ids import UNKNOWN, find_images
from detbench.data.image_summaries import LUMA, summarise
from detbench.data.spreadsheets import FILE, Sheet, column_key

MOST_SLICES, BINS = 1000, 5
FEW_NUMBERS, MOST_CODES, IMAGES_PER_CODE = 12, 100, 20
BRIGHTNESS = {"dark": 0, "dim": 50, "normal": 90, "bright": 170}  # from this mean grey level
CROWDING = {"0-1": 0, "2-4": 2, "5-9": 5, "10-19": 10, "20-49": 20, "50+": 50}
SHARPNESS = {"blurry": 0, "usual": 0.2, "sharp": 0.8}  # from this share of the set
SHARPNESS_SIDE = 256
NO_VALUE = "(none)"


def folders(dataset: Dataset) -> list[str]:
    return [posixpath.dirname(file.replace("\\", "/")) for file in dataset.files]


def _stepped(values: Any, steps: Mapping[str, float]) -> Slicing:
    return Slicing(tuple(steps), np.searchsorted(list(steps.values()), values, "right") - 1)


def _brightness(dataset: Dataset) -> Slicing:
    levels = []
    for summary in summarise(dataset.paths()):
        if isinstance(summary, DetbenchError):
            raise summary
        levels.append(np.frombuffer(summary.thumbnail, np.uint8).mean())
    return _stepped(levels, BRIGHTNESS)


def _fine_detail(path: str) -> float:
    """Against coarse detail, so that neither light nor a plain scene counts as blur."""
    grey = read_small(path, (SHARPNESS_SIDE, SHARPNESS_SIDE))[0] @ LUMA
    fine, coarse = (
        np.diff(picture, 2, 0).var() + np.diff(picture, 2, 1).var()
        for picture in (grey, grey.reshape(SHARPNESS_SIDE // 4, 4, -1, 4).mean((1, 3)))
    )
    return float(fine / (coarse + 1e-6))


def _sharpness(dataset: Dataset) -> Slicing:
    detail = in_blocks(_fine_detail, dataset.paths(), 32)
    return _stepped(np.searchsorted(np.sort(detail), detail) / len(detail), SHARPNESS)


def _crowding(dataset: Dataset) -> Slicing:
    return _stepped(np.bincount(dataset.objects.image, minlength=len(dataset)), CROWDING)


BUILT_IN: dict[str, Callable[[Dataset], Slicing]] = {
    "brightness": _brightness,
    "sharpness": _sharpness,
    "crowding": _crowding,
    "folder": lambda dataset: _by_text([folder or "." for folder in folders(dataset)]),
}


def sliced(
    dataset: Dataset, by: Sequence[str], metadata: str | os.PathLike[str] | None = None
) -> Dataset:
    """The dataset with these slices besides its own. With metadata alone, by all its columns."""
    columns = read_metadata(Path(metadata).expanduser(), dataset) if metadata else {}
    made = dict(slicing_by(dataset, name, columns) for name in by or columns)
    return replace(dataset, slices={**dataset.slices, **made}) if made else dataset


def slicing_by(
    dataset: Dataset, written: str, columns: Mapping[str, Sequence[Any]] | None = None
) -> tuple[str, Slicing]:
    """A field's own name, and its slices."""
    sources: dict[str, Any] = {**BUILT_IN, **dataset.fields, **dataset.slices, **(columns or {})}
    alike = [name for name in sources if column_key(name) == column_key(written)]
    if not alike:
        hint = suggestion(written, sources) or f" Choose from {some_of(list(sources), 12)}."
        raise DetbenchError(f"The images of {dataset.name} have no field {written!r}.{hint}")
    name = written if written in alike else alike[-1]
    if callable(source := sources[name]):
        return name, source(dataset)
    slicing = source if isinstance(source, Slicing) else _by_value(source)
    if len(slicing.values) > MOST_SLICES:
        raise DetbenchError(
            f"The field {name!r} has {len(slicing.values):,} values; the limit is {MOST_SLICES:,}"
        )
    return name, slicing


def _by_value(values: Sequence[Any]) -> Slicing:
    known = [value for value in values if value not in (None, "")]
    if not known or not all(type(value) in (int, float) for value in known):
        return _by_text([None if value in (None, "") else str(value) for value in values])
    distinct = np.unique(known)
    are_codes = not (distinct % 1).any() and len(distinct) * IMAGES_PER_CODE <= len(known)
    if len(distinct) <= (MOST_CODES if are_codes else FEW_NUMBERS):
        return _by_text([None if value in (None, "") else f"{value:.12g}" for value in values])
    starts = np.unique(np.quantile(known, np.arange(BINS) / BINS, method="higher"))
    ends = distinct[np.append(np.searchsorted(distinct, starts[1:]), len(distinct)) - 1]
    names = [f"{low:.6g} to {high:.6g}" for low, high in zip(starts, ends, strict=True)]
    codes = [
        len(names) if value in (None, "") else np.searchsorted(starts, value, "right") - 1
        for value in values
    ]
    return Slicing((*names, NO_VALUE), np.array(codes))


def _by_text(values: Sequence[str | None]) -> Slicing:
    """`Night` and `night` are one slice, and `cam2` comes before `cam10`."""
    spelling: dict[str, str] = {}
    keys = [" ".join(normalize("NFKC", value or NO_VALUE).split()).casefold() for value in values]
    for key, value in zip(keys, values, strict=True):
        spelling.setdefault(key, (value or NO_VALUE).strip())
    ordered = sorted(spelling, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(20), key))
    code = {key: at for at, key in enumerate(ordered)}
    return Slicing(tuple(spelling[key] for key in ordered), np.array([code[key] for key in keys]))


IMAGE = (*FILE, "imageid", "id", "name")
NO_NUMBER = ("n/a", "#n/a", "na", "nan", "null", "none", "-")
FIGURES_PER_STRAY = 20  # distinct ones


def read_metadata(path: Path, dataset: Dataset) -> dict[str, list[Any]]:
    """Each column's value for every image; `None` where the file has none."""
    sheet = Sheet.read(path, IMAGE)
    key = sheet.key(IMAGE)
    assert key is not None
    names = sheet.column(key).astype("string").fillna("").str.strip().tolist()
    images = find_images(names, dataset.image_ids, dataset.files, path)
    rows = np.flatnonzero(images != UNKNOWN)
    if not len(rows):
        raise DetbenchError(
            f"{path}: names none of the images. Its {sheet.names[key]} has {some_of(names, 2)}, "
            f"while they are {some_of(dataset.files, 2)}."
        )
    columns: dict[str, list[Any]] = {}
    for other, name in sheet.names.items():
        if other == key or name.startswith("Unnamed: "):
            continue
        column, cells = (
            columns.setdefault(name.strip(), [None] * len(dataset)),
            _cells(sheet, other),
        )
        for row in rows.tolist():
            if (earlier := column[images[row]]) not in (None, cells[row]):
                raise sheet.refusal(
                    row, f"{names[row]} has {name} {cells[row]}, but also {earlier}"
                )
            column[images[row]] = cells[row]
    if not columns:
        raise DetbenchError(f"{path}: has no column besides {sheet.names[key]}")
    return columns


def _cells(sheet: Sheet, key: str) -> list[Any]:
    """Numbers if all are. Codes such as 007 stay text, and a word among measures is refused."""
    column = sheet.column(key).astype("string").str.normalize("NFKC").str.strip()
    texts = [" ".join(cell.split()) for cell in column.fillna("")]
    if not any(re.match(r"0\d", text) for text in texts):
        sheet.frame[sheet.names[key]] = column.mask(column.str.lower().isin(NO_NUMBER))
        try:
            return [None if np.isnan(n) else n for n in sheet.numbers([key])[:, 0].tolist()]
        except DetbenchError:
            figures = {text for text in texts if re.fullmatch(r"-?\d+([.,]\d+)?", text)}
            if len(figures) > FIGURES_PER_STRAY * len(set(texts) - figures - {""}):
                raise
    return [text or None for text in texts]
