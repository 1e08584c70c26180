"""The records that a worker produces, and the checksummed files that hold them.

A chunk is the boxes or the call times of a few images. Each is stored as soon as it arrives, so an
interrupted run loses little. Candidates are a detector's boxes before NMS.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from detbench.core.arrays import Ints
from detbench.core.detections import Detections
from detbench.core.files import write_file
from detbench.core.machine import Load
from detbench.models.detector import STAGES
from detbench.models.imports import Import
from detbench.runs.store.outcome import Execution
from detbench.suppression.replay import Candidates, Packed

Chunk = TypeVar("Chunk")

CALL_COLUMNS = ("image", "photos", *(f"{stage}_ms" for stage in STAGES), "total_ms")
"""A timed call's first image (a dataset position), its number of images, and its times."""
CHECKSUM_BYTES = 4  # the size of a CRC-32


class Description(msgspec.Struct, kw_only=True):
    """What a worker learnt about a detector by loading it."""

    class_names: list[str]
    execution: Execution
    has_candidates: bool = False
    """Whether the detector's stages ran separately, so that its NMS can be replayed."""
    imports: dict[str, Import] = {}
    notes: list[str] = []


class BoxChunk(msgspec.Struct, kw_only=True):
    """The final boxes of some images, or their candidates. The arrays are stored as raw bytes."""

    images: list[int]
    """The images' positions in the dataset."""
    counts: list[int]
    """The number of boxes in each image."""
    is_float32: bool
    xyxy: bytes
    scores: bytes
    labels: bytes
    masks: list[bytes] = []
    transforms: list[list[float]] = []
    """For candidates, each image's transform from the network's pixels back to its own."""
    score_floor: float = -math.inf
    """For candidates, the score threshold below which no box was decoded."""

    @classmethod
    def of(cls, images: Sequence[int], found: Sequence[Detections]) -> "BoxChunk":
        """Pack the detections of the images at these dataset positions."""
        packed = Packed.of(found)
        return cls(
            images=list(images),
            counts=packed.counts.tolist(),
            is_float32=packed.xyxy.dtype == np.float32,
            xyxy=packed.xyxy.tobytes(),
            scores=packed.scores.tobytes(),
            labels=packed.labels.astype(np.int32).tobytes(),
        )

    def packed(self) -> Packed:
        """Return the boxes as arrays.

        Columns of unequal length raise `ValueError` here, since the NMS kernels do not check
        bounds.
        """
        dtype: Any = np.float32 if self.is_float32 else np.float64
        box_count = sum(self.counts)
        return Packed(
            np.array(self.counts, np.int64).reshape(len(self.images)),
            np.frombuffer(bytearray(self.xyxy), dtype).reshape(box_count, 4),
            np.frombuffer(bytearray(self.scores), dtype).reshape(box_count),
            np.frombuffer(self.labels, np.int32).reshape(box_count).astype(np.int64),
        )


class Conditions(msgspec.Struct, kw_only=True):
    """The hardware on which some calls were timed, and the state of the process and machine."""

    hardware: str
    cores: int
    allocator: str
    load_s: float
    first_call_ms: float = math.nan
    peak_mb: float = math.nan
    gpu_peak_mb: float = math.nan
    gpu_flags: list[str] = []
    load: Load = msgspec.field(default_factory=Load)


class TimeChunk(msgspec.Struct):
    """The timed calls on some images."""

    conditions: Conditions
    calls: list[list[float]]
    """One list per call, with the values of `CALL_COLUMNS`."""
    first_shape_ms: list[float] = []
    """The time of the first call on each new input shape. These calls are not in `calls`."""


def gather_candidates(chunks: Iterable[BoxChunk], images: Ints) -> Candidates:
    """Collect the candidates of the images at these dataset positions, in that order."""
    found: dict[int, Detections] = {}
    transforms: dict[int, list[float]] = {}
    score_floor = -math.inf
    for chunk in chunks:
        found.update(zip(chunk.images, chunk.packed().images(), strict=True))
        transforms.update(zip(chunk.images, chunk.transforms, strict=True))
        score_floor = max(score_floor, chunk.score_floor)
    wanted = images.tolist()
    wanted_transforms = np.array([transforms[image] for image in wanted])
    return Candidates([found[image] for image in wanted], wanted_transforms, score_floor)


def write_chunk(path: Path, chunk: object) -> None:
    """Write a record with its checksum, so that a file cut short by a crash reads as missing."""
    content = msgspec.msgpack.encode(chunk)
    write_file(path, content + zlib.crc32(content).to_bytes(CHECKSUM_BYTES), durable=False)


def read_chunk(path: Path, record_type: type[Chunk]) -> Chunk | None:
    """Return the record in a file, or `None` if the file is missing or damaged."""
    try:
        stored = memoryview(path.read_bytes())
        content = stored[:-CHECKSUM_BYTES]
        checksum = stored[-CHECKSUM_BYTES:]
        if zlib.crc32(content) != int.from_bytes(checksum):
            return None
        return msgspec.msgpack.decode(content, type=record_type)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
