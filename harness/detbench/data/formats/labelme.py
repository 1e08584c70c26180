"""Read LabelMe labels: a JSON file of shapes for each image, in pixels."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from detbench.core.errors import DetbenchError, counted
from detbench.data.image_files import list_files
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.records import read_json
from detbench.data.shapes import box_around
from detbench.data.sniffing import has_keys, has_scores, peek, peek_folder

WITHOUT_AREA = ("point", "points", "line", "linestrip")
# LabelMe's examples and converters reserve these two labels, which are not classes.
IGNORED_REGION = "__ignore__"
BACKGROUND = "_background_"


class Shape(msgspec.Struct, gc=False):
    """One drawn shape. Without a `shape_type`, it is a polygon."""

    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | None = None
    difficult: bool | None = None


class File(msgspec.Struct, gc=False, rename="camel"):
    """The content of one image's JSON file."""

    shapes: list[Shape]
    image_path: str | None = None
    image_width: int | None = None
    image_height: int | None = None
    flags: dict[str, Any] | None = None


def _read(source: LabelSource) -> Labels:
    """Read every LabelMe file below a folder. Other JSON files are skipped with a note."""
    images = []
    other_files = []
    without_area = 0
    label_counts = Counter[str]()
    for file in list_files(source.path, (".json",)):
        try:
            content = read_json(file, File, "a LabelMe file")
        except DetbenchError:
            if has_keys(peek(Path(file), ".json"), "shapes"):
                raise
            other_files.append(Path(file).name)
            continue
        with_area = [shape for shape in content.shapes if shape.shape_type not in WITHOUT_AREA]
        without_area += len(content.shapes) - len(with_area)
        label_counts.update(shape.label.strip() for shape in with_area)
        size = content.image_width or 0, content.image_height or 0
        boxes = _boxes(with_area, file)
        images.append(
            LabelledImage(content.image_path or "", boxes, size, content.flags or {}, file)
        )
    notes = [f"Passed over {name}, which is not a LabelMe file." for name in other_files[:3]]
    if without_area:
        notes.append(f"Passed over {counted(without_area, 'shape')} without area, such as points.")
    if count := label_counts[IGNORED_REGION]:
        notes.append(f"False alarms are excused in {counted(count, f'`{IGNORED_REGION}` region')}.")
    if count := label_counts[BACKGROUND]:
        notes.append(f"Passed over {counted(count, f'`{BACKGROUND}` shape')}.")
    return Labels(images, notes=notes)


def _boxes(shapes: list[Shape], file: str) -> list[LabelledBox]:
    """Return a box for each object. Polygons that share a label and a group are one object."""
    objects: dict[object, tuple[Shape, list[float]]] = {}
    for number, shape in enumerate(shapes, 1):
        if len(shape.points) < 2 or not shape.label.strip():
            raise DetbenchError(f"{file}: shape {number} needs a label and two points or more")
        coordinates = [value for point in shape.points for value in point]
        if shape.shape_type == "circle":
            x, y = shape.points[0]  # the centre; the second point is on the circle
            radius = math.dist(*shape.points[:2])
            coordinates = [x - radius, y - radius, x + radius, y + radius]
        is_part = shape.group_id is not None and shape.shape_type in ("polygon", None)
        is_part &= shape.label.strip() != IGNORED_REGION
        key = (shape.label, shape.group_id) if is_part else number
        objects.setdefault(key, (shape, []))[1].extend(coordinates)
    boxes = []
    for shape, coordinates in objects.values():
        label = shape.label.strip()
        box = box_around(coordinates)
        if label == IGNORED_REGION:
            boxes.append(LabelledBox(None, box))
        elif label != BACKGROUND:
            boxes.append(LabelledBox(label, box, difficult=bool(shape.difficult)))
    return boxes


def _opens(path: Path) -> bool:
    return any(has_keys(content, "shapes") for content in peek_folder(path, ".json"))


FORMAT = LabelFormat(name="LabelMe", opens=_opens, read=_read, is_scored=has_scores)
