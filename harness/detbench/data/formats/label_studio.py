"""Label Studio's JSON export: a list of tasks, with shapes in per cent of the image."""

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
from detbench.data.sniffing import ends_of, has_keys

WITH_EXTENT = ("rectangle", "polygon", "ellipse")


class Value(msgspec.Struct, gc=False):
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
    type: str = ""
    id: str | int | None = None
    from_name: str = ""
    value: Value = msgspec.field(default_factory=Value)
    original_width: float = 0
    original_height: float = 0


class Annotation(msgspec.Struct, gc=False):
    result: list[Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class Task(msgspec.Struct, gc=False):
    data: dict[str, Any]
    annotations: list[Annotation] = []


def _read(source: LabelSource) -> Labels:
    tasks = read_json(source.path, list[Task], "Label Studio's JSON export (JSON-MIN is not read)")
    images, notes, disputed = [], [], 0
    for number, task in enumerate(tasks, 1):
        if done := [annotation for annotation in task.annotations if not annotation.was_cancelled]:
            disputed += len(done) > 1
            latest = max(reversed(done), key=lambda a: (a.ground_truth, a.updated_at or ""))
            try:
                images.append(_image(task.data, latest.result))
            except ValueError as error:
                raise DetbenchError(f"{source.path}: task {number}: {error}") from None
    if len(images) < len(tasks):
        notes.append(f"Passed over {counted(len(tasks) - len(images), 'task')} not yet annotated.")
    if disputed:
        some = counted(disputed, "task")
        notes.append(f"In {some} with several annotations, the ground truth or else latest counts.")
    return Labels(images, classes=(), notes=notes)


def _image(data: dict[str, Any], results: Sequence[Result]) -> LabelledImage:
    files = {key: _file_in(value) for key, value in data.items() if isinstance(value, str)}
    keys = [key for key, file in files.items() if file.lower().endswith(IMAGE_SUFFIXES)]
    if not (key := "image" if "image" in files else next(iter(keys), None)):
        raise ValueError("its data names no image")
    fields = {name: value for name, value in data.items() if name != key}
    # A region may be written as several results with one id: its shape, its labels, its text.
    regions: dict[object, list[Result]] = defaultdict(list)
    for position, result in enumerate(results):
        regions[position if result.id is None else (result.id,)].append(result)
    boxes, size = [], (0, 0)
    for first, *others in regions.values():
        region = [first, *others]
        if any(result.type.startswith(("brush", "bitmask")) for result in region):
            raise ValueError("brush masks are not read here. Export as COCO.")
        if shape := next((r for r in region if r.type.startswith(WITH_EXTENT)), None):
            size = round(shape.original_width), round(shape.original_height)
            boxes += [LabelledBox(name, _box_of(shape)) for name in _names_in(region)]
        elif first.type == "choices":
            fields[first.from_name] = " ".join(map(str, first.value.choices))
    return LabelledImage(files[key], boxes, size, fields)


def _file_in(address: str) -> str:
    """The file of an upload, of local storage (`?d=`) or of a URL."""
    parts = urlsplit(address)
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0]


def _names_in(region: Sequence[Result]) -> list[str]:
    values = [result.value for result in region]
    lists = (v.rectanglelabels or v.polygonlabels or v.ellipselabels or v.labels for v in values)
    if not (names := next(filter(None, lists), [])):
        raise ValueError(f"the region {region[0].id} has no label")
    return [name.strip() for name in names]


def _box_of(shape: Result) -> Box:
    value, across, down = shape.value, shape.original_width / 100, shape.original_height / 100
    if not across or not down:
        raise ValueError(f"the region {shape.id} has no original_width and original_height")
    if value.points:
        return shapes.box_around([v for x, y in value.points for v in (x * across, y * down)])
    x, y, degrees = value.x * across, value.y * down, value.rotation or 0
    if shape.type.startswith("ellipse"):
        return shapes.turned_ellipse(x, y, value.radius_x * across, value.radius_y * down, degrees)
    box = x, y, value.width * across, value.height * down
    return shapes.turned_box(box, degrees, about_corner=True)


def _opens(path: Path) -> bool:
    ends = ends_of(path, ".json")
    return has_keys(ends, "annotations", "result") or has_keys(ends, "annotator", "annotation_id")


FORMAT = LabelFormat(name="Label Studio JSON", opens=_opens, read=_read)
