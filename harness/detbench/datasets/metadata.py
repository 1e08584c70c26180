"""A spreadsheet of facts about the images, such as their camera."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError, some_of
from detbench.datasets.ids import UNKNOWN, find_images
from detbench.datasets.spreadsheets import FILE, Sheet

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
