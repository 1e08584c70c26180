"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from detbench.core.errors import DetbenchError

Value = TypeVar("Value")

DATA_HELP = "COCO JSON, YOLO data.yaml or VOC folder; or coco-val2017 or sample."
Data = Annotated[str, Argument(metavar="DATASET", help=DATA_HELP)]
RUN_HELP = "A run folder, or some of its rows: RUN:3 or RUN:detr-r50,openvino."
Rows = Annotated[str, Argument(metavar="RUN", help=RUN_HELP)]
Split = Annotated[str | None, Option(help="Default: val, else test, else the only one.")]
Images = Annotated[Path | None, Option(help="The folder of photos, if it is not found.")]
Classes = Annotated[list[str] | None, Option(metavar="C,...", help="Score only these classes.")]
ClassRules = Annotated[
    list[str] | None,
    Option("--map", metavar="GROUP=C,...", help="Let one class stand for several. Repeatable."),
]
Plugins = Annotated[
    list[Path] | None, Option("--plugin", metavar="FILE", help="A plugin's .py file. Repeatable.")
]
NoPhotos = Annotated[bool, Option("--no-photos", help="Leave photos out of the report.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def many(metavar: str, explanation: str = "") -> Any:
    """An option that takes commas and may be repeated."""
    return Option(metavar=f"{metavar},...", help=explanation)


def listed(values: list[str] | None, kind: Callable[[str], Value], flag: str) -> list[Value]:
    """The items of an option that takes commas and may be repeated."""
    items = [item.strip() for value in values or [] for item in value.split(",") if item.strip()]
    try:
        return list(dict.fromkeys(kind(item) for item in items))
    except ValueError:
        raise DetbenchError(f"{flag} takes numbers with commas between, not {items}") from None
