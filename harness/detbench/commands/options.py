"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

DATA_HELP = "Labels in any common format, or their folder; or coco-val2017 or sample."
RUN_HELP = "A run folder, or some of its rows: RUN:3 or RUN:detr-r50,openvino."

Texts = list[str] | None
Data = Annotated[str, Argument(metavar="DATASET", help=DATA_HELP)]
Runs = Annotated[list[str], Argument(metavar="RUN...", help=RUN_HELP)]
Split = Annotated[str | None, Option(help="Default: val, else test, else the only one.")]
Images = Annotated[Path | None, Option(help="The folder of images, if it is not found.")]
Classes = Annotated[Texts, Option(metavar="C,...", help="Score only these classes.")]
ClassRules = Annotated[
    Texts,
    Option("--map", metavar="GROUP=C,...", help="Let one class stand for several. Repeatable."),
]
Group = Annotated[
    str | None,
    Option(
        metavar="FIELD", help="What images that are not independent share; folder, time or none."
    ),
]
MaxDetections = Annotated[
    int | None,
    Option(min=1, help="The cap per image and class. Default: 100, or more for dense scenes."),
]
ReadAs = Annotated[
    Texts,
    Option(
        metavar="WORD,...",
        help="What a predictions file's numbers mean, such as from-1 or corners.",
    ),
]
Subset = Annotated[
    bool, Option("--subset", help="The labels cover only some of the predictions' images.")
]
Plugins = Annotated[
    list[Path] | None, Option("--plugin", metavar="FILE", help="A plugin's .py file. Repeatable.")
]
PluginOptions = Annotated[
    Texts,
    Option(
        "--option", metavar="KEY=VALUE", help="For a plugin; KEY=env:NAME for a secret. Repeatable."
    ),
]
Budget = Annotated[
    Texts,
    Option(
        metavar="TERM,...",
        help="'p95<=50ms', p50, p99, memory, gpu-memory, 'throughput>=30', 'AP>=35', "
        "AP50, APs, 'AP[class=person]>=50', 'AP[camera=gate]>=30', "
        "'recall>=0.9', 'recall[class=person]>=0.9', precision, 'licence!=AGPL'. "
        "Default: the run's latest budget, which 'none' sets aside.",
    ),
]
By = Annotated[
    Texts,
    Option(
        metavar="FIELD,...",
        help="Slice by a field, a column of --metadata, folder, brightness, sharpness or crowding.",
    ),
]
Metadata = Annotated[Path | None, Option(metavar="FILE.csv", help="A line for each image.")]
NoPhotos = Annotated[bool, Option("--no-photos", help="Leave images out of the report.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def many(metavar: str, explanation: str = "") -> Any:
    """An option that takes commas and may be repeated."""
    return Option(metavar=f"{metavar},...", help=explanation)


def joined(values: Texts) -> str:
    """All that was given for a `many` option, as one text with commas."""
    return ",".join(values or [])
