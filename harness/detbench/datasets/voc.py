"""Pascal VOC datasets: one XML file per image, whose stem identifies the image."""

import math
import os
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from detbench.core.dataset import Dataset, Objects, numbered_categories
from detbench.core.errors import DetbenchError
from detbench.core.files import MAX_TEXT_BYTES, read_bytes, read_text
from detbench.datasets.image_files import by_name, list_files, stem_of
from detbench.datasets.splits import NoSuchSplit, choose_split, split_kind

SPLIT_KINDS = ("train", "val", "test")
CORNERS = ("xmin", "ymin", "xmax", "ymax")


class VocObject(NamedTuple):
    name: str
    xywh: tuple[float, float, float, float]
    difficult: bool


class VocFile(NamedTuple):
    filename: str
    size: tuple[int, int]
    objects: list[VocObject]


def subfolder(root: Path, *names: str) -> Path | None:
    """The first of these folders that exists, whatever its case."""
    present = {entry.name.lower(): entry for entry in os.scandir(root) if entry.is_dir()}
    return next((Path(present[name].path) for name in names if name in present), None)


def read_voc(root: Path, split: str | Path | None, images: Path | None) -> Dataset:
    """Read a folder. `split` is a name under `ImageSets/Main`, or such a list file itself."""
    root = root.resolve()
    if root.name.lower() == "annotations":
        root = root.parent
    annotations = subfolder(root, "annotations")
    split_list = split if isinstance(split, Path) else _split_list(root, split)
    named_splits = [path.name for path in root.iterdir() if split_kind(path.name) in SPLIT_KINDS]
    if not annotations and named_splits:  # Roboflow: a folder per split, XML beside the images
        split = choose_split(str(split) if split else None, sorted(named_splits), root)
        annotations = images_folder = root / split
    elif split and not split_list:
        raise NoSuchSplit(f"{root}: no split {split!r}, as there is no ImageSets/Main")
    else:
        images_folder = subfolder(root, "jpegimages", "images") or root
    files = by_name(list_files(annotations or root, (".xml",)))
    if split_list:
        files = _listed(split_list, files)
    if not files:
        raise DetbenchError(f"{split_list or root}: lists no VOC XML files")

    parsed = [_read_file(file) for file in files.values()]
    rows = [(image, box) for image, file in enumerate(parsed) for box in file.objects]
    names = tuple(sorted({box.name for _, box in rows}))
    label_of = {name: label for label, name in enumerate(names)}
    image_root = (images or images_folder).absolute()
    return Dataset(
        name=root.name,
        split=split_list.stem if split_list else str(split or ""),
        image_ids=list(files),
        files=_image_files(list(files), parsed, image_root),
        image_root=image_root,
        sizes=np.array([file.size for file in parsed], np.int64),
        class_names=names,
        # VOC has no class numbers, so a numbered prediction could only be matched by luck.
        categories=tuple(category._replace(id=None) for category in numbered_categories(names)),
        objects=Objects.plain(
            [image for image, _ in rows],
            [label_of[box.name] for _, box in rows],
            [box.xywh for _, box in rows],
            [box.difficult for _, box in rows],
        ),
    )


def _split_list(root: Path, split: str | None) -> Path | None:
    sets = subfolder(root, "imagesets")
    folder = sets and (subfolder(sets, "main") or sets)
    lists = {path.stem: path for path in sorted(folder.glob("*.txt"))} if folder else {}
    if not lists:
        return None
    whole = [name for name in lists if "_" not in name or name == split]  # not cat_val.txt
    return lists[choose_split(split, whole or list(lists), root)]


def _listed(split_list: Path, files: dict[str, str]) -> dict[str, str]:
    chosen = set()
    for number, line in enumerate(read_text(split_list).splitlines(), 1):
        if entry := line.strip():
            readings = (entry, entry.split()[0], stem_of(entry.replace("\\", "/")))
            name = next((name for name in readings if name in files), None)
            if name is None:
                raise DetbenchError(f"{split_list}, line {number}: there is no {entry}.xml")
            chosen.add(name)
    return {name: file for name, file in files.items() if name in chosen}


def _image_files(names: list[str], parsed: list[VocFile], image_root: Path) -> list[str]:
    on_disk = [path[len(str(image_root)) + 1 :] for path in list_files(image_root)]
    found = {stem_of(file): file for file in on_disk}
    found |= {os.path.splitext(file)[0]: file for file in on_disk}
    stated = [os.path.basename(file.filename.replace("\\", "/")) for file in parsed]
    # <filename> is often stale, so it counts only when no two files give the same.
    trusted = set(on_disk) if len(set(stated)) == len(stated) else set()
    return [
        found.get(name, given if given in trusted else f"{name}.jpg")
        for name, given in zip(names, stated, strict=True)
    ]


def _read_file(file: str) -> VocFile:
    try:
        root = ElementTree.fromstring(read_bytes(file, MAX_TEXT_BYTES).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DetbenchError(f"{file}: not valid XML: {error}") from None
    if root.tag.lower() != "annotation":
        raise DetbenchError(f"{file}: not Pascal VOC: the root is <{root.tag}>, not <annotation>")
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        try:
            objects.append(_read_object(element))
        except ValueError as error:
            raise DetbenchError(f"{file}: object {number}: {error}") from None
    size = root.find("size")
    width, height = (_side(size, side) for side in ("width", "height"))
    return VocFile((root.findtext("filename") or "").strip(), (width, height), objects)


def _side(size: ElementTree.Element | None, tag: str) -> int:
    text = "" if size is None else (size.findtext(tag) or "").strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def _read_object(element: ElementTree.Element) -> VocObject:
    name, box = (element.findtext("name") or "").strip(), element.find("bndbox")
    if not name or box is None:
        raise ValueError(f"{name!r} has no <bndbox>" if name else "it has no <name>")
    texts = [box.findtext(corner) or "" for corner in CORNERS]
    try:
        left, top, right, bottom = map(float, texts)
    except ValueError:
        given = dict(zip(CORNERS, texts, strict=True))
        raise ValueError(f"each corner must be a number, with a decimal point: {given}") from None
    if not math.isfinite(left + top + right + bottom):
        raise ValueError("a corner is NaN or infinite")
    if right < left or bottom < top:
        raise ValueError(f"xmax or ymax is less than xmin or ymin in {[left, top, right, bottom]}")
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true", "yes")
    return VocObject(name, (left, top, right - left, bottom - top), difficult)
