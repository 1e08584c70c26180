"""Divide a dataset's images into slices, so that accuracy can be reported for each slice.

Images are sliced by a field of their labels, by a column of a metadata CSV, or by a built-in
property such as brightness. A `Slicing` holds the names of the slices and each image's slice index.
"""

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

# The limits and sizes in this module are set by judgement, not measured.
MAX_SLICES = 1000  # a field with more values is refused
NO_VALUE = "(none)"  # the slice of the images that lack the field

# A numeric field gets a slice per value if it has few values, and quantile bins otherwise.
# Whole numbers that each cover many images are taken for codes, such as camera numbers.
QUANTILE_BINS = 5  # the most bins that a numeric field is cut into
MAX_DISTINCT_NUMBERS = 12  # up to this many distinct numbers get a slice each
MAX_DISTINCT_CODES = 100  # the same limit for codes
MIN_IMAGES_PER_CODE = 20  # whole numbers are codes if each covers this many images on average

# Each of these tables gives the inclusive lower edge of each slice.
BRIGHTNESS = {"dark": 0, "dim": 50, "normal": 90, "bright": 170}  # mean grey level, 0 to 255
CROWDING = {"0-1": 0, "2-4": 2, "5-9": 5, "10-19": 10, "20-49": 20, "50+": 50}  # objects
SHARPNESS = {"blurry": 0, "usual": 0.2, "sharp": 0.8}  # quantile within the dataset
SHARPNESS_SIDE_PIXELS = 256  # images are resized to this square to measure sharpness

# A metadata CSV names its images in the first of these columns that it has.
IMAGE_COLUMNS = (*FILE, "imageid", "id", "name")
MISSING_NUMBER_WORDS = ("n/a", "#n/a", "na", "nan", "null", "none", "-")
NUMBERS_PER_TYPO = 20  # with more distinct numbers per distinct word, the words are typos


def folders(dataset: Dataset) -> list[str]:
    """Return the folder part of each image's file name, which is "" if it has none."""
    return [posixpath.dirname(file.replace("\\", "/")) for file in dataset.files]


def _by_edges(values: Any, lower_edges: Mapping[str, float]) -> Slicing:
    """Put each value in the last slice whose lower edge it reaches."""
    return Slicing(
        tuple(lower_edges), np.searchsorted(list(lower_edges.values()), values, "right") - 1
    )


def _brightness(dataset: Dataset) -> Slicing:
    levels = []
    for summary in summarise(dataset.paths()):
        if isinstance(summary, DetbenchError):
            raise summary
        levels.append(np.frombuffer(summary.thumbnail, np.uint8).mean())
    return _by_edges(levels, BRIGHTNESS)


