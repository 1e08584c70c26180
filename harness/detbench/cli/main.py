"""The `detbench` command."""

import gc
import sys

import typer

from detbench.cli import catalogue, deciding, plugin, run, scoring, train
from detbench.core.errors import DetbenchError
from detbench.render.terminal import log

BAD_INPUT = 2

app = typer.Typer(
    help="Choose an object detector for your own data and hardware.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(deciding.pick)
app.command()(deciding.compare)
app.command()(deciding.sweep)
app.command()(deciding.report)
app.command()(scoring.evaluate)
app.command()(scoring.inspect)
app.command()(train.train)
app.command("list")(catalogue.list_plugins)
app.command()(catalogue.fetch)
app.add_typer(plugin.app, name="plugin")


def main() -> None:
    """Run the command line. Bad input ends in a message and exit code 2."""
    gc.set_threshold(200_000)  # importing numba alone would otherwise set off hundreds of scans
    try:
        app()
    except DetbenchError as error:
        log(f"Error: {error}")
        sys.exit(BAD_INPUT)
    except OSError as error:
        log(f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}")
        sys.exit(BAD_INPUT)
    finally:
        gc.freeze()  # the last scan before exit frees nothing that matters
