"""Results as tables: in a notebook, and in CSV files where text stays text."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detbench.core.errors import DetbenchError, summary_of
from detbench.core.files import write_file

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet would run text that starts so. A leading quote is marked too, for the way back.
_FORMULA = r"^(?=\s*[=+\-@]|['\t\r])"


class Tabular:
    """A result that a notebook shows as its `table`."""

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
        name: text[name].astype(str).str.replace(_FORMULA, "'", regex=True) for name in text.columns
    }
    write_file(path, table.assign(**quoted).to_csv(index=False, lineterminator="\n"))


def exact_floats() -> dict[str, Any]:
    """What `pd.read_csv` needs to get the last bit right. From 3.1 it does, and warns of this."""
    import pandas as pd

    is_early = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
    return {"float_precision": "round_trip"} if is_early else {}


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
