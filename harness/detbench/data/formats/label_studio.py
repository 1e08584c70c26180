"""Read Label Studio's JSON export, whose coordinates are percentages of the image's size.

The export is a list of tasks, one per image. A task has an annotation from each person who worked
on it, and an annotation has a list of results, which are shapes, labels or choices.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import msgspec

from detbench.core.errors import DetbenchError, counted
from detbench.core.images import IMAGE_SUFFIXES
from detbench.data import shapes
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.records import Box, read_json
from detbench.data.sniffing import has_keys, peek

SHAPES_WITH_AREA = ("rectangle", "polygon", "ellipse")


class Value(msgspec.Struct, gc=False):
    """The content of a result. Which fields are set depends on the result's type."""

    x: float = 0
    y: float = 0
    width: float = 0
    height: float = 0
    rotation: float | None = 0
    radius_x: float = msgspec.field(default=0, name="radiusX")
    radius_y: float = msgspec.field(default=0, name="radiusY")
    points: list[tuple[float, float]] = []
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    ellipselabels: list[str] = []
    labels: list[str] = []
    choices: list[Any] = []


class Result(msgspec.Struct, gc=False):
    """One shape, label or choice in an annotation."""

    type: str = ""
    id: str | int | None = None
    from_name: str = ""
    value: Value = msgspec.field(default_factory=Value)
    original_width: float = 0
    original_height: float = 0


class Annotation(msgspec.Struct, gc=False):
    """One person's work on a task."""

    result: list[Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class Task(msgspec.Struct, gc=False):
    """One image, with its annotations. `data` holds the image's address and any metadata."""

    data: dict[str, Any]
    annotations: list[Annotation] = []


def _read(source: LabelSource) -> Labels:
    """Read each annotated task, using its ground-truth annotation or else its latest one."""
    tasks = read_json(source.path, list[Task], "Label Studio's JSON export (JSON-MIN is not read)")
    images = []
    notes = []
    with_several = 0
    for number, task in enumerate(tasks, 1):
        if done := [annotation for annotation in task.annotations if not annotation.was_cancelled]:
            with_several += len(done) > 1
            # The list is reversed so that the last annotation wins a tie.
            chosen = max(reversed(done), key=lambda a: (a.ground_truth, a.updated_at or ""))
            try:
                images.append(_image(task.data, chosen.result))
            except ValueError as error:
                raise DetbenchError(f"{source.path}: task {number}: {error}") from None
    if len(images) < len(tasks):
        notes.append(f"Passed over {counted(len(tasks) - len(images), 'task')} not yet annotated.")
    if with_several:
        count = counted(with_several, "task")
        notes.append(
            f"In {count} with several annotations, the ground truth or else latest counts."
        )
    # Label Studio's classes come from a fixed list, so similar names must not be merged.
    return Labels(images, classes=(), notes=notes)


def _image(data: dict[str, Any], results: Sequence[Result]) -> LabelledImage:
    """Read one task. Its other data and its image-level choices become the image's metadata."""
    files = {key: _file_in(value) for key, value in data.items() if isinstance(value, str)}
    image_keys = [key for key, file in files.items() if file.lower().endswith(IMAGE_SUFFIXES)]
    key = "image" if "image" in files else next(iter(image_keys), None)
    if not key:
        raise ValueError("its data names no image")
    fields = {name: value for name, value in data.items() if name != key}
    # A region may be written as several results with one id: its shape, its labels, its text.
    regions: dict[object, list[Result]] = defaultdict(list)
    for position, result in enumerate(results):
        regions[position if result.id is None else (result.id,)].append(result)
    boxes = []
    size = 0, 0
    for region in regions.values():
        first = region[0]
        if any(result.type.startswith(("brush", "bitmask")) for result in region):
            raise ValueError("brush masks are not read here. Export as COCO.")
        if shape := next((r for r in region if r.type.startswith(SHAPES_WITH_AREA)), None):
            size = round(shape.original_width), round(shape.original_height)
            boxes += [LabelledBox(name, _box_of(shape)) for name in _names_in(region)]
        elif first.type == "choices":
            fields[first.from_name] = " ".join(map(str, first.value.choices))
    return LabelledImage(files[key], boxes, size, fields)


def _file_in(address: str) -> str:
    """Return the file path in the address of an upload, of local storage (`?d=`) or of a URL."""
    parts = urlsplit(address)
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0]


def _names_in(region: Sequence[Result]) -> list[str]:
    """Return the class names of a region, from the first of its results that has any."""
    for result in region:
        value = result.value
        names = value.rectanglelabels or value.polygonlabels or value.ellipselabels or value.labels
        if names:
            return [name.strip() for name in names]
    raise ValueError(f"the region {region[0].id} has no label")


def _box_of(shape: Result) -> Box:
    """Return the axis-aligned xywh box, in pixels, of a polygon, an ellipse or a rectangle."""
    value = shape.value
    scale_x, scale_y = shape.original_width / 100, shape.original_height / 100  # pixels per percent
    if not scale_x or not scale_y:
        raise ValueError(f"the region {shape.id} has no original_width and original_height")
    if value.points:
        return shapes.box_around([v for x, y in value.points for v in (x * scale_x, y * scale_y)])
    x, y = value.x * scale_x, value.y * scale_y
    degrees = value.rotation or 0
    if shape.type.startswith("ellipse"):
        return shapes.box_of_ellipse(
            x, y, value.radius_x * scale_x, value.radius_y * scale_y, degrees
        )
    box = x, y, value.width * scale_x, value.height * scale_y
    return shapes.box_of_rotated(box, degrees, about_corner=True)


def _opens(path: Path) -> bool:
    content = peek(path, ".json")
    # The second test finds JSON-MIN, so that `_read` can say that it is the wrong export.
    return has_keys(content, "annotations", "result") or has_keys(
        content, "annotator", "annotation_id"
    )


FORMAT = LabelFormat(name="Label Studio JSON", opens=_opens, read=_read)
