"""The `detbench` command line: it finds the command, and turns errors into exit codes.

Only the module of the command that was asked for is imported, so that `detbench --help` and the
light commands do not wait for the libraries that the others need.
"""

import gc
import io
import sys
import traceback
from importlib import import_module
from typing import Any

from typer import Typer
from typer.core import TyperGroup
from typer.main import get_command

from detbench.commands.exit_codes import BAD_INPUT, CRASHED, FAILED
from detbench.core.errors import DetbenchError, Shortfall
from detbench.core.files import DISK_FULL
from detbench.reports.terminal import log

# What `detbench --help` lists. A command's own help is the docstring of its `NAME_command`.
SUMMARIES = {
    "search": "Find the best setting under a budget, or with none the frontier.",
    "run": "Measure detectors' accuracy and latency under many settings.",
    "pick": "Name the best row under a budget, and its score threshold.",
    "export": "Write the chosen row as a bundle that runs without torch.",
    "predict": "Find objects in images and videos.",
    "compare": "Show what changed between two runs, or check for a regression.",
    "sweep": "Try NMS recipes on a run, and choose a score threshold.",
    "report": "Write a report as one page that works offline.",
    "evaluate": "Score a predictions file against a dataset.",
    "inspect": "Count a dataset's objects and list what looks wrong.",
    "train": "Fine-tune detectors on your own classes, all under one budget.",
    "list": "Show the detectors, runtimes and NMS methods.",
    "fetch": "Download weights or COCO now, for use offline later.",
    "plugin": "Write and check a detector plugin.",
}
# Every other command is in the module of its own name.
_MODULES = {"list": "list_and_fetch", "fetch": "list_and_fetch"}
# This many new objects set off a garbage collection. Set by judgement: with the default threshold,
# Python would collect hundreds of times while numba is imported.
GC_THRESHOLD_OBJECTS = 200_000


def load_command(name: str) -> Any:
    """Import a command's module, and return the Click command that its `NAME_command` declares."""
    module = import_module(f"detbench.commands.{_MODULES.get(name, name)}")
    declaration = getattr(module, f"{name}_command")
    if isinstance(declaration, Typer):  # It has subcommands.
        return get_command(declaration)
    single = Typer(add_completion=False, rich_markup_mode=None)
    single.command(name)(declaration)
    return get_command(single)


class _LazyGroup(TyperGroup):
    """A group of placeholders, which swaps in the real command once one is invoked."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, remaining = super().resolve_command(ctx, args)
        return name, name and load_command(name), remaining


app = Typer(
    cls=_LazyGroup,
    help="Choose an object detector for your own data and hardware.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name, _summary in SUMMARIES.items():
    app.command(_name, help=_summary)(lambda: None)


def main() -> None:
    """Run the command line. Bad input ends in a message and exit code 2, and a crash in 4."""
    gc.set_threshold(GC_THRESHOLD_OBJECTS)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Escape the characters that the terminal's encoding lacks, and do not crash on them.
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
    except SystemExit as system_exit:
        # Typer exits with 1 on a closed pipe, which would read as a verdict.
        sys.exit(CRASHED if isinstance(system_exit.__context__, OSError) else system_exit.code)
    except Exception:
        traceback.print_exc()
        sys.exit(CRASHED)
    finally:
        # Skip the last garbage collection before exit, which frees nothing that matters. Triton is
        # the exception, because it would print a list of everything that was not freed.
        if "triton" not in sys.modules:
            gc.freeze()
