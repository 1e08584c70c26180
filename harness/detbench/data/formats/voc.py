"""Pascal VOC: an XML file per image, and perhaps lists of splits in `ImageSets`."""

import math
import os
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from detbench.core.errors import DetbenchError
from detbench.core.files import read_text
from detbench.data.formats.xml_files import numbers, read_xml, whole_number
from detbench.data.image_files import by_name, list_files, stem_of
from detbench.data.image_search import name_key
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.records import Box
from detbench.data.shapes import box_of_centre, box_of_corners, turned_box
from detbench.data.sniffing import first_files
from detbench.data.splits import choose_split, only_split

NOT_FIELDS = ("filename", "path", "folder", "segmented")


def _read(source: LabelSource) -> Labels:
    folder = source.path
    split_list: Path | None
    if source.path.is_file():
        folder, split_list = _annotations_for(source.path) or folder, source.path
    else:
        split_list = _split_list(folder.resolve(), source.split)
    files = by_name(list_files(folder, (".xml",)))
    if split_list is None:
        split = only_split(folder, source.split)
        return Labels([_read_file(file) for file in files.values()], split=split)
    images = [_read_file(file) for file in _listed(split_list, files)]
    return Labels(images, split=split_list.stem, unlisted="other splits")


def _subfolder(root: Path, name: str) -> Path | None:
    """The folder of this name, whatever its case."""
    found = (entry for entry in os.scandir(root) if entry.name.lower() == name and entry.is_dir())
    return next((Path(entry.path) for entry in found), None)


def _annotations_for(split_list: Path) -> Path | None:
    sets = [above for above in split_list.resolve().parents if above.name.lower() == "imagesets"]
    return _subfolder(sets[0].parent, "annotations") if sets else None


def _split_list(annotations: Path, split: str | None) -> Path | None:
    sets = _subfolder(annotations, "imagesets") or _subfolder(annotations.parent, "imagesets")
    folder = sets and (_subfolder(sets, "main") or sets)
    lists = {stem_of(file): file for file in list_files(folder, (".txt",), False)} if folder else {}
    if not lists:
        return None
    whole = [name for name in lists if "_" not in name or name == split]  # not cat_val.txt
    return Path(lists[choose_split(split, whole or list(lists), annotations.parent)])


def _listed(split_list: Path, files: dict[str, str]) -> list[str]:
    known, chosen = {name_key(name): file for name, file in files.items()} | files, set()
    for number, line in enumerate(read_text(split_list).splitlines(), 1):
        if entry := line.strip():
            names = [entry, entry.split()[0], stem_of(entry.replace("\\", "/"))]
            file = next(filter(None, map(known.get, [*names, *map(name_key, names)])), None)
            if file is None:
                raise DetbenchError(f"{split_list}, line {number}: there is no {entry}.xml")
            chosen.add(file)
    return sorted(chosen)


def _read_file(file: str) -> LabelledImage:
    root = read_xml(file, "annotation", "Pascal VOC")
    boxes, fields = [], {}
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
    return LabelledBox(name, _box_of(element), False, difficult)


def _box_of(element: Element) -> Box:
    if (turned := element.find("robndbox")) is not None:  # roLabelImg's, in radians
        *centre, angle = numbers(turned.findtext, "cx", "cy", "w", "h", "angle")
        return turned_box(box_of_centre(*centre), math.degrees(angle))
    if (upright := element.find("bndbox")) is None:
        raise ValueError("it has no <bndbox>")
    box = box_of_corners(*numbers(upright.findtext, "xmin", "ymin", "xmax", "ymax"))
    for attribute in element.findall("attributes/*"):  # CVAT's
        if attribute.findtext("name") == "rotation":
            return turned_box(box, numbers(attribute.findtext, "value")[0])
    return box


def _opens(path: Path) -> bool:
    if path.suffix.lower() == ".txt":
        return _annotations_for(path) is not None
    return any(re.search(rb"(?i)<annotation[\s>/]", ends) for _, ends in first_files(path, ".xml"))


FORMAT = LabelFormat(name="Pascal VOC", opens=_opens, read=_read, holds_splits=True)
