"""YOLO labels: a text file of fractions per image. This reads them without a config file."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import cache
from pathlib import Path

from detbench.core.errors import DetbenchError, counted, some_of
from detbench.core.files import read_text
from detbench.core.images import IMAGE_SUFFIXES
from detbench.data.formats.class_lists import classes_beside, is_class_list
from detbench.data.image_files import by_name, list_files, stem_of
from detbench.data.image_search import image_twins, is_named_for_backgrounds, name_key
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.shapes import box_of_centre
from detbench.data.sniffing import first_files

# Labelling tools leave fractions a little outside 0 to 1. Pixels are far outside.
FRACTION_LIMIT = 1.5
OTHER_IMAGES = (".heic", ".heif", ".dng", ".cr2", ".nef", ".jxl", ".pfm", ".exr", ".dcm")
_ROW = re.compile(rb"(?:\xef\xbb\xbf)?\s*\d+(?:\.0*)?((?:[ \t]+[-+\d.,e]+){4,})[ \t]*(?:[\r\n#]|$)")


def read_labels(
    label_folders: Mapping[str, str], classes: Mapping[int, str] | None, is_pose: bool
) -> Labels:
    """Read the label file of each image, given the folder where it should be."""
    paths = list(by_name(label_folders).values())
    files, notes = _pair(label_folders)
    rows = {path: _numbers_in(file) for path, file in files.items()}
    is_pose = is_pose or _have_keypoints([row for found in rows.values() for row in found.values()])
    top, images, repeating = os.path.commonpath({os.path.dirname(p) for p in paths}), [], []
    for path in paths:
        boxes = []
        for line, row in rows.get(path, {}).items():
            try:
                boxes.append(_box(row[:5] if is_pose else row, classes))
            except ValueError as error:
                raise DetbenchError(f"{files[path]}, line {line}: {error}") from None
        if len(distinct := list(dict.fromkeys(boxes))) < len(boxes):
            repeating.append(os.path.basename(files[path]))
        images.append(LabelledImage(path[len(top) :].lstrip(os.sep), distinct))
    if repeating:
        notes.append(f"Repeated rows count once, in {some_of(repeating, 3)}.")
    return Labels(images, classes, in_fractions=True, image_root=Path(top), notes=notes)


def _pair(label_folders: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Each image's label file, in its label folder or beside it; and notes on what is left."""
    by_folder = defaultdict(list)
    for image, label_folder in label_folders.items():
        by_folder[os.path.dirname(image), label_folder].append(image)
    paired, texts, with_image = {}, set(), set()
    unreadable: list[str] = []
    unlabelled = {}
    for (folder, label_folder), images in by_folder.items():
        home = label_folder if os.path.isdir(label_folder) else folder
        apart = _by_stem(list_files(home, (".txt",), deep=False))
        labels = _by_stem(list_files(folder, (".txt",), deep=False)) | apart
        for image in images:
            stem = os.path.splitext(os.path.basename(image))[0]
            if file := labels.get(stem) or labels.get(name_key(stem)):
                paired[image] = file
        # Images that a list leaves out are another split's.
        present = _by_stem(list_files(folder, IMAGE_SUFFIXES, deep=False))
        if labels.keys().isdisjoint(present):
            unlabelled[folder, label_folder] = images
        with_image |= {apart[stem] for stem in apart.keys() & present.keys()}
        texts |= set(apart.values())
        unreadable += map(os.path.basename, list_files(folder, OTHER_IMAGES, deep=False))
    names = sorted(os.path.basename(file) for file in texts - with_image)
    if not paired:
        raise DetbenchError(
            f"No image has a label file; looked for {_label_file(*min(label_folders.items()))}"
        )
    notes = _background_folder_notes(unlabelled)
    if orphans := [name for name in names if not is_class_list(name)]:
        some = counted(len(orphans), "label file")
        notes.append(f"Passed over {some} without an image: {some_of(orphans, 3)}.")
    if unreadable:
        notes.append(f"Passed over images of a kind that is not read: {some_of(unreadable, 3)}.")
    return paired, notes


def _label_file(image: str, label_folder: str) -> str:
    return os.path.join(label_folder, f"{stem_of(image)}.txt")


def _background_folder_notes(unlabelled: Mapping[tuple[str, str], Sequence[str]]) -> list[str]:
    """Refuse a folder without any label file, unless it is declared to hold only backgrounds.

    Labels that were lost or misplaced would otherwise turn every detection there into a false
    alarm. `unlabelled` gives the images of each such folder, by that folder and its label folder.
    """
    for (folder, label_folder), images in unlabelled.items():
        is_empty = os.path.isdir(label_folder) and not list_files(label_folder, ("",))
        if not is_empty and not is_named_for_backgrounds(folder):
            raise DetbenchError(
                f"{folder}: no image in this folder has a label file; looked for "
                f"{_label_file(images[0], label_folder)}. Put the labels there. If these images "
                "are all backgrounds, create that one file and leave it empty."
            )
    if not unlabelled:
        return []
    count = counted(sum(map(len, unlabelled.values())), "image")
    folders = some_of([folder for folder, _ in unlabelled], 3)
    return [f"Taken as backgrounds, {count} in folders without label files: {folders}."]


