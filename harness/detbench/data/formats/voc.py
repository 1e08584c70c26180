"""Read Pascal VOC labels: an XML file per image, with optional lists of splits in `ImageSets`."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from detbench.core.errors import DetbenchError
from detbench.core.files import read_text
from detbench.data.formats.xml_files import numbers, read_xml, whole_number
from detbench.data.image_files import by_name, list_files, stem_of, text_files_in
from detbench.data.image_search import name_key
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.records import Box
from detbench.data.shapes import box_of_centre, box_of_corners, box_of_rotated
from detbench.data.sniffing import peek_folder
from detbench.data.split_names import choose_split, only_split

# Any other top-level element that holds only text becomes metadata of the image.
NOT_FIELDS = ("filename", "path", "folder", "segmented")


def _read(source: LabelSource) -> Labels:
    """Read a folder of XML files, or one split's list such as `ImageSets/Main/val.txt`."""
    folder = source.path
    split_list: Path | None
    if source.path.is_file():
        split_list = source.path
        folder = _annotations_for(split_list) or folder
    else:
        split_list = _split_list(folder.resolve(), source.split)
    files = by_name(list_files(folder, (".xml",)))
    if split_list is None:
        split = only_split(folder, source.split)
        return Labels([_read_file(file) for file in files.values()], split=split)
    images = [_read_file(file) for file in _listed_files(split_list, files)]
    return Labels(images, split=split_list.stem, unlisted="other splits")


def _subfolder(root: Path, name: str) -> Path | None:
    """Return the subfolder with this lower-case name, in any case, or `None`."""
    found = (entry for entry in root.iterdir() if entry.name.lower() == name and entry.is_dir())
    return next(found, None)


def _annotations_for(split_list: Path) -> Path | None:
    """Return the `Annotations` folder beside the `ImageSets` folder that holds a split's list."""
    image_sets = [
        above for above in split_list.resolve().parents if above.name.lower() == "imagesets"
    ]
    return _subfolder(image_sets[0].parent, "annotations") if image_sets else None


def _split_list(annotations: Path, split: str | None) -> Path | None:
    """Return the file in `ImageSets` that lists the split, or `None` if there are no lists."""
    image_sets = _subfolder(annotations, "imagesets") or _subfolder(annotations.parent, "imagesets")
    folder = image_sets and (_subfolder(image_sets, "main") or image_sets)
    lists = {stem_of(file): file for file in text_files_in(folder)} if folder else {}
    if not lists:
        return None
    # Lists for a single class, such as cat_val.txt, are offered only if there are no others.
    split_names = [name for name in lists if "_" not in name or name == split]
    return Path(lists[choose_split(split, split_names or list(lists), annotations.parent)])


def _listed_files(split_list: Path, files: dict[str, str]) -> list[str]:
    """Return the XML files that a split's list names. `files` maps each stem to its file."""
    known = {name_key(name): file for name, file in files.items()} | files
    chosen = set()
    for number, line in enumerate(read_text(split_list).splitlines(), 1):
        if entry := line.strip():
            # A line may be a stem, a stem followed by a flag, or the path of an image.
            names = [entry, entry.split()[0], stem_of(entry.replace("\\", "/"))]
            file = next(filter(None, map(known.get, [*names, *map(name_key, names)])), None)
            if file is None:
                raise DetbenchError(f"{split_list}, line {number}: there is no {entry}.xml")
            chosen.add(file)
    return sorted(chosen)


def _read_file(file: str) -> LabelledImage:
    """Read one image's XML file."""
    root = read_xml(file, "annotation", "Pascal VOC")
    boxes = []
    fields = {}
    for element in root:
        if element.tag == "object":
            try:
                boxes.append(_read_object(element))
            except ValueError as error:
                raise DetbenchError(f"{file}: object {len(boxes) + 1}: {error}") from None
        elif element.text and not len(element) and element.tag not in NOT_FIELDS:
            fields[element.tag] = element.text.strip()
    width, height = (whole_number(root.findtext(f"size/{side}")) for side in ("width", "height"))
    name = (root.findtext("filename") or "").strip()
    return LabelledImage(name, boxes, (width, height), fields, file)


def _read_object(element: Element) -> LabelledBox:
    if not (name := (element.findtext("name") or "").strip()):
        raise ValueError("it has no <name>")
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true", "yes")
    return LabelledBox(name, _box_of(element), difficult=difficult)


def _box_of(element: Element) -> Box:
    """Return the axis-aligned xywh box of an `<object>`, which may be rotated."""
    if (rotated := element.find("robndbox")) is not None:  # roLabelImg's angle is in radians
        *centre, angle = numbers(rotated.findtext, "cx", "cy", "w", "h", "angle")
        return box_of_rotated(box_of_centre(*centre), math.degrees(angle))
    if (upright := element.find("bndbox")) is None:
        raise ValueError("it has no <bndbox>")
    box = box_of_corners(*numbers(upright.findtext, "xmin", "ymin", "xmax", "ymax"))
    for attribute in element.findall("attributes/*"):  # CVAT adds a rotation in degrees
        if attribute.findtext("name") == "rotation":
            return box_of_rotated(box, numbers(attribute.findtext, "value")[0])
    return box


def _opens(path: Path) -> bool:
    if path.suffix.lower() == ".txt":
        return _annotations_for(path) is not None
    return any(
        re.search(rb"(?i)<annotation[\s>/]", content) for content in peek_folder(path, ".xml")
    )


FORMAT = LabelFormat(name="Pascal VOC", opens=_opens, read=_read, holds_splits=True)
