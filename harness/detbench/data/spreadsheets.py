"""Read CSV files as spreadsheets save them, and recognise the usual names of their columns.

A file may have title lines above its header, any common separator, and decimal commas. Columns are
identified by key, which is the name without case or separators (see `column_key`). pandas is
imported only when a table is read, because importing it is slow.
"""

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

SEPARATORS = ",;\t|"
HEADER_LINES = 30  # Set by judgement: the header must be within this many lines of the start.
HEADER_BYTES = 1 << 16  # Set by judgement: the header must also be within this many bytes.

# The keys of the columns for the image, class name, class number and score, in order of preference.
FILE = "filename imagename imagefile imagepath filepath image file path".split()
NAME = "categoryname classname labelname class label category name".split()
NUMBER = "categoryid classid labelid".split()
SCORE = "score confidence conf".split()
# For each box format of `core.boxes.to_xywh`, the sets of four keys that tools use.
BOX_COLUMNS = {
    "corners": ["x1 y1 x2 y2", "xmin ymin xmax ymax", "left top right bottom", "xtl ytl xbr ybr"],
    "centres": ["xcenter ycenter width height", "cx cy w h", "xc yc w h"],
    "xywh": [
        *("bboxx bboxy bboxwidth bboxheight", "bboxx bboxy bboxw bboxh", "x y width height"),
        *("x y w h", "left top width height", "xmin ymin width height", "x1 y1 width height"),
    ],
}
# A template for a number such as 1,234.5, with the thousands mark {0} and the decimal mark {1}.
_THOUSANDS_PATTERN = r"[-+]?[1-9]\d{{0,2}}(?:\{0}\d{{3}})+(?:\{1}\d*)?"


def column_key(name: object) -> str:
    """Return a column's name in lower case and without separators, so `X_min` becomes `xmin`."""
    return re.sub(r"[\W_]+", "", str(name).lower())


def box_columns(keys: Iterable[str]) -> tuple[str, list[str]] | None:
    """Return the box format and its four column keys, or `None` if `keys` describe no box."""
    present = set(keys)
    for box_format, spellings in BOX_COLUMNS.items():
        for spelling in spellings:
            if present.issuperset(spelling.split()):
                return box_format, spelling.split()
    return None


class Header(NamedTuple):
    """The line of a CSV file that names its columns."""

    line: int
    """The line's index from 0. Any title or `sep=` line is above it."""
    separator: str
    keys: list[str]


def find_header(path: Path, one_of: Sequence[str] = ()) -> Header | None:
    """Find the first line that names the columns of a box, and the separator that it uses.

    If `one_of` is given, find instead a line with one of those keys and at least one more column.
    """
    # `csv.Sniffer`, which pandas' `sep=None` also uses, cannot do this. It does not find the header
    # line, and in a short file it finds no separator if there is a title, `sep=` or footer line.
    with open(path, "rb") as file:
        start = file.read(HEADER_BYTES).decode("utf-8-sig", "replace").replace("\0", "")
    for number, line in enumerate(re.split(r"\r\n?|\n", start)[:HEADER_LINES]):
        for separator in SEPARATORS:
            keys = [column_key(name) for name in next(csv.reader([line], delimiter=separator), [])]
            if one_of:
                is_header = sum(map(bool, keys)) > 1 and not set(one_of).isdisjoint(keys)
            else:
                is_header = box_columns(keys) is not None or "bbox" in keys
            if is_header:
                return Header(number, separator, keys)
    return None