def label_folder_of(images: str) -> str:
    """Return where the labels of a folder of images belong: its last `images` becomes `labels`."""
    if not (parts := re.fullmatch(r"(.*[/\\])(?i:images|jpegimages)([/\\].*)?", images)):
        return images
    twins = [f"{parts[1]}{name}{parts[2] or ''}" for name in ("labels", "Labels")]
    return next(filter(os.path.isdir, twins), twins[0])


def _by_stem(files: Sequence[str]) -> dict[str, str]:
    exact = {os.path.splitext(os.path.basename(file))[0]: file for file in files}
    return {name_key(stem): file for stem, file in exact.items()} | exact


def _numbers_in(file: str) -> dict[int, list[float]]:
    """Each row, by its line."""
    rows = {}
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            rows[number] = parse_numbers(fields, file, number)
    return rows


def parse_numbers(fields: Sequence[str], file: str, line: int) -> list[float]:
    """Between spaces, a comma can only be a decimal one."""
    try:
        values = list(map(float, fields))
    except ValueError:
        try:
            values = [float(field.replace(",", ".")) for field in fields]
        except ValueError:
            raise DetbenchError(
                f"{file}, line {line}: expected numbers with spaces between, not "
                f"{' '.join(fields)[:80]!r}"
            ) from None
    if not math.isfinite(sum(values)):
        raise DetbenchError(f"{file}, line {line}: NaN and infinity are not allowed")
    return values


def _have_keypoints(rows: Sequence[Sequence[float]]) -> bool:
    """Whether every row goes on after its box in threes that end in a visibility."""
    lengths = set(map(len, rows))
    if len(lengths) != 1 or min(lengths) < 8 or min(lengths) % 3 != 2:
        return False
    flags = {flag for row in rows for flag in row[7::3]}
    return flags <= {0, 1, 2} and (2 in flags or len(rows) > 2)


def _box(row: Sequence[float], classes: Container[int] | None) -> LabelledBox:
    label, *shape = row
    if len(shape) < 4 or len(shape) % 2:
        hint = ". Labels have no score, track or angle" if len(shape) == 5 else ""
        raise ValueError(f"{len(row)} fields; expected a class, then cx cy w h or a polygon{hint}")
    if label < 0 or not label.is_integer() or (classes is not None and int(label) not in classes):
        raise ValueError(f"class {label:g} is not one of those that have a name")
    if max(shape) > FRACTION_LIMIT or min(shape) < -FRACTION_LIMIT:
        raise ValueError(
            "coordinates must be fractions of the image's size; these look like pixels"
        )
    if len(shape) > 4:
        (left, right), (top, bottom) = ((min(v), max(v)) for v in (shape[::2], shape[1::2]))
        shape = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    box = box_of_centre(*shape)
    if box[2] < 0 or box[3] < 0:
        raise ValueError("the box has a negative width or height")
    return LabelledBox(int(label), box)


def _read(source: LabelSource) -> Labels:
    labels = source.path.resolve()
    places = [source.images] if source.images else [labels, *image_twins(labels), labels.parent]
    for place in places:
        if images := list_files(place, deep=place != labels.parent):
            break
    else:
        raise DetbenchError(f"{source.path}: YOLO's fractions need the images. Give --images.")
    start = len(str(place))

    @cache
    def label_folder(image_folder: str) -> str:
        mirrored = f"{labels}{image_folder[start:]}"
        # One folder may hold several sets, each with its own `images` and `labels`.
        twin = label_folder_of(mirrored)
        return twin if place == labels and Path(twin).is_relative_to(labels) else mirrored

    folders = {image: label_folder(os.path.dirname(image)) for image in images}
    return read_labels(folders, classes_beside(labels), is_pose=False)


def _first_rows(folder: Path) -> list[list[bytes]]:
    rows = (_ROW.match(ends) for _, ends in first_files(folder, ".txt"))
    return [row[1].split() for row in rows if row]


def _is_scored(folder: Path) -> bool:
    return any(len(row) % 2 and b"." in row[-1].rstrip(b".0") for row in _first_rows(folder))


FORMAT = LabelFormat(
    name="YOLO", opens=lambda path: bool(_first_rows(path)), read=_read, is_scored=_is_scored
)
