"""Read CreateML labels: a JSON list of images, whose boxes are a centre and a size in pixels."""

from pathlib import Path

import msgspec

from detbench.core.errors import DetbenchError
from detbench.data.image_files import list_files
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.records import read_json
from detbench.data.shapes import box_of_centre
from detbench.data.sniffing import has_keys, has_scores, peek, peek_folder


class Coordinates(msgspec.Struct, gc=False):
    """A box in pixels, whose `x` and `y` are its centre."""

    x: float
    y: float
    width: float
    height: float


class Annotation(msgspec.Struct, gc=False):
    """One labelled object."""

    label: str | int
    coordinates: Coordinates


class Entry(msgspec.Struct, gc=False):
    """One image and its objects. Apple has used both spellings of each key."""

    image: str = ""
    imagefilename: str = ""
    annotations: list[Annotation] = []
    annotation: list[Annotation] = []


def _read(source: LabelSource) -> Labels:
    """Read one JSON file, or every JSON file below a folder."""
    files = [str(source.path)] if source.path.is_file() else list_files(source.path, (".json",))
    images = []
    for file in files:
        for number, entry in enumerate(read_json(file, list[Entry], "a CreateML list"), 1):
            if not (name := entry.image or entry.imagefilename):
                raise DetbenchError(f"{file}: entry {number} names no image")
            boxes = [
                LabelledBox(
                    str(annotation.label).strip(),
                    box_of_centre(*msgspec.structs.astuple(annotation.coordinates)),
                )
                for annotation in entry.annotations or entry.annotation
            ]
            images.append(LabelledImage(name, boxes))
    return Labels(images)


def _is_createml(content: bytes) -> bool:
    return has_keys(content, "coordinates", "label", "x")


def _opens(path: Path) -> bool:
    """Accept one CreateML file, or a folder with such a file per image, as labelImg saves them."""
    single_image_files = [
        content for content in peek_folder(path, ".json") if content.count(b'"image"') == 1
    ]
    if len(single_image_files) > 1:
        return any(map(_is_createml, single_image_files))
    return _is_createml(peek(path, ".json"))


FORMAT = LabelFormat(name="CreateML", opens=_opens, read=_read, is_scored=has_scores)
