"""KITTI: a text file per image, with a class name and 14 numbers a row."""

import re
from pathlib import Path

from detbench.core.errors import DetbenchError
from detbench.core.files import read_text
from detbench.data.image_files import list_files
from detbench.data.labels import LabelFormat, LabelledBox, LabelledImage, Labels, LabelSource
from detbench.data.shapes import box_of_corners
from detbench.data.sniffing import first_files

# A name, truncation, occlusion, angle, the four corners, seven numbers in 3D, and perhaps a score.
_ROW = re.compile(r"\s*(\w.*?)((?:\s+[-+]?[\d.]+(?:[eE][-+]?\d+)?){14,15})\s*")


def _read(source: LabelSource) -> Labels:
    files = list_files(source.path, (".txt",))
    return Labels([LabelledImage("", _boxes(file), label_file=file) for file in files])


def _boxes(file: str) -> list[LabelledBox]:
    boxes = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip():
            continue
        try:
            name, values = _fields(line)
            corners = map(float, values[3:7])
            boxes.append(
                LabelledBox(None if name == "DontCare" else name, box_of_corners(*corners))
            )
        except ValueError:
            raise DetbenchError(
                f"{file}, line {number}: expected a class name and 14 numbers, as KITTI has"
            ) from None
    return boxes


def _fields(line: str) -> tuple[str, list[str]]:
    if not (row := _ROW.fullmatch(line[:1000])) or row[1][0].isdigit():
        raise ValueError
    return row[1], row[2].split()


def _row_lengths(folder: Path) -> list[int]:
    lengths = []
    for _, ends in first_files(folder, ".txt"):
        try:
            lengths.append(
                len(_fields(ends.decode("utf-8-sig", "replace").strip().split("\n")[0])[1])
            )
        except ValueError:
            continue
    return lengths


FORMAT = LabelFormat(
    name="KITTI",
    opens=lambda path: bool(_row_lengths(path)) and path.name != "calib",
    read=_read,
    is_scored=lambda path: 15 in _row_lengths(path),
)
