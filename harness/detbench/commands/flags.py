"""The flags that several commands share, and helpers for the functions that declare flags.

Each flag is an annotated type, which Typer reads from the signature of a `NAME_command`.
"""

import inspect
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from detbench.commands.arguments import Value, texts

DATA_HELP = "Labels in any common format, or their folder; or coco-val2017 or sample."
RUN_HELP = "A run folder, RUN:3 for its row 3, or RUN:detr-r50,openvino for rows that match both."
Strings = list[str] | None


def split_commas(values: Strings) -> list[str]:
    """Return the distinct values of a repeated flag, so that `a,b` and `c` give a, b and c.

    Empty values and surrounding spaces are dropped, so a flag that was not given yields `[]`.
    """
    return texts(",".join(values or []))


def comma_list(metavar: str, explanation: str) -> Any:
    """Declare a flag that takes values with commas between them, and may be repeated."""
    return Option(metavar=f"{metavar},...", help=explanation, callback=split_commas)


def forward(function: Callable[..., Value], values: Mapping[str, Any], *positional: Any) -> Value:
    """Call `function`, taking each of its keyword-only arguments from `values` by name.

    A command passes its `locals()`, so that it need not list its flags a second time.
    """
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    return function(*positional, **{name: values[name] for name in names})


@contextmanager
def cleaning_up_on_sigterm() -> Iterator[None]:
    """Let SIGTERM unwind the stack as Ctrl-C does, so that open files are finished."""

    def stop(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # The `timeout` command sends the signal twice.
        raise SystemExit(128 + number)  # Shells give this code for a signal.

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


Data = Annotated[str, Argument(metavar="DATASET", help=DATA_HELP)]
Runs = Annotated[list[str], Argument(metavar="RUN...", help=RUN_HELP)]
Split = Annotated[str | None, Option(help="Default: val, else test, else the only one.")]
Images = Annotated[Path | None, Option(help="The folder of images, if it is not found.")]
Classes = Annotated[Strings, comma_list("C", "Score only these classes.")]
ClassMap = Annotated[
    Strings, Option(metavar="GROUP=C,...", help="Let one class stand for several. Repeatable.")
]
Group = Annotated[
    str | None,
    Option(
        metavar="FIELD",
        help="Confidence intervals resample images together if they share this field's value. "
        "Also takes folder, time (blocks of a video) or none.",
    ),
]
MaxDetections = Annotated[
    int | None,
    Option(min=1, help="The cap per image and class. Default: 100, or more for dense scenes."),
]
ReadAs = Annotated[
    Strings,
    comma_list(
        "WORD",
        "How to read a predictions file, such as from-1 (classes count from 1) or corners "
        "(boxes are x1, y1, x2, y2).",
    ),
]
Subset = Annotated[
    bool, Option("--subset", help="The labels cover only some of the predictions' images.")
]
Plugins = Annotated[
    list[Path] | None, Option("--plugin", metavar="FILE", help="A plugin's .py file. Repeatable.")
]
PluginOptions = Annotated[
    Strings,
    Option(
        "--option", metavar="KEY=VALUE", help="For a plugin; KEY=env:NAME for a secret. Repeatable."
    ),
]
Budget = Annotated[
    Strings,
    comma_list(
        "TERM",
        "Limits that the chosen row must meet, such as 'p95<=50ms', 'throughput>=30', 'AP>=35' "
        "(of 100), 'AP[class=person]>=50', 'AP[camera=gate]>=30', 'recall>=0.9' (of 1), "
        "'recall[class=person]>=0.9' or 'licence!=AGPL'. "
        "You can also limit p50, p99, memory, gpu-memory, AP50, APs and precision. "
        "Default: the run's latest budget, which 'none' sets aside.",
    ),
]
By = Annotated[
    Strings,
    comma_list(
        "FIELD",
        "Slice by a field, a column of --metadata, folder, brightness, sharpness or crowding.",
    ),
]
Metadata = Annotated[
    Path | None, Option(metavar="FILE.csv", help="Fields to slice by, with a line for each image.")
]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
NewFolder = Annotated[Path, Option(metavar="DIR", help="An empty or new folder.")]
NoPhotos = Annotated[bool, Option("--no-photos", help="Leave images out of the report.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
