"""Write the files in a run folder that are for people and spreadsheets.

detbench never reads these files back, so each can be rebuilt from the stored results.
"""

import time
from collections.abc import Sequence

import pandas as pd

from detbench.core.files import write_file
from detbench.core.tables import write_csv
from detbench.decide.nms_sweep import Sweep
from detbench.decide.slice_ranking import stored_slices
from detbench.reports.blocks import to_markdown
from detbench.reports.page_builder import write_page
from detbench.reports.run_summary import markdown_blocks
from detbench.runs.run import Run
from detbench.runs.store.folder import RunFolder
from detbench.runs.store.stored_row import StoredRow

# Set by judgement: rewriting results.csv takes at most a tenth of a run's time.
REWRITE_PAUSE_FACTOR = 10


class LiveTables:
    """Keeps the CSV files current while a run goes on."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._next_write_at = 0.0

    def update(self, scored: Sequence[StoredRow] = ()) -> None:
        """Write the timings.csv of each newly scored row, and results.csv if that is due."""
        for row in scored:
            if row.outcome().completed_repeats:
                write_csv(row.path / "timings.csv", row.calls())
        if (started := time.monotonic()) >= self._next_write_at:
            _write_results(Run(self._folder))
            self._next_write_at = started + REWRITE_PAUSE_FACTOR * (time.monotonic() - started)


def write_all(run: Run) -> None:
    """Write all of a finished run's tables and reports."""
    _write_results(run)
    _write_per_class(run)
    write_reports(run)


def _write_results(run: Run) -> None:
    write_csv(run.folder / "results.csv", run.table)


def _write_per_class(run: Run) -> None:
    """Write per_class.csv, with a line for each scored row and each class that has objects."""
    tables = []
    for row in run.rows:
        if row.is_scored:
            table = row.evaluate().per_class.query("objects > 0")
            table.insert(0, "detector", row.setting.detector)
            table.insert(0, "row", row.number)
            tables.append(table)
    if tables:
        write_csv(run.folder / "per_class.csv", pd.concat(tables))


def write_sweep(sweep: Sweep) -> None:
    write_csv(sweep.row.stored.path / "sweep.csv", sweep.table)


def write_tables(run: Run) -> None:
    """Write results.md, and slices.csv if the run has slices."""
    write_file(run.folder / "results.md", to_markdown(markdown_blocks(run)))
    if slices := stored_slices(run.rows):
        write_csv(run.folder / "slices.csv", slices.table)


def write_reports(run: Run) -> None:
    """Write results.md, slices.csv, report.html and frontier.png."""
    write_tables(run)
    page = run.folder / "report.html"
    picture = run.folder / "frontier.png"
    write_page(run.rows, page, picture, run.store.shows_images())
