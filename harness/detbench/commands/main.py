"""The `detbench` command."""

import gc
import io
import sys
import traceback

import typer

from detbench.commands import (
    flags_catalogue as catalogue,
    flags_deciding as deciding,
    flags_plugin as plugin,
    flags_run as run,
    flags_scoring as scoring,
    flags_shipping as shipping,
    flags_train as train,
)
from detbench.commands.exit_codes import BAD_INPUT, CRASHED, FAILED
from detbench.core.errors import DetbenchError, Shortfall
from detbench.core.files import DISK_FULL
from detbench.reports.terminal import log

app = typer.Typer(
    help="Choose an object detector for your own data and hardware.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=run.MeasuringCommand)(run.search)
app.command(cls=run.MeasuringCommand)(run.run)
app.command()(deciding.pick)
app.command()(shipping.export)
app.command()(shipping.predict)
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
    """Run the command line. Bad input ends in a message and exit code 2, and a crash in 4."""
    gc.set_threshold(200_000)  # importing numba alone would otherwise set off hundreds of scans
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # whose encoding may lack some letters
            stream.reconfigure(errors="backslashreplace")
    try:
        app()
    except DetbenchError as error:
        log(f"Error: {error}")
        sys.exit(FAILED if isinstance(error, Shortfall) else BAD_INPUT)
    except OSError as error:
        # A copy that fills the disk names its source first, and its target second.
        file = (error.errno in DISK_FULL and error.filename2) or error.filename
        log(f"Error: {file}: {error.strerror}" if file else f"Error: {error}")
        sys.exit(BAD_INPUT)
    except MemoryError:
        log("Error: ran out of memory")
        sys.exit(CRASHED)
    except SystemExit as ending:  # typer gives 1 for a closed pipe
        sys.exit(CRASHED if isinstance(ending.__context__, OSError) else ending.code)
    except Exception:
        traceback.print_exc()
        sys.exit(CRASHED)
    finally:
        if "triton" not in sys.modules:  # which would list all that is not freed
            gc.freeze()  # the last scan before exit frees nothing that matters
