"""Read a CSV file with one box per row, as TensorFlow's tools, makesense and Open Images write it.

Columns are identified by key, which is the name in lower case without separators. A row without a
box lists a background, which is an image that has no objects.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from detbench.core.boxes import to_xywh
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.core.images import IMAGE_SUFFIXES
from detbench.data import spreadsheets
from detbench.data.assembly import assemble
from detbench.data.formats import open_images
from detbench.data.formats.class_lists import classes_beside
from detbench.data.formats.yolo import FRACTION_LIMIT
from detbench.data.image_files import list_files
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.records import first_bad_box
from detbench.data.split_names import split_of
from detbench.data.spreadsheets import SCORE, Sheet, find_header

SUFFIXES = (".csv", ".tsv")
IMAGE_KEYS = [*spreadsheets.FILE, "imageid"]
CLASS_KEYS = [*spreadsheets.NAME, *spreadsheets.NUMBER]
CROWD_KEYS = ["iscrowd", "isgroupof"]
ROTATION_KEYS = ["rotation", "angle"]
# This column identifies Open Images, whose splits have an image folder each, and whose
# `Confidence` column is not a model's score.
OPEN_IMAGES_KEY = "isgroupof"
# These columns describe a box, so they never become metadata of the image.
PER_BOX_KEYS = "source isoccluded istruncated isdepiction isinside area difficult".split()


def _read(source: LabelSource) -> Labels | Dataset:
    """Read the table and group its rows by image. Open Images also gets its image-level labels."""
    sheet = Sheet.read(source.path)
    image_key = sheet.key(IMAGE_KEYS)
    class_key = sheet.key(CLASS_KEYS)
    box_columns = spreadsheets.box_columns(sheet.names)
    if not (image_key and class_key and box_columns):
        raise DetbenchError(
            f"{source.path}: needs columns such as filename, class and xmin,ymin,xmax,ymax. It has "
            f"{list(sheet.frame.columns)}."
        )
    box_format, box_keys = box_columns
    files = _texts(sheet, image_key)
    names = _texts(sheet, class_key)
    coordinates = sheet.numbers(box_keys)
    has_box = np.isnan(coordinates).sum(1) < 4  # false if all four cells are empty
    xywh = to_xywh(np.where(has_box[:, None], coordinates, 0), box_format)
    _check_rows(sheet, files, names, has_box, xywh)

    has_machine_ids = any(name.startswith("/m/") for name in set(names))
    display_names = open_images.class_names_beside(source.path) if has_machine_ids else {}
    labels: Sequence[Any] = [display_names.get(name, name) for name in names]
    classes = None
    if all(name.isdecimal() for name in set(labels) - {""}):
        labels = [int(name or 0) for name in labels]
        classes = classes_beside(source.path.parent)
    is_crowd = _flags(sheet, CROWD_KEYS)
    is_difficult = _flags(sheet, ["difficult"])
    boxes = list(map(LabelledBox, labels, xywh.tolist(), is_crowd, is_difficult))
    rows_of: dict[str, list[int]] = {}
    for row, file in enumerate(files):
        rows_of.setdefault(file, []).append(row)
    size_keys = _size_keys(sheet, box_keys)
    sizes = np.nan_to_num(sheet.numbers(size_keys)) if size_keys else np.zeros((len(files), 2))
    fields = _image_fields(sheet, rows_of, {image_key, class_key, *box_keys, *size_keys})
    images = [
        LabelledImage(
            file,
            [boxes[row] for row in rows if has_box[row]],
            (int(sizes[rows[0], 0]), int(sizes[rows[0], 1])),
            {name: values[rows[0]] or None for name, values in fields.items()},
        )
        for file, rows in rows_of.items()
        # A row with neither a box nor an image's name is a footer, such as a total.
        if has_box[rows].any() or file.lower().endswith(IMAGE_SUFFIXES)
    ]
    # If another table of labels lies beside this one, the unlisted images may belong to it.
    tables = list_files(source.path.parent, SUFFIXES, deep=False)
    is_only_table = sum(_opens(file) and not _is_scored(file) for file in map(Path, tables)) < 2
    is_open_images = OPEN_IMAGES_KEY in sheet.names
    content = Labels(
        images,
        classes,
        in_fractions=bool(has_box.any() and np.abs(coordinates[has_box]).max() <= FRACTION_LIMIT),
        unlisted="backgrounds" if is_only_table or is_open_images else "other splits",
        notes=["The labels have scores, as a model's output does."] if _has_scores(sheet) else [],
    )
    if not is_open_images and not has_machine_ids:
        return content
    dataset = assemble(content, source, split_of(source.path))
    return open_images.with_checked_classes(dataset, source.path)


def _check_rows(
    sheet: Sheet, files: Sequence[str], names: Sequence[str], has_box: Any, xywh: Any
) -> None:
    """Raise an error for a row with no image, no class, an invalid box or a rotation."""
    if "" in files:
        raise sheet.refusal(files.index(""), "names no image")
    if (lacks_class := has_box & (np.array(names, object) == "")).any():
        raise sheet.refusal(int(lacks_class.argmax()), "has no class")
    if problem := first_bad_box(xywh):
        raise sheet.refusal(*problem)
    key = sheet.key(ROTATION_KEYS)
    if key and (is_rotated := np.nan_to_num(sheet.numbers([key])) != 0).any():
        cause = "has a rotation, whose unit and pivot differ between tools. Export polygons."
        raise sheet.refusal(int(is_rotated.argmax()), cause)


def _texts(sheet: Sheet, key: str) -> list[str]:
    texts = sheet.column(key).astype("string").fillna("")
    return list(texts.str.replace("\N{NO-BREAK SPACE}", " ").str.strip().tolist())


def _flags(sheet: Sheet, keys: Sequence[str]) -> list[bool]:
    """Read the first of these columns as booleans. If the table has none, every row is false."""
    if key := sheet.key(keys):
        return [text.lower() in ("1", "1.0", "true", "yes") for text in _texts(sheet, key)]
    return [False] * len(sheet.frame)


def _size_keys(sheet: Sheet, box_keys: Sequence[str]) -> list[str]:
    """Return the keys of the image's width and height, or [] if the table does not give them."""
    for prefix in ("image", "img", ""):
        keys = [f"{prefix}width", f"{prefix}height"]
        if sheet.names.keys() >= set(keys) and keys[0] not in box_keys:
            return keys
    return []


