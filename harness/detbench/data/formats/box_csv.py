"""CSV with a box per row, as TensorFlow's tools, makesense and Open Images write it."""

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
from detbench.data.splits import split_of
from detbench.data.spreadsheets import SCORE, Sheet, find_header

SUFFIXES = (".csv", ".tsv")
IMAGE, CLASS = [*spreadsheets.FILE, "imageid"], [*spreadsheets.NAME, *spreadsheets.NUMBER]
CROWD, TURN = ["iscrowd", "isgroupof"], ["rotation", "angle"]
OPEN_IMAGES = "isgroupof"  # its splits have a folder each, and its confidence is no score
OF_A_BOX = "confidence source isoccluded istruncated isdepiction isinside area difficult".split()


def _read(source: LabelSource) -> Labels | Dataset:
    sheet = Sheet.read(source.path)
    image_key, class_key = sheet.key(IMAGE), sheet.key(CLASS)
    found = spreadsheets.box_columns(sheet.names)
    if not (image_key and class_key and found):
        raise DetbenchError(
            f"{source.path}: needs columns such as filename, class and xmin,ymin,xmax,ymax. It has "
            f"{list(sheet.frame.columns)}."
        )
    layout, box_keys = found
    files, names, raw = _texts(sheet, image_key), _texts(sheet, class_key), sheet.numbers(box_keys)
    has_box = np.isnan(raw).sum(1) < 4  # a row without one lists a background
    xywh = to_xywh(np.where(has_box[:, None], raw, 0), layout)
    _require_whole_rows(sheet, files, names, has_box, xywh)

    has_machine_ids = any(name.startswith("/m/") for name in set(names))
    described = open_images.class_names_beside(source.path) if has_machine_ids else {}
    labels: Sequence[Any] = [described.get(name, name) for name in names]
    classes = None
    if all(name.isdecimal() for name in set(labels) - {""}):
        labels, classes = [int(name or 0) for name in labels], classes_beside(source.path.parent)
    flags = _flags(sheet, CROWD), _flags(sheet, ["difficult"])
    boxes = list(map(LabelledBox, labels, xywh.tolist(), *flags))
    rows_of: dict[str, list[int]] = {}
    for row, file in enumerate(files):
        rows_of.setdefault(file, []).append(row)
    size_keys = _size_keys(sheet, box_keys)
    sizes = np.nan_to_num(sheet.numbers(size_keys)) if size_keys else np.zeros((len(files), 2))
    fields = _fields(sheet, rows_of, {image_key, class_key, *box_keys, *size_keys})
    images = [
        LabelledImage(
            file,
            [boxes[row] for row in rows if has_box[row]],
            (int(sizes[rows[0], 0]), int(sizes[rows[0], 1])),
            {name: values[rows[0]] or None for name, values in fields.items()},
        )
        for file, rows in rows_of.items()
        if has_box[rows].any() or file.lower().endswith(IMAGE_SUFFIXES)  # not a footer
    ]
    others = [file for file in list_files(source.path.parent, SUFFIXES, False) if _is_truth(file)]
    content = Labels(
        images,
        classes,
        in_fractions=bool(has_box.any() and np.abs(raw[has_box]).max() <= FRACTION_LIMIT),
        unlisted="backgrounds" if len(others) < 2 or OPEN_IMAGES in sheet.names else "other splits",
        notes=["The labels have scores, as a model's output does."] if _has_scores(sheet) else [],
    )
    if OPEN_IMAGES not in sheet.names and not has_machine_ids:
        return content
    dataset = assemble(content, source, split_of(source.path))
    return open_images.with_checked_classes(dataset, source.path)


def _require_whole_rows(
    sheet: Sheet, files: Sequence[str], names: Sequence[str], has_box: Any, xywh: Any
) -> None:
    if "" in files:
        raise sheet.refusal(files.index(""), "names no image")
    if (nameless := has_box & (np.array(names, object) == "")).any():
        raise sheet.refusal(int(nameless.argmax()), "has no class")
    if bad := first_bad_box(xywh):
        raise sheet.refusal(*bad)
    if (key := sheet.key(TURN)) and (turned := np.nan_to_num(sheet.numbers([key])) != 0).any():
        cause = "has a rotation, whose unit and pivot differ between tools. Export polygons."
        raise sheet.refusal(int(turned.argmax()), cause)


def _texts(sheet: Sheet, key: str) -> list[str]:
    texts = sheet.column(key).astype("string").fillna("")
    return list(texts.str.replace("\N{NO-BREAK SPACE}", " ").str.strip().tolist())


def _flags(sheet: Sheet, keys: Sequence[str]) -> list[bool]:
    if key := sheet.key(keys):
        return [text.lower() in ("1", "1.0", "true", "yes") for text in _texts(sheet, key)]
    return [False] * len(sheet.frame)


def _size_keys(sheet: Sheet, box_keys: Sequence[str]) -> list[str]:
    pairs = [[f"{start}width", f"{start}height"] for start in ("image", "img", "")]
    return next((p for p in pairs if sheet.names.keys() >= set(p) and p[0] not in box_keys), [])


def _fields(sheet: Sheet, rows_of: dict[str, list[int]], used: set[str]) -> dict[str, list[str]]:
    """The other columns that have one value for each image."""
    keys = sheet.names.keys() - used - {*CROWD, *TURN, *SCORE, *OF_A_BOX}
    columns = {str(sheet.names[key]).strip(): _texts(sheet, key) for key in keys}
    return {
        name: values
        for name, values in columns.items()
        if not name.startswith("Unnamed:")
        and all(values[row] == values[rows[0]] for rows in rows_of.values() for row in rows)
    }


def _has_scores(sheet: Sheet) -> bool:
    key = sheet.key(SCORE)
    return key is not None and bool((np.nan_to_num(sheet.numbers([key]), nan=1) != 1).any())


def _opens(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file() and find_header(path) is not None


def _is_scored(path: Path) -> bool:
    header = find_header(path)
    if header and OPEN_IMAGES not in header.keys and set(SCORE).intersection(header.keys):
        with suppress(DetbenchError):
            return _has_scores(Sheet.read(path))
    return bool(header and "score" in header.keys)


def _is_truth(file: str) -> bool:
    return _opens(Path(file)) and not _is_scored(Path(file))


FORMAT = LabelFormat(name="CSV", opens=_opens, read=_read, is_scored=_is_scored)
