"""`detbench inspect`"""

from dataclasses import astuple
from typing import Annotated

from typer import Option

from detbench.cli import options
from detbench.cli.console import show, show_json, show_table
from detbench.core.errors import some_of


def inspect(
    data: options.Data,
    split: options.Split = None,
    images: options.Images = None,
    max_detections: Annotated[int, Option(min=1, help="The cap per photo and class.")] = 100,
    as_json: options.Json = False,
) -> None:
    """Count a dataset's objects and list what looks wrong."""
    from detbench.datasets.inspection import inspect_dataset
    from detbench.datasets.loading import load_dataset

    found = inspect_dataset(load_dataset(data, split=split, images=images), max_detections)
    if as_json:
        show_json(found)
        return
    title = f"{found.name} {found.split}".rstrip()
    show(
        f"{title}: {found.photos:,} photos, {found.objects:,} objects, {len(found.classes)} classes"
    )
    show()
    headers = ["class", "objects", "photos", "small", "medium", "large", "crowd or difficult"]
    show_table(headers, map(astuple, sorted(found.classes, key=lambda each: -each.objects)))
    show()
    for kind, cases in found.findings.items():
        examples = f" ({some_of(list(dict.fromkeys(cases)), 2)})" if cases else ""
        show(f"{kind.capitalize()}: {len(cases)}{examples}", indent="  ")
    if found.anchors:
        anchors = ", ".join(f"{width:.0f}x{height:.0f}" for width, height in found.anchors)
        show(f"Anchors (mean shape IoU {found.anchor_fit:.2f}): {anchors}", indent="  ")