def _fine_detail(path: str) -> float:
    """Measure sharpness as the variance of second differences, at full over quarter resolution.

    Taking the ratio keeps dim light or a plain scene from counting as blur.
    """
    grey = read_small(path, (SHARPNESS_SIDE_PIXELS, SHARPNESS_SIDE_PIXELS))[0] @ LUMA
    fine, coarse = (
        np.diff(picture, 2, 0).var() + np.diff(picture, 2, 1).var()
        for picture in (grey, grey.reshape(SHARPNESS_SIDE_PIXELS // 4, 4, -1, 4).mean((1, 3)))
    )
    return float(fine / (coarse + 1e-6))


def _sharpness(dataset: Dataset) -> Slicing:
    detail = in_blocks(_fine_detail, dataset.paths(), 32)
    quantiles = np.searchsorted(np.sort(detail), detail) / len(detail)
    return _by_edges(quantiles, SHARPNESS)


def _crowding(dataset: Dataset) -> Slicing:
    return _by_edges(np.bincount(dataset.objects.image, minlength=len(dataset)), CROWDING)


BUILT_IN_SLICERS: dict[str, Callable[[Dataset], Slicing]] = {
    "brightness": _brightness,
    "sharpness": _sharpness,
    "crowding": _crowding,
    "folder": lambda dataset: _by_text([folder or "." for folder in folders(dataset)]),
}


def sliced(
    dataset: Dataset, by: Sequence[str], metadata: str | os.PathLike[str] | None = None
) -> Dataset:
    """Return the dataset with a slicing added for each name in `by`.

    `metadata` is a CSV with more fields for the images. If `by` is empty, all its columns are used.
    """
    columns = read_metadata(Path(metadata).expanduser(), dataset) if metadata else {}
    slicings = dict(slicing_by(dataset, name, columns) for name in by or columns)
    return replace(dataset, slices={**dataset.slices, **slicings}) if slicings else dataset


def slicing_by(
    dataset: Dataset, requested: str, columns: Mapping[str, Sequence[Any]] | None = None
) -> tuple[str, Slicing]:
    """Slice the images by one field, and return the field's own spelling with the slicing.

    Case and separators in `requested` are ignored. Where names clash, the metadata `columns` win,
    then the dataset's slicings, then its fields, and last the built-in properties.
    """
    sources: dict[str, Any] = {
        **BUILT_IN_SLICERS,
        **dataset.fields,
        **dataset.slices,
        **(columns or {}),
    }
    matches = [name for name in sources if column_key(name) == column_key(requested)]
    if not matches:
        hint = suggestion(requested, sources) or f" Choose from {some_of(list(sources), 12)}."
        raise DetbenchError(f"The images of {dataset.name} have no field {requested!r}.{hint}")
    name = requested if requested in matches else matches[-1]
    if callable(source := sources[name]):
        return name, source(dataset)
    slicing = source if isinstance(source, Slicing) else _by_value(source)
    if len(slicing.values) > MAX_SLICES:
        raise DetbenchError(
            f"The field {name!r} has {len(slicing.values):,} values; the limit is {MAX_SLICES:,}"
        )
    return name, slicing


def _by_value(values: Sequence[Any]) -> Slicing:
    """Slice by one value per image: a slice for each distinct value, or bins for many numbers."""
    values = [None if value == "" else value for value in values]
    known = [value for value in values if value is not None]
    if not known or not all(type(value) in (int, float) for value in known):
        return _by_text([None if value is None else str(value) for value in values])
    distinct = np.unique(known)
    are_codes = not (distinct % 1).any() and len(distinct) * MIN_IMAGES_PER_CODE <= len(known)
    if len(distinct) <= (MAX_DISTINCT_CODES if are_codes else MAX_DISTINCT_NUMBERS):
        return _by_text([None if value is None else f"{value:.12g}" for value in values])
    starts = np.unique(
        np.quantile(known, np.arange(QUANTILE_BINS) / QUANTILE_BINS, method="higher")
    )
    # A bin is named after the lowest and the highest value that it holds.
    next_bin_indices = np.append(np.searchsorted(distinct, starts[1:]), len(distinct))
    ends = distinct[next_bin_indices - 1]
    names = [f"{low:.6g} to {high:.6g}" for low, high in zip(starts, ends, strict=True)]
    codes = [
        len(names) if value is None else np.searchsorted(starts, value, "right") - 1
        for value in values
    ]
    return Slicing((*names, NO_VALUE), np.array(codes))


def _by_text(values: Sequence[str | None]) -> Slicing:
    """Make a slice for each distinct text, ignoring case and spacing, named by its first spelling.

    The slices are in natural order, so `cam2` comes before `cam10`.
    """
    spelling: dict[str, str] = {}
    keys = [" ".join(normalize("NFKC", value or NO_VALUE).split()).casefold() for value in values]
    for key, value in zip(keys, values, strict=True):
        spelling.setdefault(key, (value or NO_VALUE).strip())
    ordered = sorted(spelling, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(20), key))
    code = {key: index for index, key in enumerate(ordered)}
    return Slicing(tuple(spelling[key] for key in ordered), np.array([code[key] for key in keys]))


def read_metadata(path: Path, dataset: Dataset) -> dict[str, list[Any]]:
    """Read a CSV with a row per image, and return each column in the order of the dataset's images.

    A missing value is `None`. Rows for unknown images are ignored, and conflicting rows are
    refused.
    """
    sheet = Sheet.read(path, IMAGE_COLUMNS)
    key = sheet.key(IMAGE_COLUMNS)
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
        if other == key or name.startswith("Unnamed: "):  # pandas' name for a blank header
            continue
        column = columns.setdefault(name.strip(), [None] * len(dataset))
        cells = _parse_column(sheet, other)
        for row in rows.tolist():
            if (earlier := column[images[row]]) not in (None, cells[row]):
                raise sheet.refusal(
                    row, f"{names[row]} has {name} {cells[row]}, but also {earlier}"
                )
            column[images[row]] = cells[row]
    if not columns:
        raise DetbenchError(f"{path}: has no column besides {sheet.names[key]}")
    return columns


def _parse_column(sheet: Sheet, key: str) -> list[Any]:
    """Return a column as numbers if every cell is one, and otherwise as text. Blanks are `None`.

    Codes with leading zeros, such as 007, stay text. A stray word among many numbers is an error.
    Words such as "n/a" are blanked in `sheet` itself.
    """
    column = sheet.column(key).astype("string").str.normalize("NFKC").str.strip()
    texts = [" ".join(cell.split()) for cell in column.fillna("")]
    if not any(re.match(r"0\d", text) for text in texts):
        sheet.frame[sheet.names[key]] = column.mask(column.str.lower().isin(MISSING_NUMBER_WORDS))
        try:
            return [None if np.isnan(n) else n for n in sheet.numbers([key])[:, 0].tolist()]
        except DetbenchError:
            numeric_texts = {text for text in texts if re.fullmatch(r"-?\d+([.,]\d+)?", text)}
            if len(numeric_texts) > NUMBERS_PER_TYPO * len(set(texts) - numeric_texts - {""}):
                raise
    return [text or None for text in texts]
