"""The records that pass between a run and its worker processes, and how they are sent.

The run sends one `Job`, and the worker answers with messages until it sends `Ended`. A row is one
detector under one setting, and rows that differ only in NMS share a network pass.
"""

import math
from collections.abc import Sequence
from typing import IO, Any, Literal, TypeAlias

import msgspec

from detbench.core.arrays import Floats
from detbench.models.fingerprint import Fingerprint
from detbench.models.setting import Setting, Task
from detbench.runs.store.chunks import BoxChunk, Description, TimeChunk

LENGTH_BYTES = 8  # each record is preceded by its length, as a 64-bit integer


class JobRow(msgspec.Struct):
    """A row to measure, with the fingerprint (hashes of weights and code) that it must have."""

    number: int
    setting: Setting
    fingerprint: Fingerprint


class JobChunk(msgspec.Struct):
    """A few images whose results are stored together: their dataset positions and their paths."""

    start: int
    """The index of the chunk's first image in the row's image order."""
    images: list[int]
    paths: list[str]


class ExtraCalls(msgspec.Struct):
    """More timed calls after the last chunk, so that a tail latency can be shown."""

    images: JobChunk
    """The images to cycle through."""
    targets: list[tuple[int, float]]
    """Pairs of a number of calls and the seconds that they may take. The first to fit is used."""


class Job(msgspec.Struct, kw_only=True):
    """One process's work: some images, for rows that share a network pass."""

    network_pass: int
    rows: list[JobRow]
    task: Task
    scored_names: list[str]
    """Every class name that a prediction may have and be scored."""
    chunks: list[JobChunk]
    repeat: int
    """Which timing of the rows this is, counted from 1. It is 0 for a search's sample."""
    is_timed: bool
    keeps_boxes: bool
    keeps_candidates: bool
    """Whether the boxes from before NMS are sent too."""
    timeout: float
    """The seconds for which the worker may stay silent once it has loaded the detector."""
    extra_calls: ExtraCalls | None = None
    count_flops_on: str | None = None
    """The path of an image to count FLOPs on, if they are wanted."""
    give_up_ms: float = math.inf
    """If most of the first calls take longer than this, the worker sends their times and stops."""
    is_restarted: bool = False
    """Whether an earlier process has already exported or compiled what the job needs."""
    accelerator: str = ""
    """The name of the GPU or other accelerator, if the job uses one."""

    @property
    def setting(self) -> Setting:
        """The setting that all the job's rows share, which leaves out their NMS."""
        return self.rows[0].setting.without_nms

    @property
    def image_count(self) -> int:
        return sum(len(chunk.images) for chunk in self.chunks)


class Progress(msgspec.Struct, tag=True):
    """How many images are done, or what the worker is doing. It also shows that it is alive."""

    images: int = 0
    text: str = ""
    may_compile: bool = False
    """Whether the next call may take as long as loading."""


class Printed(msgspec.Struct, tag=True):
    """What the worker's process has written to its standard streams."""

    text: str


class Described(msgspec.Struct, tag=True):
    """What was loaded, by row number. It is sent before the first chunk and after any change."""

    rows: dict[int, Description]


class Measured(msgspec.Struct, tag=True):
    """The results of one chunk. Boxes and times are by row number, and candidates are shared."""

    start: int
    boxes: dict[int, BoxChunk]
    times: dict[int, TimeChunk]
    candidates: BoxChunk | None


class Refused(msgspec.Struct, tag=True):
    """One row cannot run, though the job's other rows can."""

    row: int
    status: Literal["skipped", "failed"]
    reason: str


class Ended(msgspec.Struct, tag=True):
    """The worker's final status message. "restart" asks for the job to run in a fresh process."""

    status: Literal["done", "restart", "skipped", "failed", "disk full"]
    reason: str = ""
    cause: str = ""
    """For a skip, the `cause` of the `Unsupported` error."""


Message: TypeAlias = Progress | Printed | Described | Measured | Refused | Ended


def mostly_over(calls: Sequence[float] | Floats, limit: float) -> bool:
    """Return whether enough calls exceed a limit to give up: three, plus two per call within it."""
    over = sum(call > limit for call in calls)
    return bool(over >= 3 + 2 * (len(calls) - over))


def send(pipe: IO[bytes], record: object) -> None:
    """Write a record to a pipe as MessagePack, preceded by its length."""
    content = msgspec.msgpack.encode(record)
    pipe.write(len(content).to_bytes(LENGTH_BYTES) + content)
    pipe.flush()


def receive(pipe: IO[bytes], record_type: Any) -> Any:
    """Read the next record from a pipe, or return `None` if the other side has gone."""
    length = int.from_bytes(pipe.read(LENGTH_BYTES))
    content = pipe.read(length)
    return msgspec.msgpack.decode(content, type=record_type) if len(content) == length > 0 else None
