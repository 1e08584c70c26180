"""`detbench report`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from detbench.cli import options
from detbench.cli.console import show


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help=options.RUN_HELP)],
    out: Annotated[
        Path | None, Option(help="Default: report.html in the run, or here for several.")
    ] = None,
    no_photos: options.NoPhotos = False,
) -> None:
    """Write one page that works offline, and its frontier as a picture."""
    from detbench.report.html import write_page
    from detbench.run.folder import open_rows

    rows = [row for written in dict.fromkeys(runs) for row in open_rows(written)]
    whole_run = len(runs) == 1 and len(rows) == len(rows[0].run.rows)
    page = out or (rows[0].run.folder if whole_run else Path()) / "report.html"
    page = page / "report.html" if page.is_dir() or not page.suffix else page
    picture = page.with_name(
        "frontier.png" if page.stem == "report" else f"{page.stem}-frontier.png"
    )
    photos = not no_photos and all(row.run.manifest.config.photos for row in rows)
    write_page(rows, page, picture, photos)
    show(f"Open {page}")
