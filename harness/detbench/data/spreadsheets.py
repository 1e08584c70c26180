"""Tables with a box per row: CSV as spreadsheets save it, and the names that its columns go by."""

from __future__ import annotations

import csv
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from detbench.core.arrays import Floats
from detbench.core.errors import DetbenchError, summary_of
from detbench.core.files import MAX_TABLE_BYTES, read_text, require_size
from detbench.core.tables import exact_floats

if TYPE_CHECKING:
    import pandas as pd

SEPARATORS, HEADER_LINES, HEADER_BYTES = ",;\t|", 30, 1 << 16
FILE = "filename imagename imagefile imagepath filepath image file path".split()
NAME = "categoryname classname labelname class label category name".split()
NUMBER = "categoryid classid labelid".split()
SCORE = "score confidence conf".split()
BOXES = {
    "corners": ["x1 y1 x2 y2", "xmin ymin xmax ymax", "left top right bottom", "xtl ytl xbr ybr"],
    "centres": ["xcenter ycenter width height", "cx cy w h", "xc yc w h"],
    "xywh": [
        *("bboxx bboxy bboxwidth bboxheight", "bboxx bboxy bboxw bboxh", "x y width height"),
        *("x y w h", "left top width height", "xmin ymin width height", "x1 y1 width height"),
    ],
}
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:\{0}\d{{3}})+(?:\{1}\d*)?"


def column_key(name: object) -> str:
    """A column's name without its case and separators."""
    return re.sub(r"[\W_]+", "", str(name).lower())


def box_columns(keys: Iterable[str]) -> tuple[str, list[str]] | None:
    """The layout of the boxes, and the keys of their four columns."""
    has = set(keys).issuperset
    spellings = ((layout, text.split()) for layout, texts in BOXES.items() for text in texts)
    return next((found for found in spellings if has(found[1])), None)


class Header(NamedTuple):
    line: int
    """Counted from 0. Any title or `sep=` lies above it."""
    separator: str
    names: list[str]

    @property
    def keys(self) -> list[str]:
        return [column_key(name) for name in self.names]


def find_header(path: Path, one_of: Sequence[str] = ()) -> Header | None:
    """The first line that names the columns of a box, or else `one_of` these and another."""
    with open(path, "rb") as file:
        start = file.read(HEADER_BYTES).decode("utf-8-sig", "replace").replace("\0", "")
    for number, line in enumerate(re.split(r"\r\n?|\n", start)[:HEADER_LINES]):
        for separator in SEPARATORS:
            header = Header(number, separator, next(csv.reader([line], delimiter=separator), []))
            if one_of:
                if sum(map(bool, header.keys)) > 1 and not set(one_of).isdisjoint(header.keys):
                    return header
            elif box_columns(header.keys) or "bbox" in header.keys:
                return header
    return None


