"""All that crosses between a run and its worker processes."""

import math
from collections.abc import Sequence
from typing import IO, Any, Literal, TypeAlias

import msgspec

from detbench.core.arrays import Floats
from detbench.models.fingerprint import Fingerprint
from detbench.models.setting import Setting, Task
from detbench.runs.store.chunks import BoxChunk, Description, TimeChunk

LENGTH_BYTES = 8


class JobRow(msgspec.Struct):
    number: int
    setting: Setting
    fingerprint: Fingerprint


class JobChunk(msgspec.Struct):
    start: int
    images: list[int]
    paths: list[str]


class ExtraCalls(msgspec.Struct):
    """More timed calls after the last chunk, so that a tail latency can be shown."""

    images: JobChunk
    """To go through again and again."""
    offers: list[tuple[int, float]]
    """A number of calls, and the seconds that they may take. The first that fits is taken."""


class Job(msgspec.Struct, kw_only=True):
    """One process's work: some images, for rows that share a network pass."""

    network_pass: int
    rows: list[JobRow]
    task: Task
    scored_names: list[str]
    """Every class name that a prediction may have and be scored."""
    chunks: list[JobChunk]
    repeat: int
    """Counted from 1; or 0, for a search's sample."""
    is_timed: bool
    keeps_boxes: bool
    keeps_candidates: bool
    timeout: float
    extra_calls: ExtraCalls | None = None
    count_flops_on: str | None = None
    give_up_ms: float = math.inf
    """If the first calls mostly take longer, their times are all that is sent."""
    is_restarted: bool = False
    accelerator: str = ""

    @property
    def setting(self) -> Setting:
        return self.rows[0].setting.without_nms

    @property
    def image_count(self) -> int:
        return sum(len(chunk.images) for chunk in self.chunks)


class Progress(msgspec.Struct, tag=True):
    images: int = 0
    text: str = ""
    may_compile: bool = False
    """Whether the next call may take as long as loading."""


class Printed(msgspec.Struct, tag=True):
    """What the worker's process has written to its standard streams."""

    text: str


class Described(msgspec.Struct, tag=True):
    """Sent before the first chunk, and again whenever it changes."""

    rows: dict[int, Description]


class Measured(msgspec.Struct, tag=True):
    """One chunk, by row."""

    start: int
    boxes: dict[int, BoxChunk]
    times: dict[int, TimeChunk]
    candidates: BoxChunk | None


class Refused(msgspec.Struct, tag=True):
    """One row cannot run, though the others can."""

    row: int
    status: Literal["skipped", "failed"]
    reason: str


class Ended(msgspec.Struct, tag=True):
    """The last word."""

    status: Literal["done", "restart", "skipped", "failed", "disk full"]
    reason: str = ""
    cause: str = ""
    """Of a skip, as in `Unsupported`."""


Message: TypeAlias = Progress | Printed | Described | Measured | Refused | Ended


def mostly_over(calls: Sequence[float] | Floats, limit: float) -> bool:
    """Whether a few calls are enough to give up: three over, and two more for each that is not."""
    over = sum(call > limit for call in calls)
    return bool(over >= 3 + 2 * (len(calls) - over))


def send(pipe: IO[bytes], record: object) -> None:
    content = msgspec.msgpack.encode(record)
    pipe.write(len(content).to_bytes(LENGTH_BYTES) + content)
    pipe.flush()


def receive(pipe: IO[bytes], kind: Any) -> Any:
    """The next record, or `None` if the other side has gone."""
    length = int.from_bytes(pipe.read(LENGTH_BYTES))
    content = pipe.read(length)
    return msgspec.msgpack.decode(content, type=kind) if len(content) == length > 0 else None
