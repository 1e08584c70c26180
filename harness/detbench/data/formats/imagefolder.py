"""Hugging Face's `metadata.jsonl`: a line per image, whose `objects` are parallel lists."""

from contextlib import suppress
from typing import Any

import msgspec

from detbench.core.errors import DetbenchError
from detbench.core.files import MAX_JSON_BYTES, read_bytes
from detbench.data.formats.class_lists import classes_beside
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.records import Box
from detbench.data.sniffing import ends_of, has_keys, has_scores

CLASS_KEYS = ("categories", "category", "category_id", "labels", "label")


def _read(source: LabelSource) -> Labels:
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
    file, objects = entry.get("file_name"), entry.pop("objects", None) or []
    if not isinstance(file, str):
        raise ValueError("it has no file_name")
    if isinstance(objects, list):  # a record per object
        rows = msgspec.convert(objects, list[dict[str, Any]])
        objects = {key: [row.get(key) for row in rows] for key in (rows[0] if rows else ())}
    columns = msgspec.convert(objects, dict[str, Any])
    boxes = msgspec.convert(columns.get("bbox", []), list[Box], strict=False)
    written: Any = next((columns[key] for key in CLASS_KEYS if key in columns), [])
    labels = msgspec.convert(written, list[int | float | str])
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
    is_name = isinstance(label, str) and not label.isdecimal()
    return str(label).strip() if is_name else int(label)


FORMAT = LabelFormat(
    name="Hugging Face imagefolder",
    opens=lambda path: has_keys(ends_of(path, ".jsonl"), "file_name", "objects"),
    read=_read,
    is_scored=has_scores,
)
