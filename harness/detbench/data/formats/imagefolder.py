"""Read the `metadata.jsonl` of a Hugging Face imagefolder dataset.

Each line describes one image. Its `objects` hold xywh boxes in pixels and their classes, either as
parallel lists or as one record per object.
"""

from contextlib import suppress
from typing import Any

import msgspec

from detbench.core.errors import DetbenchError
from detbench.core.files import MAX_JSON_BYTES, read_bytes
from detbench.data.formats.class_lists import classes_beside
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.records import Box
from detbench.data.sniffing import has_keys, has_scores, peek

CLASS_KEYS = ("categories", "category", "category_id", "labels", "label")


def _read(source: LabelSource) -> Labels:
    """Read the file. If all its classes are numbers, their names come from a nearby class list."""
    images = []
    for number, line in enumerate(read_bytes(source.path, MAX_JSON_BYTES).splitlines(), 1):
        if line.strip():
            try:
                images.append(_image(msgspec.json.decode(line, type=dict[str, Any])))
            except (ValueError, RecursionError) as error:
                raise DetbenchError(f"{source.path}, line {number}: {error}") from None
    used = {box.label for image in images for box in image.boxes}
    if not all(isinstance(label, int) for label in used):
        return Labels(images)
    return Labels(images, classes_beside(source.path.parent))


def _image(entry: dict[str, Any]) -> LabelledImage:
    """Read one line's record. Its keys other than `objects` become the image's metadata."""
    file = entry.get("file_name")
    objects = entry.pop("objects", None) or []
    if not isinstance(file, str):
        raise ValueError("it has no file_name")
    if isinstance(objects, list):  # a record per object
        rows = msgspec.convert(objects, list[dict[str, Any]])
        objects = {key: [row.get(key) for row in rows] for key in (rows[0] if rows else ())}
    columns = msgspec.convert(objects, dict[str, Any])
    boxes = msgspec.convert(columns.get("bbox", []), list[Box], strict=False)
    raw_labels: Any = next((columns[key] for key in CLASS_KEYS if key in columns), [])
    labels = msgspec.convert(raw_labels, list[int | float | str])
    if len(boxes) != len(labels) or (columns and "bbox" not in columns):
        raise ValueError("`objects` needs the lists `bbox` and `categories`, of one length")
    crowds = columns.get("iscrowd") or [False] * len(boxes)
    size = 0, 0
    with suppress(ValueError):
        size = msgspec.convert([entry.get("width"), entry.get("height")], tuple[int, int])
    found = [
        LabelledBox(_name_or_number(label), box, bool(crowd))
        for label, box, crowd in zip(labels, boxes, crowds, strict=True)
    ]
    return LabelledImage(file, found, size, entry)


def _name_or_number(label: float | str) -> int | str:
    """Return a class as an integer if it is a number or digits, and otherwise as a trimmed name."""
    is_name = isinstance(label, str) and not label.isdecimal()
    return str(label).strip() if is_name else int(label)


FORMAT = LabelFormat(
    name="Hugging Face imagefolder",
    opens=lambda path: has_keys(peek(path, ".jsonl"), "file_name", "objects"),
    read=_read,
    is_scored=has_scores,
)
