"""Read a folder with one text file of predictions per image, as ultralytics and older tools write.

A row begins with a class number or name. The files do not say what follows it, so the *row format*
is inferred from the numbers. Each format is named by its `--read-as` word:

    score-last      class, box, score
    score-second    class, score, box
    polygons        class, x1 y1 x2 y2 x3 y3 ..., score
    keypoints       class, box, two or three numbers for each keypoint, score

ultralytics' tracker may add a track id after the score.
"""

import os
import re
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints
from detbench.core.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.core.files import read_text
from detbench.data.archives import refuse_archives_in
from detbench.data.classes import require_common_class
from detbench.data.formats.class_lists import classes_beside, is_class_list
from detbench.data.formats.yolo import FRACTION_LIMIT, parse_numbers
from detbench.data.image_files import by_name, list_files
from detbench.data.predictions.raw_table import CodedColumn, RawTable
from detbench.data.records import Codes

# Set by judgement: a row format is implausible if it puts over this share of the boxes outside
# their image, by more than this fraction of the image's side.
MOST_OUTSIDE_SHARE = 0.15
OUTSIDE_SLACK_FRACTION = 0.02
# A class name, which may hold spaces, and then four or five numbers.
_NAMED_ROW = re.compile(r"(\S.*?)((?:\s+[-+]?[\d.,]+(?:e[-+]?\d+)?){4,5})", re.IGNORECASE)

RowFormats = dict[str, tuple[Floats, Floats]]
"""The boxes and the scores under each possible row format, the likeliest first."""


class TextRows(NamedTuple):
    """The rows of all the files. Every field but `files` has one entry per row."""

    files: dict[str, str]
    """The path of each file, by the name of its image."""
    file: Ints
    """The position in `files` of the row's file."""
    line: Sequence[int]
    classes: Sequence[int | str]
    numbers: Sequence[list[float]]
    """The numbers after the class."""

    def place(self, row: int) -> str:
        """Return a row's file and line, for an error."""
        return f"{list(self.files.values())[self.file[row]]}, line {self.line[row]}"


def read_text_files(folder: Path, dataset: Dataset, asked: str | None) -> dict[str, RawTable]:
    """Return a table for each row format that the files may have, the likeliest first.

    If the user `asked` for a row format, the result has only that one.
    """
    if (folder / "labels").is_dir() and not _prediction_files(folder, deep=False):
        folder = folder / "labels"
    rows = _read_rows(folder)
    if not asked:
        _refuse_track_ids_as_scores(rows)
    rows = rows._replace(numbers=_without_track_ids(rows.numbers))
    if all(len(numbers) == 5 for numbers in rows.numbers):
        formats = _box_formats(np.array(rows.numbers).reshape(-1, 5))
    else:
        formats = _long_row_formats(rows, is_asked=bool(asked))
    if asked and asked not in formats:
        raise DetbenchError(f"{folder}: its rows can be read as {' or '.join(formats)} only")

    ids, names = _class_columns(rows, folder, dataset)
    images = CodedColumn(rows.file, list(rows.files))
    chosen = asked or next(iter(formats))
    tables = {}
    for word, (boxes, scores) in formats.items():
        if word == chosen or (not asked and _have_one_unit(boxes)):
            layout = "centres" if word == "polygons" else _likeliest_layout(boxes, rows)
            tables[word] = RawTable(
                images, ids, names, boxes, scores, layout=layout, place=rows.place
            )
    return tables


def _prediction_files(folder: Path, deep: bool) -> list[str]:
    files = list_files(folder, (".txt",), deep)
    return [file for file in files if not is_class_list(os.path.basename(file))]


