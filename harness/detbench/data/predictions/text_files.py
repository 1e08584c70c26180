"""A folder with a text file of predictions per image, as ultralytics and older tools write."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.core.files import read_text
from detbench.data.archives import refuse_archives_in
from detbench.data.classes import require_common_class
from detbench.data.formats.class_lists import classes_beside, is_class_list
from detbench.data.formats.yolo import FRACTION_LIMIT, parse_numbers
from detbench.data.image_files import by_name, list_files
from detbench.data.predictions.raw_table import Coded, Table
from detbench.data.records import Codes

MANY_OUTSIDE, SLACK = 0.15, 0.02  # a share of the boxes, and of the image
_NAMED_ROW = re.compile(r"(\S.*?)((?:\s+[-+]?[\d.,]+(?:e[-+]?\d+)?){4,5})", re.IGNORECASE)


class Rows(NamedTuple):
    """Every row of every file: a class, and then its numbers."""

    files: dict[str, str]
    file: Ints
    line: Sequence[int]
    classes: Sequence[int | str]
    numbers: Sequence[list[float]]

    def place(self, row: int) -> str:
        return f"{list(self.files.values())[self.file[row]]}, line {self.line[row]}"


def read_text_files(folder: Path, dataset: Dataset, asked: str | None) -> dict[str, Table]:
    """A table for each meaning that the rows may have, the likeliest first; or for that asked."""
    if (folder / "labels").is_dir() and not _files_in(folder, deep=False):
        folder = folder / "labels"
    rows = _read_rows(folder)
    numbers = _without_tracks(rows, is_settled=asked is not None)
    lengths = set(map(len, numbers))
    if lengths <= {5}:
        meanings = _of_boxes(np.array(numbers).reshape(-1, 5))
    else:
        meanings = _of_longer_rows(rows, numbers, lengths, is_settled=asked is not None)
    if asked is not None and asked not in meanings:
        raise DetbenchError(f"{folder}: its rows can be read as {' or '.join(meanings)} only")
    ids, names = _classes(rows, folder, dataset)
    images = Coded(rows.file, list(rows.files))
    first = asked or next(iter(meanings))
    tables = {}
    for word, (boxes, scores) in meanings.items():
        if word == first or (not asked and _have_one_unit(boxes)):
            layout = "centres" if word == "polygons" else _layout(boxes, rows)
            tables[word] = Table(images, ids, names, boxes, scores, layout=layout, place=rows.place)
    return tables


def _files_in(folder: Path, deep: bool) -> list[str]:
    files = list_files(folder, (".txt",), deep)
    return [file for file in files if not is_class_list(os.path.basename(file))]


def _read_rows(folder: Path) -> Rows:
    files = by_name(_files_in(folder, deep=True))
    if not files:
        refuse_archives_in(folder)
        raise DetbenchError(f"{folder}: holds no .txt predictions")
    of_file, lines, numbers = [], [], []
    classes: list[int | str] = []
    for position, file in enumerate(files.values()):
        for line, text in enumerate(read_text(file).splitlines(), 1):
            if not (text := text.partition("#")[0].strip()):
                continue
            named = None if text[0].isdigit() else _NAMED_ROW.fullmatch(text[:1000])
            values = parse_numbers((named[2] if named else text).split(), file, line)
            number = 0.0 if named else values.pop(0)
            if len(values) < 5 or not number.is_integer():
                raise DetbenchError(
                    f"{file}, line {line}: expected a class, cx cy w h and a score. With "
                    "ultralytics, give save_conf=True."
                )
            classes.append(named[1] if named else int(number))
            of_file.append(position)
            lines.append(line)
            numbers.append(values)
    return Rows(files, np.array(of_file, np.int32), lines, classes, numbers)


def _without_tracks(rows: Rows, is_settled: bool) -> list[list[float]]:
    """ultralytics ends a row with its track's id once the object has one: 1, 2, 3 and so on."""
    numbers = list(rows.numbers)
    last = np.array([row[-1] for row in numbers])
    is_short = np.array([len(row) == 5 for row in numbers], bool)
    is_whole = (last >= 1) & (last % 1 == 0)
    if is_short.any() and is_short.all() and is_whole.all() and last.max() > 1 and not is_settled:
        are_fractions = max(max(row[:4]) for row in numbers) <= FRACTION_LIMIT
        if are_fractions and len(set(zip(rows.file.tolist(), last, strict=True))) == len(last):
            raise DetbenchError(
                f"{rows.place(0)}: the last number is a track's id, and there is no score. With "
                "ultralytics, give save_conf=True. If it is a score, give --read-as score-last."
            )
    has_track = is_whole & ~is_short
    if not has_track.any() or (last[has_track].max() == 1 and has_track.mean() < 0.5):
        return numbers
    if last[has_track].max() == 1 and any(len(row) % 2 for row in numbers):  # scores of 1
        return numbers
    return [row[:-1] if cut else row for row, cut in zip(numbers, has_track, strict=True)]


