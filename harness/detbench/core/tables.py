"""Show results as tables in a notebook, and write and read them as CSV without changing values."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detbench.core.errors import DetbenchError, summary_of
from detbench.core.files import write_file

if TYPE_CHECKING:
    import pandas as pd

# Matches the start of text that a spreadsheet would run as a formula. Text that starts with a quote
# matches too, so that `read_csv` can always remove exactly one.
_NEEDS_QUOTE = r"^(?=\s*[=+\-@]|['\t\r])"


class Tabular:
    """A base class for results that a notebook displays as their `table`."""

    __slots__ = ()

    @property
    def table(self) -> pd.DataFrame:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return self.table.to_html(index=False, na_rep="", max_rows=200)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table, with a quote before any text that a spreadsheet would take for a formula."""
    text = table.select_dtypes(exclude=["number", "bool"])
    quoted = {
        name: text[name].astype(str).str.replace(_NEEDS_QUOTE, "'", regex=True)
        for name in text.columns
    }
    write_file(path, table.assign(**quoted).to_csv(index=False, lineterminator="\n"))


def exact_floats() -> dict[str, Any]:
    """Return the options that make `pd.read_csv` parse floats exactly.

    From version 3.1, pandas is exact by default and warns if it is given the option.
    """
    import pandas as pd

    is_before_3_1 = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
    return {"float_precision": "round_trip"} if is_before_3_1 else {}


def read_csv(path: Path, text_columns: Collection[str], required: Collection[str]) -> pd.DataFrame:
    """Read what `write_csv` wrote. An empty cell is "" in `text_columns`, and NaN elsewhere."""
    import pandas as pd

    try:
        table: pd.DataFrame = pd.read_csv(
            path,
            dtype=dict.fromkeys(text_columns, str),
            keep_default_na=False,
            na_values=[""],
            index_col=False,
            **exact_floats(),
        ).dropna(how="all")
    except OSError as error:
        raise DetbenchError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise DetbenchError(f"{path}: {summary_of(error)}") from None
    if absent := [name for name in required if name not in table]:
        raise DetbenchError(f"{path}: has no column {absent[0]}")
    text = [name for name in text_columns if name in table]
    return table.assign(**{name: table[name].fillna("").str.removeprefix("'") for name in text})
