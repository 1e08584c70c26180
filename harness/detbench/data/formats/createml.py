"""CreateML: a JSON list of images whose boxes are a centre and a size, in pixels."""

from pathlib import Path

import msgspec

from detbench.core.errors import DetbenchError
from detbench.data.image_files import list_files
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.records import read_json
from detbench.data.shapes import box_of_centre
from detbench.data.sniffing import ends_of, first_files, has_keys, has_scores


class Coordinates(msgspec.Struct, gc=False):
    x: float
    y: float
    width: float
    height: float


class Annotation(msgspec.Struct, gc=False):
    label: str | int
    coordinates: Coordinates


class Entry(msgspec.Struct, gc=False):
    """Apple has used both spellings of each key."""

    image: str = ""
    imagefilename: str = ""
    annotations: list[Annotation] = []
    annotation: list[Annotation] = []


def _read(source: LabelSource) -> Labels:
    files = [str(source.path)] if source.path.is_file() else list_files(source.path, (".json",))
    images = []
    for file in files:
        for number, entry in enumerate(read_json(file, list[Entry], "a CreateML list"), 1):
            if not (name := entry.image or entry.imagefilename):
                raise DetbenchError(f"{file}: entry {number} names no image")
            boxes = [
                LabelledBox(
                    str(given.label).strip(),
                    box_of_centre(*msgspec.structs.astuple(given.coordinates)),
                )
                for given in entry.annotations or entry.annotation
            ]
            images.append(LabelledImage(name, boxes))
    return Labels(images)


def _is_createml(ends: bytes) -> bool:
    return has_keys(ends, "coordinates", "label", "x")


def _opens(path: Path) -> bool:
    """One file; or a folder with a file per image, as labelImg saves."""
    of_one_image = [ends for _, ends in first_files(path, ".json") if ends.count(b'"image"') == 1]
    if len(of_one_image) > 1:
        return any(map(_is_createml, of_one_image))
    return _is_createml(ends_of(path, ".json"))


FORMAT = LabelFormat(name="CreateML", opens=_opens, read=_read, is_scored=has_scores)
