"""A chunk is what a worker stores for a few photos: one file, written whole or not at all."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detbench.analysis.replay import Candidates, Packed
from detbench.core.arrays import Floats
from detbench.core.detections import Detections, Transform
from detbench.core.errors import DetbenchError
from detbench.core.files import write_file
from detbench.run.records import Facts

STAGES = ("preprocess", "network", "decode", "nms", "finish")
TIMINGS = ("image", "photos", *(f"{stage}_ms" for stage in STAGES), "total_ms")


def chunk_path(folder: Path, repeat: int, first_photo: int) -> Path:
    return folder / f"repeat{repeat + 1}-{first_photo:07}.npz"


@dataclass
class RowChunk:
    """One recipe's share of a chunk, while it is being filled."""

    found: list[Detections] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)
    timings: list[Sequence[float]] = field(default_factory=list)


def write_chunk(
    path: Path,
    facts: Facts,
    rows: Sequence[RowChunk],
    candidates: Sequence[Detections],
    transforms: Sequence[Transform],
) -> None:
    arrays: dict[str, Any] = {"facts": np.frombuffer(msgspec.json.encode(facts), np.uint8)}
    boxes = {f"row{index}": row.found for index, row in enumerate(rows)} | {
        "candidates": candidates
    }
    for name, photos in boxes.items():
        packed = Packed.of(photos)
        packed = packed._replace(labels=packed.labels.astype(np.int32))
        arrays |= {f"{name}.{column}": values for column, values in packed._asdict().items()}
    for index, row in enumerate(rows):
        arrays[f"row{index}.timings"] = np.array(row.timings).reshape(-1, len(TIMINGS))
        arrays[f"row{index}.masks"] = np.frombuffer(b"\n".join(row.masks), np.uint8)
    arrays["transforms"] = np.array(transforms, np.float64).reshape(-1, len(Transform._fields))
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_file(path, content.getvalue())


class Chunk:
    """Reads only the arrays that are asked for, and never a pickle."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _read(self, *names: str) -> list[Any]:
        try:
            with np.load(self.path, allow_pickle=False) as arrays:
                return [arrays[name] for name in names]
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise DetbenchError(
                f"{self.path}: is missing or damaged. Delete it, and resume the run to make it "
                "again."
            ) from None

    def facts(self) -> Facts:
        return msgspec.json.decode(self._read("facts")[0].tobytes(), type=Facts)

    def _packed(self, name: str) -> Packed:
        packed = Packed(*self._read(*(f"{name}.{column}" for column in Packed._fields)))
        rows = int(packed.counts.sum())
        # The kernels trust these shapes.
        if packed.xyxy.shape != (rows, 4) or {packed.scores.shape, packed.labels.shape} != {
            (rows,)
        }:
            raise DetbenchError(f"{self.path}: is damaged: its columns differ in length")
        return packed._replace(labels=packed.labels.astype(np.int64))

    def found(self, row: int) -> Packed:
        return self._packed(f"row{row}")

    def masks(self, row: int) -> list[bytes]:
        lines: list[bytes] = self._read(f"row{row}.masks")[0].tobytes().splitlines()
        return lines

    def timings(self, row: int) -> Floats:
        timings: Floats = self._read(f"row{row}.timings")[0]
        return timings

    def candidates(self) -> Candidates:
        return Candidates(list(self._packed("candidates").photos()), self._read("transforms")[0])