def _read_rows(folder: Path) -> TextRows:
    """Split every line of every file into a class and at least five numbers."""
    files = by_name(_prediction_files(folder, deep=True))
    if not files:
        refuse_archives_in(folder)
        raise DetbenchError(f"{folder}: holds no .txt predictions")
    file_positions = []
    lines = []
    classes: list[int | str] = []
    numbers = []
    for position, file in enumerate(files.values()):
        for line, text in enumerate(read_text(file).splitlines(), 1):
            text = text.partition("#")[0].strip()
            if not text:
                continue
            # The length limit bounds the pattern's backtracking.
            named = None if text[0].isdigit() else _NAMED_ROW.fullmatch(text[:1000])
            values = parse_numbers((named[2] if named else text).split(), file, line)
            class_number = 0.0 if named else values.pop(0)
            if len(values) < 5 or not class_number.is_integer():
                raise DetbenchError(
                    f"{file}, line {line}: expected a class, cx cy w h and a score. With "
                    "ultralytics, give save_conf=True."
                )
            file_positions.append(position)
            lines.append(line)
            classes.append(named[1] if named else int(class_number))
            numbers.append(values)
    return TextRows(files, np.array(file_positions, np.int32), lines, classes, numbers)


def _could_be_track_id(number: float) -> bool:
    return number >= 1 and number % 1 == 0


def _refuse_track_ids_as_scores(rows: TextRows) -> None:
    """Raise if every row is a YOLO box and a track id, which would be mistaken for the score."""
    if not all(len(row) == 5 and _could_be_track_id(row[4]) for row in rows.numbers):
        return
    numbers = np.reshape(rows.numbers, (-1, 5))
    last = numbers[:, 4]
    is_unique_per_image = len(set(zip(rows.file, last, strict=True))) == len(last)
    if (last > 1).any() and numbers[:, :4].max() <= FRACTION_LIMIT and is_unique_per_image:
        raise DetbenchError(
            f"{rows.place(0)}: the last number is a track's id, and there is no score. With "
            "ultralytics, give save_conf=True. If it is a score, give --read-as score-last."
        )


def _without_track_ids(numbers: Sequence[list[float]]) -> Sequence[list[float]]:
    """Drop the track id (1, 2, 3 and so on) that ultralytics appends once an object has one."""
    has_id = [len(row) > 5 and _could_be_track_id(row[-1]) for row in numbers]
    ids = {row[-1] for row in compress(numbers, has_id)}
    # If the only such number is 1, it may well be a score. It is taken for an id only if at least
    # half of the rows end with it, and all rows have an even length, which a box or a
    # polygon with just a score does not.
    if ids == {1} and (np.mean(has_id) < 0.5 or any(len(row) % 2 for row in numbers)):
        return numbers
    return [row[:-1] if cut else row for row, cut in zip(numbers, has_id, strict=True)]


def _box_formats(numbers: Floats) -> RowFormats:
    """Return the formats of rows of five numbers, in which the score is either last or first."""
    score_last = {"score-last": (numbers[:, :4], numbers[:, 4])}
    score_second = {"score-second": (numbers[:, 1:], numbers[:, 0])}
    if not len(numbers):
        return score_last
    if numbers.max() > FRACTION_LIMIT:
        # Among pixels, the score is the column that never exceeds 1.
        has_pixels_between = numbers[:, 1:4].max() > FRACTION_LIMIT
        is_second = numbers[:, 0].max() <= 1 < numbers[:, 4].max() and has_pixels_between
    else:
        # Among fractions, only the wrong format puts many boxes outside their images.
        is_last_implausible = _share_outside(numbers[:, :4]) > MOST_OUTSIDE_SHARE
        is_second = is_last_implausible and _share_outside(numbers[:, 1:]) == 0
    return score_second | score_last if is_second else score_last | score_second


def _share_outside(cxcywh: Floats) -> float:
    """Return the share of these normalised boxes that reach outside their image."""
    from_centre = np.abs(cxcywh_to_xyxy(cxcywh) - 0.5)
    return float((from_centre > 0.5 + OUTSIDE_SLACK_FRACTION).any(1).mean())


