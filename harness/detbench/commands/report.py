"""`detbench report`: write the HTML page for some runs, and a chart of accuracy against latency."""

from pathlib import Path
from typing import Annotated

from typer import Option

from detbench.commands import flags
from detbench.commands.arguments import PathLike, Texts, texts
from detbench.commands.functions.results import slices
from detbench.data.slicing import sliced
from detbench.reports import outputs
from detbench.reports.page_builder import write_page
from detbench.reports.slices import slice_blocks
from detbench.reports.terminal import show_blocks
from detbench.runs.run import Rows, is_whole_run, open_run, select_rows
from detbench.runs.store.folder import RunFolder


def report(
    *runs: Rows,
    out: PathLike | None = None,
    no_photos: bool = False,
    by: Texts = None,
    metadata: PathLike | None = None,
) -> Path:
    """Write one page that works offline, and a picture of its Pareto frontier beside it.

    Args:
        *runs: Runs or rows on the same data.
        out: A file or folder. Default: report.html in the run, or here for anything else.
        no_photos: Keep images out. For a run's own page, every later report does so too.
        by: Fields to slice by, as in `run`. The runs keep these slices, also in their slices.csv.
        metadata: A CSV file with a line per image.

    Returns:
        The page's path.

    Example:
        >>> detbench.report("baseline", "results/latest", out="both.html")
    """
    rows = select_rows(runs)
    folders = {row.run_folder for row in rows}
    if by or metadata:
        for run in map(open_run, folders):
            run.store.save_slices(sliced(run.dataset, texts(by), metadata))
            outputs.write_tables(open_run(run))
        # Open the rows again, so that they see the new slices.
        reopened = {folder: open_run(folder).rows for folder in folders}
        rows = select_rows([reopened[row.run_folder][row.number - 1] for row in rows])

    default_folder = rows[0].run_folder if is_whole_run(rows) else Path()
    page = Path(out).expanduser() if out else default_folder
    if page.is_dir() or not page.suffix:
        page /= "report.html"
    picture = "frontier.png" if page.stem == "report" else f"{page.stem}-frontier.png"
    stores = [RunFolder.open(folder) for folder in folders]
    with_images = not no_photos and all(store.shows_images() for store in stores)
    write_page(rows, page, page.with_name(picture), with_images)
    for store in stores:
        if no_photos and page.resolve() == (store.path / "report.html").resolve():
            store.forbid_images()
    return page


def report_command(
    runs: flags.Runs,
    out: Annotated[
        Path | None, Option(help="Default: report.html in the run, or here for several.")
    ] = None,
    no_photos: flags.NoPhotos = False,
    by: flags.By = None,
    metadata: flags.Metadata = None,
) -> None:
    """Write one page that works offline, and its frontier as a picture."""
    page = flags.forward(report, locals(), runs)
    blocks = slice_blocks(slices(runs)) if by or metadata else []
    show_blocks([*blocks, f"Open {page}"])