def _image_fields(
    sheet: Sheet, rows_of: dict[str, list[int]], used: set[str]
) -> dict[str, list[str]]:
    """Return the unused columns that are constant within each image, and so are image metadata."""
    keys = sheet.names.keys() - used - {*CROWD_KEYS, *ROTATION_KEYS, *SCORE, *PER_BOX_KEYS}
    columns = {str(sheet.names[key]).strip(): _texts(sheet, key) for key in keys}
    return {
        name: values
        for name, values in columns.items()
        if not name.startswith("Unnamed:")
        and all(values[row] == values[rows[0]] for rows in rows_of.values() for row in rows)
    }


def _has_scores(sheet: Sheet) -> bool:
    """Return whether the table has a score column with any value other than 1."""
    key = sheet.key(SCORE)
    return key is not None and bool((np.nan_to_num(sheet.numbers([key]), nan=1) != 1).any())


def _opens(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file() and find_header(path) is not None


def _is_scored(path: Path) -> bool:
    """Return whether a table is a model's output. If its values cannot tell, its header decides."""
    header = find_header(path)
    if header and OPEN_IMAGES_KEY not in header.keys and set(SCORE).intersection(header.keys):
        with suppress(DetbenchError):
            return _has_scores(Sheet.read(path))
    return bool(header and "score" in header.keys)


FORMAT = LabelFormat(name="CSV", opens=_opens, read=_read, is_scored=_is_scored)
