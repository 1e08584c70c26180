"""Read YOLO labels: a text file per image, with a row of `class cx cy w h` for each object.

Coordinates are fractions of the image's size. A row may instead hold a polygon, or continue with
keypoints. An image without a label file is a background, which means that it has no objects.
`FORMAT` reads a bare folder of such files, and `yolo_config.py` reads one that has a `data.yaml`.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import cache
from pathlib import Path

from detbench.core.errors import DetbenchError, counted, some_of
from detbench.core.files import read_text
from detbench.core.images import UNSUPPORTED_IMAGE_SUFFIXES
from detbench.data.formats.class_lists import classes_beside, is_class_list
from detbench.data.image_files import by_name, list_files, stem_of, text_files_in
from detbench.data.image_search import is_named_for_backgrounds, mirrored_image_folders, name_key
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.shapes import box_of_centre
from detbench.data.sniffing import peek_folder

# Labelling tools leave fractions a little outside 0 to 1. Pixels are far outside.
FRACTION_LIMIT = 1.5  # Set by judgement: a larger coordinate is taken to be in pixels.
# This matches a file's first row: a class number, then four or more numbers, which it captures.
_ROW = re.compile(rb"(?:\xef\xbb\xbf)?\s*\d+(?:\.0*)?((?:[ \t]+[-+\d.,e]+){4,})[ \t]*(?:[\r\n#]|$)")


def read_labels(
    label_folders: Mapping[str, str], classes: Mapping[int, str] | None, is_pose: bool
) -> Labels:
    """Read each image's label file. `label_folders` maps an image's path to its label folder.

    If `is_pose`, or if the rows look like keypoints, anything after a row's box is ignored.
    """
    paths = by_name(label_folders).values()
    files, notes = _find_label_files(label_folders)
    rows = {path: _read_rows(file) for path, file in files.items()}
    is_pose = is_pose or _have_keypoints([row for found in rows.values() for row in found.values()])
    root = os.path.commonpath({os.path.dirname(path) for path in paths})
    images = []
    files_with_duplicates = []
    for path in paths:
        boxes = []
        for line, row in rows.get(path, {}).items():
            try:
                boxes.append(_box(row[:5] if is_pose else row, classes))
            except ValueError as error:
                raise DetbenchError(f"{files[path]}, line {line}: {error}") from None
        distinct = list(dict.fromkeys(boxes))
        if len(distinct) < len(boxes):
            files_with_duplicates.append(os.path.basename(files[path]))
        images.append(LabelledImage(path[len(root) :].lstrip(os.sep), distinct))
    if files_with_duplicates:
        notes.append(f"Repeated rows count once, in {some_of(files_with_duplicates, 3)}.")
    return Labels(images, classes, in_fractions=True, image_root=Path(root), notes=notes)


def _find_label_files(label_folders: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the label file of each image that has one, and notes on the files left over.

    A file in the image's label folder is preferred to one beside the image.
    """
    images_by_folder = defaultdict(list)
    for image, label_folder in label_folders.items():
        images_by_folder[os.path.dirname(image), label_folder].append(image)
    label_file_of = {}
    text_files: set[str] = set()
    text_files_with_image = set()
    unsupported: list[str] = []
    unlabelled = {}
    for (folder, label_folder), images in images_by_folder.items():
        preferred = _by_stem(text_files_in(label_folder if os.path.isdir(label_folder) else folder))
        candidates = _by_stem(text_files_in(folder)) | preferred
        for image in images:
            stem = stem_of(image)
            if file := candidates.get(stem) or candidates.get(name_key(stem)):
                label_file_of[image] = file
        # Compare with every image on disk, since those that a list omits belong to another split.
        on_disk = _by_stem(list_files(folder, deep=False))
        if candidates.keys().isdisjoint(on_disk):
            unlabelled[folder, label_folder] = images
        text_files_with_image |= {preferred[stem] for stem in preferred.keys() & on_disk.keys()}
        text_files.update(preferred.values())
        unsupported += map(
            os.path.basename, list_files(folder, UNSUPPORTED_IMAGE_SUFFIXES, deep=False)
        )
    if not label_file_of:
        raise DetbenchError(
            f"No image has a label file; looked for {_label_file(*min(label_folders.items()))}"
        )
    notes = _background_folder_notes(unlabelled)
    left_over = sorted(os.path.basename(file) for file in text_files - text_files_with_image)
    if orphans := [name for name in left_over if not is_class_list(name)]:
        count = counted(len(orphans), "label file")
        notes.append(f"Passed over {count} without an image: {some_of(orphans, 3)}.")
    if unsupported:
        notes.append(f"Passed over images of a kind that is not read: {some_of(unsupported, 3)}.")
    return label_file_of, notes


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
    candidates = [f"{parts[1]}{name}{parts[2] or ''}" for name in ("labels", "Labels")]
    return next(filter(os.path.isdir, candidates), candidates[0])