class Sheet:
    """A table's columns by their keys, with errors that say where."""

    def __init__(self, frame: pd.DataFrame, source: object, first_line: int | None = None) -> None:
        self.frame, self.source, self._first_line = frame, source, first_line
        self.names = {column_key(name): name for name in frame.columns}
        if not frame.columns.is_unique:
            raise DetbenchError(f"{source}: two columns have the same name")

    @classmethod
    def read(cls, path: Path, one_of: Sequence[str] = ()) -> Sheet:
        """A CSV file. Only its boxes and scores are parsed as numbers, so ids keep their zeros."""
        import pandas as pd

        try:
            require_size(path, path.stat().st_size, MAX_TABLE_BYTES)
            header = find_header(path, one_of)
            if header is None and one_of:
                raise DetbenchError(
                    f"{path}: no line has a column such as {one_of[0]}, and another"
                )
            if header is None:
                raise DetbenchError(
                    f"{path}: no line names the columns of a box, such as xmin,ymin,xmax,ymax or "
                    "x,y,width,height"
                )
            numeric = {*SCORE, *(box_columns(header.keys) or ("", []))[1]}
            if twice := next((key for key in numeric if header.keys.count(key) > 1), None):
                raise DetbenchError(f"{path}, line {header.line + 1}: two columns are {twice}")
            # Not "category": pandas 3.1 parses such a column as numbers if it can, so 007 is 7.
            kinds = {at: "str" for at, key in enumerate(header.keys) if key not in numeric}
            frame = _parse(path, header, kinds)
            if not all(frame.dtypes.iloc[at].kind in "if" for at in _others(header, kinds)):
                frame = _parse(path, header, dict.fromkeys(_others(header, kinds), "str") | kinds)
        except pd.errors.ParserWarning:
            raise DetbenchError(f"{path}: a row has more cells than the header") from None
        except (OSError, ValueError) as error:
            read_text(path, MAX_TABLE_BYTES)  # which words a missing file or another encoding
            raise DetbenchError(f"{path}: {summary_of(error)}") from None
        is_header = frame.iloc[:, -1] == frame.columns[-1]  # of a second file, joined on
        return cls(frame[~is_header].dropna(how="all"), path, header.line + 2)

    def key(self, keys: Sequence[str]) -> str | None:
        """The first of these columns that there is."""
        return next((key for key in keys if key in self.names), None)

    def column(self, key: str) -> pd.Series:
        return self.frame[self.names[key]]

    def place(self, row: int) -> str:
        if self._first_line is None:
            return f"{self.source}: row {row + 1}"
        return f"{self.source}, line {self._first_line + self.frame.index[row]}"

    def refusal(self, row: int, cause: str) -> DetbenchError:
        return DetbenchError(f"{self.place(row)}: {cause}")

    def numbers(self, keys: Sequence[str]) -> Floats:
        """(rows, keys), with NaN for an empty cell. One decimal mark holds for them all."""
        import pandas as pd

        columns = [self.column(key) for key in keys]
        if all(column.dtype.kind in "iuf" for column in columns):
            return np.stack([column.to_numpy(np.float64) for column in columns], 1)
        cells = pd.concat([column.astype("string") for column in columns], ignore_index=True)
        cells = cells.str.replace("[\\s\u00a0\u202f'\u2019]", "", regex=True)
        cells = cells.str.replace("\u2212", "-").replace("", None)
        plain = self._with_decimal_points(cells, keys).str.replace(r"%$", "e-2", regex=True)
        if (is_bad := pd.to_numeric(plain, errors="coerce").isna() & cells.notna()).any():
            raise self._bad_cell(int(is_bad.argmax()), keys, "not a number")
        return plain.to_numpy(object, na_value=np.nan).astype(np.float64).reshape(len(keys), -1).T

    def _with_decimal_points(self, cells: pd.Series, keys: Sequence[str]) -> pd.Series:
        """Only a cell that cannot be thousands shows which mark is the decimal one."""
        shown = {}
        for mark, other in (".,", ",."):
            has_mark = cells.str.contains(mark, regex=False, na=False)
            if has_mark.any():
                shown[mark] = has_mark & ~cells.str.fullmatch(
                    _GROUPED.format(mark, other), na=False
                )
                shown[mark] |= cells.str.fullmatch(rf".*\{other}.*\{mark}\d*", na=False)
        if "," not in shown:
            return cells
        if shown[","].any() and "." in shown and shown["."].any():
            raise self._bad_cell(int(shown[","].argmax()), keys, "but others have a decimal point")
        if shown[","].any():
            return cells.str.replace(".", "").str.replace(",", ".")
        if "." in shown and shown["."].any():
            return cells.str.replace(",", "")
        cause = "where the comma could mark decimals or thousands. Save it with decimal points"
        raise self._bad_cell(int(cells.str.contains(",", na=False).argmax()), keys, cause)

    def _bad_cell(self, cell: int, keys: Sequence[str], cause: str) -> DetbenchError:
        column, row = divmod(cell, len(self.frame))
        value = self.column(keys[column]).iloc[row]
        return self.refusal(row, f"{self.names[keys[column]]} is '{value}', {cause}")


def _others(header: Header, kinds: dict[int, str]) -> list[int]:
    return [at for at in range(len(header.names)) if at not in kinds]


def _parse(path: Path, header: Header, kinds: dict[int, str]) -> pd.DataFrame:
    import pandas as pd

    # A row longer than the header has its numbers in the wrong columns.
    with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
        frame: pd.DataFrame = pd.read_csv(
            path,
            sep=header.separator,
            skiprows=header.line,
            dtype=kinds,
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            index_col=False,
            low_memory=False,
            **exact_floats(),
        )
    return frame