def _of_boxes(numbers: Floats) -> dict[str, tuple[Floats, Floats]]:
    last, second = (numbers[:, :4], numbers[:, 4]), (numbers[:, 1:], numbers[:, 0])
    if not len(numbers):
        return {"score-last": last}
    if numbers.max() > FRACTION_LIMIT:
        is_second = second[1].max() <= 1 < last[1].max() and numbers[:, 1:4].max() > FRACTION_LIMIT
    else:
        is_second = _share_outside(last[0]) > MANY_OUTSIDE and _share_outside(second[0]) == 0
    meanings = {"score-last": last, "score-second": second}
    return dict(reversed(meanings.items())) if is_second else meanings


def _share_outside(centres: Floats) -> float:
    return float((np.abs(cxcywh_to_xyxy(centres) - 0.5) > 0.5 + SLACK).any(1).mean())


def _of_longer_rows(
    rows: Rows, numbers: Sequence[list[float]], lengths: set[int], is_settled: bool
) -> dict[str, tuple[Floats, Floats]]:
    """Outlines differ in length, or are the four corners of a rotated box. Keypoints do not."""
    scores, meanings = np.array([row[-1] for row in numbers]), {}
    if all(length % 2 for length in lengths):
        corners = [_outline_corners(row[:-1]) for row in numbers]
        meanings["polygons"] = xyxy_to_cxcywh(np.array(corners)), scores
    if len(lengths) == 1 and (length := min(lengths)) > 6:
        boxes = np.array([row[:4] for row in numbers])
        ends_in_box = (np.abs(scores - boxes[:, 1]) <= boxes[:, 3] / 2).mean() > 0.95
        lacks_score = length % 3 == 1 or (length % 2 == 0 and ends_in_box and len(scores) > 5)
        is_likelier = length != 9 and len(scores) > 1
        if is_settled or not lacks_score:
            keypoints = {"keypoints": (boxes, scores)}
            meanings = keypoints | meanings if is_likelier else meanings | keypoints
        elif is_likelier:
            raise DetbenchError(
                f"{rows.place(0)}: it seems to end with a keypoint, not a score. With ultralytics, "
                "give save_conf=True. If it has a score, give --read-as keypoints or polygons."
            )
    if not meanings:
        row = next(row for row, values in enumerate(numbers) if len(values) % 2 == 0)
        raise DetbenchError(
            f"{rows.place(row)}: {len(numbers[row]) + 1} fields; expected a class, then cx cy w h "
            "or a polygon, then a score"
        )
    return meanings


def _outline_corners(values: Sequence[float]) -> list[float]:
    if len(values) == 4:  # a plain box among outlines
        return list(cxcywh_to_xyxy(values))
    return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]


def _have_one_unit(boxes: Floats) -> bool:
    are_pixels = (np.abs(boxes) > FRACTION_LIMIT).any(1)
    return bool(not are_pixels.any() or are_pixels.mean() > 0.5)


def _layout(boxes: Floats, rows: Rows) -> str:
    """Fractions are YOLO's centres. Pixels are corners, if they can be."""
    are_pixels = (np.abs(boxes) > FRACTION_LIMIT).any(1)
    if not _have_one_unit(boxes):
        raise DetbenchError(
            f"{rows.place(int(are_pixels.argmax()))}: these look like pixels, and other rows have "
            "fractions"
        )
    if not are_pixels.any():
        return "centres"
    return "corners" if (boxes[:, 2:] >= boxes[:, :2]).all() else "xywh"


def _classes(rows: Rows, folder: Path, dataset: Dataset) -> tuple[Coded, Coded]:
    """Numbers and names. A number means that line of the folder's classes.txt, if it has one."""
    coder = Codes()
    codes = coder.of(rows.classes, len(rows.classes))
    numbers = [value if isinstance(value, int) else None for value in coder.values]
    names = [value if isinstance(value, str) else None for value in coder.values]
    if listed := classes_beside(folder, levels_up=0):
        require_common_class(list(listed.values()), dataset, str(folder / "classes.txt"))
        for code, number in enumerate(numbers):
            if number is not None and number not in listed:
                where = rows.place(int(np.argmax(codes == code)))
                raise DetbenchError(f"{where}: class {number} is not a line of classes.txt")
            names[code] = names[code] if number is None else listed[number] or str(number)
    return Coded(codes, numbers), Coded(codes, names)