def _by_stem(files: Sequence[str]) -> dict[str, str]:
    """Key files by their exact stem and also by its `name_key`. An exact stem wins a clash."""
    exact = {stem_of(file): file for file in files}
    return {name_key(stem): file for stem, file in exact.items()} | exact


def _read_rows(file: str) -> dict[int, list[float]]:
    """Return the numbers in each row of a label file, by line number. `#` starts a comment."""
    rows = {}
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            rows[number] = parse_numbers(fields, file, number)
    return rows


def parse_numbers(fields: Sequence[str], file: str, line: int) -> list[float]:
    """Parse a row's fields as finite floats. As spaces separate them, a comma is a decimal mark."""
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
    """Return whether every row is a class, a box and equally many (x, y, visibility) keypoints."""
    lengths = set(map(len, rows))
    if len(lengths) != 1 or min(lengths) < 8 or min(lengths) % 3 != 2:
        return False
    flags = {flag for row in rows for flag in row[7::3]}
    # A polygon's coordinates can be 0 or 1 too, so those flags alone need more than two rows.
    return flags <= {0, 1, 2} and (2 in flags or len(rows) > 2)


def _box(row: Sequence[float], classes: Container[int] | None) -> LabelledBox:
    """Convert a row with a cxcywh box or a polygon into a labelled xywh box, in fractions."""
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
        xs = shape[::2]
        ys = shape[1::2]
        left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
        shape = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    box = box_of_centre(*shape)
    if box[2] < 0 or box[3] < 0:
        raise ValueError("the box has a negative width or height")
    return LabelledBox(int(label), box)


def _read(source: LabelSource) -> Labels:
    """Read a folder of label files. The images are in it, in a mirrored folder or in its parent."""
    labels = source.path.resolve()
    places = (
        [source.images]
        if source.images
        else [labels, *mirrored_image_folders(labels), labels.parent]
    )
    for place in places:
        if images := list_files(place, deep=place != labels.parent):
            break
    else:
        raise DetbenchError(f"{source.path}: YOLO's fractions need the images. Give --images.")
    prefix_length = len(str(place))

    @cache
    def label_folder(image_folder: str) -> str:
        mirrored = f"{labels}{image_folder[prefix_length:]}"
        # One folder may hold several sets, each with its own `images` and `labels`.
        sibling = label_folder_of(mirrored)
        return sibling if place == labels and Path(sibling).is_relative_to(labels) else mirrored

    folders = {image: label_folder(os.path.dirname(image)) for image in images}
    return read_labels(folders, classes_beside(labels), is_pose=False)


def _first_rows(folder: Path) -> list[list[bytes]]:
    """Return the fields after the class in the first row of each of a few of the folder's files."""
    rows = map(_ROW.match, peek_folder(folder, ".txt"))
    return [row[1].split() for row in rows if row]


def _is_scored(folder: Path) -> bool:
    """Return whether a row has an odd field left after its points, and that field is fractional."""
    return any(len(row) % 2 and b"." in row[-1].rstrip(b".0") for row in _first_rows(folder))


FORMAT = LabelFormat(
    name="YOLO", opens=lambda path: bool(_first_rows(path)), read=_read, is_scored=_is_scored
)