class Sheet:
    """A table whose columns are looked up by key, and whose errors name the file and the line.

    `names` maps each key to the column's name in `frame`. `first_line` is the line number of the
    first data row, or `None` if the table did not come from a text file.
    """

    def __init__(self, frame: pd.DataFrame, source: object, first_line: int | None = None) -> None:
        self.frame = frame
        self.source = source
        self._first_line = first_line
        self.names = {column_key(name): name for name in frame.columns}
        if not frame.columns.is_unique:
            raise DetbenchError(f"{source}: two columns have the same name")

    @classmethod
    def read(cls, path: Path, one_of: Sequence[str] = ()) -> Sheet:
        """Read a CSV file, whose header is found by `find_header(path, one_of)`.

        Only box and score columns are parsed as numbers, so that ids keep their leading zeros.
        """
        import pandas as pd

        try:
            require_size(path, path.stat().st_size, MAX_TABLE_BYTES)
            header = find_header(path, one_of)
            if header is None and one_of:
                raise DetbenchError(
                    f"{path}: no line has a column such as {one_of[0]} and at least one more column"
                )
            if header is None:
                raise DetbenchError(
                    f"{path}: no line names the columns of a box, such as xmin,ymin,xmax,ymax or "
                    "x,y,width,height"
                )
            _, box_keys = box_columns(header.keys) or ("", [])
            numeric_keys = [*SCORE, *box_keys]
            for key in numeric_keys:
                if header.keys.count(key) > 1:
                    raise DetbenchError(f"{path}, line {header.line + 1}: two columns are {key}")
            numeric = [index for index, key in enumerate(header.keys) if key in numeric_keys]
            frame = _parse(path, header, numeric)
            if not all(frame.dtypes.iloc[index].kind in "if" for index in numeric):
                # Some cells are not plain numbers, so leave all of them as text for `numbers`.
                frame = _parse(path, header, numeric=[])
        except pd.errors.ParserWarning:
            raise DetbenchError(f"{path}: a row has more cells than the header") from None
        except (OSError, ValueError) as error:
            read_text(path, MAX_TABLE_BYTES)  # has better errors for missing or non-UTF-8 files
            raise DetbenchError(f"{path}: {summary_of(error)}") from None
        # Files that were concatenated repeat their header.
        is_header = frame.iloc[:, -1] == frame.columns[-1]
        return cls(frame[~is_header].dropna(how="all"), path, header.line + 2)

    def key(self, keys: Sequence[str]) -> str | None:
        """Return the first of `keys` that the table has, or `None`."""
        return next((key for key in keys if key in self.names), None)

    def column(self, key: str) -> pd.Series:
        return self.frame[self.names[key]]

    def place(self, row: int) -> str:
        """Describe where the row at this position is, for an error message."""
        if self._first_line is None:
            return f"{self.source}: row {row + 1}"
        return f"{self.source}, line {self._first_line + self.frame.index[row]}"

    def refusal(self, row: int, cause: str) -> DetbenchError:
        """Return an error about the row at this position, for the caller to raise."""
        return DetbenchError(f"{self.place(row)}: {cause}")

    def numbers(self, keys: Sequence[str]) -> Floats:
        """Return these columns as float64, with shape (rows, len(keys)) and NaN for an empty cell.

        Thousands marks, Unicode minus signs and percentages are understood. All the columns must
        use the same decimal mark.
        """
        import pandas as pd

        columns = [self.column(key) for key in keys]
        if all(column.dtype.kind in "iuf" for column in columns):
            return np.stack([column.to_numpy(np.float64) for column in columns], 1)
        cells = pd.concat([column.astype("string") for column in columns], ignore_index=True)
        cells = cells.str.replace("[\\s\u00a0\u202f'\u2019]", "", regex=True)
        cells = cells.str.replace("\u2212", "-").replace("", None)
        plain = self._with_decimal_points(cells, keys).str.replace(r"%$", "e-2", regex=True)
        if (is_bad := pd.to_numeric(plain, errors="coerce").isna() & cells.notna()).any():
            raise self._bad_cell(is_bad, keys, "not a number")
        return plain.to_numpy(object, na_value=np.nan).astype(np.float64).reshape(len(keys), -1).T

    def _with_decimal_points(self, cells: pd.Series, keys: Sequence[str]) -> pd.Series:
        """Rewrite numbers with a decimal point and no thousands marks, or refuse ambiguous ones."""
        has_comma = cells.str.contains(",", regex=False, na=False)
        if not has_comma.any():
            return cells
        proves_comma = _proves_decimal_mark(cells, ",", ".")
        uses_point = _proves_decimal_mark(cells, ".", ",").any()
        if proves_comma.any():
            if uses_point:
                raise self._bad_cell(proves_comma, keys, "but others have a decimal point")
            return cells.str.replace(".", "").str.replace(",", ".")
        if uses_point:
            return cells.str.replace(",", "")
        cause = "where the comma could mark decimals or thousands. Save it with decimal points"
        raise self._bad_cell(has_comma, keys, cause)

    def _bad_cell(self, is_bad: pd.Series, keys: Sequence[str], cause: str) -> DetbenchError:
        """Return an error for the first bad cell. `is_bad` covers the columns `keys` end to end."""
        column, row = divmod(int(is_bad.argmax()), len(self.frame))
        value = self.column(keys[column]).iloc[row]
        return self.refusal(row, f"{self.names[keys[column]]} is '{value}', {cause}")


def _proves_decimal_mark(cells: pd.Series, mark: str, other: str) -> pd.Series:
    """Return which cells show that `mark` is the decimal mark, and `other` the thousands mark.

    For a comma, "1,5" and "1.234,567" show it, while "1,234" could be either.
    """
    has_mark = cells.str.contains(mark, regex=False, na=False)
    if not has_mark.any():
        return has_mark
    could_be_thousands = cells.str.fullmatch(_THOUSANDS_PATTERN.format(mark, other), na=False)
    follows_other = cells.str.fullmatch(rf".*\{other}.*\{mark}\d*", na=False)
    return (has_mark & ~could_be_thousands) | follows_other


def _parse(path: Path, header: Header, numeric: Sequence[int]) -> pd.DataFrame:
    """Parse a CSV file with pandas. Columns whose index is not in `numeric` are read as text."""
    import pandas as pd

    # "category" will not do: pandas 3.1 parses such a column as numbers if it can, so 007 is 7.
    dtypes = {index: "str" for index in range(len(header.keys)) if index not in numeric}
    # pandas only warns of a row longer than the header, whose numbers are in the wrong columns.
    with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
        frame: pd.DataFrame = pd.read_csv(
            path,
            sep=header.separator,
            skiprows=header.line,
            dtype=dtypes,
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            index_col=False,
            low_memory=False,
            **exact_floats(),
        )
    return frame