def _long_row_formats(rows: TextRows, is_asked: bool) -> RowFormats:
    """Return the formats of rows with more than five numbers: polygons, keypoints or both.

    A polygon and its score make an odd count. Polygons differ in length, unless they are the four
    corners of rotated boxes. Rows of keypoints all have the same length.
    """
    numbers = rows.numbers
    lengths = set(map(len, numbers))
    scores = np.array([row[-1] for row in numbers])
    formats = {}
    if all(length % 2 for length in lengths):
        xyxy = np.array([_polygon_bounds(row[:-1]) for row in numbers])
        formats["polygons"] = xyxy_to_cxcywh(xyxy), scores
    if len(lengths) == 1 and (length := min(lengths)) > 6:
        boxes = np.array([row[:4] for row in numbers])
        # Without a score, a row is a box and then either triples of x, y and visibility, or pairs
        # of x and y. A final y gives itself away by nearly always lying within the box.
        ends_in_box = (np.abs(scores - boxes[:, 1]) <= boxes[:, 3] / 2).mean() > 0.95
        lacks_score = length % 3 == 1 or (length % 2 == 0 and ends_in_box and len(scores) > 5)
        # Nine numbers are likelier a rotated box, and a single row has nothing to differ from.
        prefers_keypoints = length != 9 and len(scores) > 1
        if is_asked or not lacks_score:
            keypoints = {"keypoints": (boxes, scores)}
            formats = keypoints | formats if prefers_keypoints else formats | keypoints
        elif prefers_keypoints:
            raise DetbenchError(
                f"{rows.place(0)}: it seems to end with a keypoint, not a score. With ultralytics, "
                "give save_conf=True. If it has a score, give --read-as keypoints or polygons."
            )
    if not formats:
        row = next(row for row, values in enumerate(numbers) if len(values) % 2 == 0)
        raise DetbenchError(
            f"{rows.place(row)}: {len(numbers[row]) + 1} fields; expected a class, then cx cy w h "
            "or a polygon, then a score"
        )
    return formats


def _polygon_bounds(values: Sequence[float]) -> list[float]:
    """Return the xyxy box around a polygon. Four values are a plain cxcywh box among polygons."""
    if len(values) == 4:
        return list(cxcywh_to_xyxy(values))
    xs, ys = values[::2], values[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def _are_pixels(boxes: Floats) -> Bools:
    """Return whether each box has a number that is too large to be a fraction of the image."""
    return np.asarray((np.abs(boxes) > FRACTION_LIMIT).any(1))


def _have_one_unit(boxes: Floats) -> bool:
    """Return whether no box or most are in pixels. A tiny box in a corner looks like fractions."""
    are_pixels = _are_pixels(boxes)
    return bool(not are_pixels.any() or are_pixels.mean() > 0.5)


def _likeliest_layout(boxes: Floats, rows: TextRows) -> str:
    """Take fractions for YOLO's centres, and pixels for corners if they can be, or else xywh."""
    are_pixels = _are_pixels(boxes)
    if not are_pixels.any():
        return "centres"
    if not _have_one_unit(boxes):
        raise DetbenchError(
            f"{rows.place(int(are_pixels.argmax()))}: these look like pixels, and other rows have "
            "fractions"
        )
    return "corners" if (boxes[:, 2:] >= boxes[:, :2]).all() else "xywh"


def _class_columns(
    rows: TextRows, folder: Path, dataset: Dataset
) -> tuple[CodedColumn, CodedColumn]:
    """Return the columns of class numbers and of class names.

    If the folder has a classes.txt, each number also gets the name on that line of it.
    """
    coder = Codes()
    codes = coder.of(rows.classes, len(rows.classes))
    numbers = [value if isinstance(value, int) else None for value in coder.values]
    names = [value if isinstance(value, str) else None for value in coder.values]
    if listed := classes_beside(folder, levels_up=0):
        require_common_class(list(listed.values()), dataset, str(folder / "classes.txt"))
        for code, number in enumerate(numbers):
            if number is None:
                continue
            if number not in listed:
                where = rows.place(int(np.argmax(codes == code)))
                raise DetbenchError(f"{where}: class {number} is not a line of classes.txt")
            names[code] = listed[number] or str(number)
    return CodedColumn(codes, numbers), CodedColumn(codes, names)
