"""What a worker hands over for a few images, and the files that hold it."""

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
CHECKSUM_BYTES = 4


class Description(msgspec.Struct, kw_only=True):
    """What loading a setting showed."""

    class_names: list[str]
    execution: Execution
    has_candidates: bool = False
    """Whether its stages were run apart, so that NMS can be replayed."""
    imports: dict[str, Import] = {}
    notes: list[str] = []


class BoxChunk(msgspec.Struct, kw_only=True):
    """The final boxes of some images, or their candidates before NMS."""

    images: list[int]
    """Positions in the dataset."""
    counts: list[int]
    is_float32: bool
    xyxy: bytes
    scores: bytes
    labels: bytes
    masks: list[bytes] = []
    transforms: list[list[float]] = []
    """For candidates: each image's way back from the network's pixels."""
    score_floor: float = -math.inf
    """For candidates: none below it were decoded."""

    @classmethod
    def of(cls, images: Sequence[int], found: Sequence[Detections]) -> "BoxChunk":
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
        """Raises `ValueError` unless the columns fit together, which the kernels trust."""
        precision: Any = np.float32 if self.is_float32 else np.float64
        rows = sum(self.counts)
        return Packed(
            np.array(self.counts, np.int64).reshape(len(self.images)),
            np.frombuffer(bytearray(self.xyxy), precision).reshape(rows, 4),
            np.frombuffer(bytearray(self.scores), precision).reshape(rows),
            np.frombuffer(self.labels, np.int32).reshape(rows).astype(np.int64),
        )


class Conditions(msgspec.Struct, kw_only=True):
    """Where some calls were timed, and the state of that process and machine."""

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
    """Some timed calls."""

    conditions: Conditions
    calls: list[list[float]]
    """Each has the `CALL_COLUMNS`."""
    first_shape_ms: list[float] = []


def gather_candidates(chunks: Iterable[BoxChunk], images: Ints) -> Candidates:
    """From these chunks, the candidates of the images at these dataset positions, in that order."""
    found: dict[int, Detections] = {}
    transforms: dict[int, list[float]] = {}
    floor = -math.inf
    for chunk in chunks:
        found.update(zip(chunk.images, chunk.packed().images(), strict=True))
        transforms.update(zip(chunk.images, chunk.transforms, strict=True))
        floor = max(floor, chunk.score_floor)
    wanted = images.tolist()
    return Candidates([found[i] for i in wanted], np.array([transforms[i] for i in wanted]), floor)


def write_chunk(path: Path, chunk: object) -> None:
    """Write a record and its checksum. One that a crash cuts short reads as missing."""
    content = msgspec.msgpack.encode(chunk)
    write_file(path, content + zlib.crc32(content).to_bytes(CHECKSUM_BYTES), durable=False)


def read_chunk(path: Path, kind: type[Chunk]) -> Chunk | None:
    """The record in a file, or `None` if the file is missing or damaged."""
    try:
        stored = memoryview(path.read_bytes())
        content, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
        if zlib.crc32(content) != int.from_bytes(checksum):
            return None
        return msgspec.msgpack.decode(content, type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
