"""Open a run, and select rows from runs. A row is one detector under one setting."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError, counted
from detbench.core.tables import Tabular
from detbench.runs.row import Row
from detbench.runs.row_names import axis_values, labelled
from detbench.runs.store.folder import RunFolder
from detbench.runs.store.manifest import Manifest
from detbench.runs.table import as_table


class Run(Tabular):
    """The rows that were measured on one set of data. A run can be used in place of its path.

    Example:
        >>> run = detbench.open_run("results/latest")
        >>> run.table.sort_values("AP")
        >>> [row.name for row in run.rows if row.status == "failed"]
    """

    def __init__(self, store: RunFolder) -> None:
        self.store = store
        self.rows: list[Row] = labelled([Row.of(stored) for stored in store.rows()])

    def __repr__(self) -> str:
        return f"<Run {str(self.folder)!r}: {counted(len(self.rows), 'row')}>"

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    @property
    def folder(self) -> Path:
        return self.store.path

    @property
    def manifest(self) -> Manifest:
        return self.store.manifest

    @property
    def dataset(self) -> Dataset:
        """The labels that were scored."""
        return self.store.dataset

    @cached_property
    def table(self) -> pd.DataFrame:
        """The columns of results.csv, with accuracy in unrounded fractions."""
        return as_table(self.rows)


Rows: TypeAlias = Run | Row | str | os.PathLike[str] | Iterable["Rows"]
"""Names some rows: a run, a row, `RUN`, `RUN:3`, `RUN:detr-r50,openvino`, or several of those."""


def open_run(folder: Run | str | os.PathLike[str]) -> Run:
    """Open a run folder of any release. Nothing in it is changed, and no code from it is run.

    Args:
        folder: The folder that `run` wrote.

    Example:
        >>> run = detbench.open_run("results/latest")
        >>> run.rows[0].setting.detector
    """
    return Run(RunFolder.open(Path(folder).expanduser()))


def select_rows(source: Rows) -> list[Row]:
    """Return the rows that `source` names, each once. Rows of several runs get their run's name."""
    distinct = {(row.run_folder.resolve(), row.number): row for row in _rows_of(source)}
    if not distinct:
        raise DetbenchError("No run or row was given")
    rows = list(distinct.values())
    return labelled(rows) if len({folder for folder, _ in distinct}) > 1 else rows


def is_whole_run(rows: Sequence[Row]) -> bool:
    """Return whether these are all the rows of one run."""
    folders = {row.run_folder for row in rows}
    return len(folders) == 1 and len(rows) == len(rows[0].manifest.rows)


def _rows_of(source: Rows) -> list[Row]:
    """Return the rows that `source` names, in order and with any duplicates."""
    if isinstance(source, Row):
        return [source]
    if isinstance(source, Run):
        return source.rows
    if isinstance(source, str | os.PathLike):
        return _rows_named(os.fspath(source))
    if not isinstance(source, Iterable):
        raise DetbenchError(f"Expected a run, a row or a path, not {source!r}")
    return [row for part in source for row in _rows_of(part)]


def _rows_named(reference: str) -> list[Row]:
    """Return the rows of `FOLDER`, or those that match every word of `FOLDER:WORD,WORD`."""
    folder = reference
    words = ""
    if ":" in reference and not Path(reference).expanduser().exists():
        # A folder's name and a row's weights may both contain colons.
        colons = [index for index, letter in enumerate(reference) if letter == ":"]
        after_folder = [index for index in colons if Path(reference[:index]).expanduser().is_dir()]
        cut = (after_folder or colons)[-1]
        folder = reference[:cut]
        words = reference[cut + 1 :]
    rows = open_run(folder).rows
    for word in filter(None, words.split(",")):
        rows = [row for row in rows if _matches(row, word)]
        if not rows:
            raise DetbenchError(
                f"{folder}: no row matches {words!r}. Give its number, or its settings."
            )
    return rows


def _matches(row: Row, word: str) -> bool:
    """Return whether a word is a row's number, detector, weights, option or value on an axis."""
    if word.isdecimal():
        return int(word) == row.number
    options = [f"{key}={value}" for key, value in row.setting.options.items()]
    names = row.setting.detector, row.label.detector, row.plan.shown_weights
    return word in (*names, *options, *axis_values(row).values())
