"""Read KITTI labels: a text file per image, with a class name and 14 numbers for each object."""

import re
from contextlib import suppress
from pathlib import Path

from detbench.core.errors import DetbenchError
from detbench.core.files import read_text
from detbench.data.image_files import list_files
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.shapes import box_of_corners
from detbench.data.sniffing import peek_folder

# Set by judgement: it bounds the time that `_ROW` can take on other text.
MAX_ROW_CHARACTERS = 1000
NUMBERS_WITH_SCORE = 15

# A name, truncation, occlusion, angle, the four corners, seven numbers in 3D, and perhaps a score.
_ROW = re.compile(r"\s*(\w.*?)((?:\s+[-+]?[\d.]+(?:[eE][-+]?\d+)?){14,15})\s*")


def _read(source: LabelSource) -> Labels:
    files = list_files(source.path, (".txt",))
    return Labels([LabelledImage("", _boxes(file), label_file=file) for file in files])


def _boxes(file: str) -> list[LabelledBox]:
    """Read one label file. A `DontCare` row becomes a region that is ignored for every class."""
    boxes = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip():
            continue
        try:
            name, values = _split_row(line)
            box = box_of_corners(*map(float, values[3:7]))
        except ValueError:
            raise DetbenchError(
                f"{file}, line {number}: expected a class name and 14 numbers, as KITTI has"
            ) from None
        boxes.append(LabelledBox(None if name == "DontCare" else name, box))
    return boxes


def _split_row(line: str) -> tuple[str, list[str]]:
    """Return a row's class name and its numbers as text, or raise `ValueError`."""
    row = _ROW.fullmatch(line[:MAX_ROW_CHARACTERS])
    if not row or row[1][0].isdigit():  # a row that starts with a number is a YOLO polygon
        raise ValueError
    return row[1], row[2].split()


def _row_lengths(folder: Path) -> list[int]:
    """Count the numbers in the first row of a few files, skipping rows that are not KITTI's."""
    lengths = []
    for content in peek_folder(folder, ".txt"):
        first_line = content.decode("utf-8-sig", "replace").strip().split("\n")[0]
        with suppress(ValueError):
            lengths.append(len(_split_row(first_line)[1]))
    return lengths


FORMAT = LabelFormat(
    name="KITTI",
    # The rows of KITTI's calibration files can look like labels.
    opens=lambda path: bool(_row_lengths(path)) and path.name != "calib",
    read=_read,
    is_scored=lambda path: NUMBERS_WITH_SCORE in _row_lengths(path),
)
