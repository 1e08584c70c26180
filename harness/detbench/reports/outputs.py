"""The files in a run folder that are for people and spreadsheets. Nothing reads them back."""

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

REST_FACTOR = 10  # so that rewriting the table takes a tenth of a long run at most


class LiveTables:
    """Keeps the CSV files current while a run goes on."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._due = folder, 0.0

    def update(self, scored: Sequence[StoredRow] = ()) -> None:
        for row in scored:
            if row.outcome().completed_repeats:
                write_csv(row.path / "timings.csv", row.calls())
        if (started := time.monotonic()) >= self._due:
            write_results(Run(self._folder))
            self._due = started + REST_FACTOR * (time.monotonic() - started)


def write_all(run: Run) -> None:
    write_results(run)
    write_per_class(run)
    write_reports(run)


def write_results(run: Run) -> None:
    write_csv(run.folder / "results.csv", run.table)


def write_per_class(run: Run) -> None:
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
    """results.md, and slices.csv if there are any."""
    write_file(run.folder / "results.md", to_markdown(markdown_blocks(run)))
    if found := stored_slices(run.rows):
        write_csv(run.folder / "slices.csv", found.table)


def write_reports(run: Run) -> None:
    """Those tables, the page and its picture."""
    write_tables(run)
    page, picture = run.folder / "report.html", run.folder / "frontier.png"
    write_page(run.rows, page, picture, run.store.shows_images())
