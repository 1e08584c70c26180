"""Decode JSON records into NumPy columns, and explain what is wrong when decoding fails.

A row is one decoded record, such as a COCO annotation. Files are decoded with msgspec, which is
fast. Only after a failure are they parsed again, slowly, to find the line or the row at fault.
"""

import gc
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any, NoReturn, TypeAlias, TypeVar

import msgspec
import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.detections import MAX_COORDINATE
from detbench.core.errors import DetbenchError
from detbench.core.files import MAX_JSON_BYTES, decode_text, read_bytes

RawId: TypeAlias = int | str | float  # float because data frames write 3 as 3.0
Box: TypeAlias = tuple[float, float, float, float]
NO_MASK = msgspec.Raw()  # the default for a key whose value is kept as undecoded JSON
NO_BOX = (0.0, 0.0, 0.0, 0.0)
# These keys of an image's record are not metadata that the images could be sliced by.
NOT_FIELDS = {"id", "file_name", "width", "height", "coco_url", "flickr_url"}
Record = TypeVar("Record")

# MessagePack's layout of four floats: an array tag, then a tag and a big-endian double for each.
_PACKED_BOX = np.dtype([("tag", "u1"), ("sides", [("tag", "u1"), ("value", ">f8")], 4)])


class Codes:
    """A categorical encoder, which numbers distinct values from 0 in order of first appearance."""

    def __init__(self) -> None:
        self._code: dict[Any, int] = defaultdict(count().__next__)

    def of(self, values: Iterable[Any], length: int) -> Ints:
        """Return the int32 code of each of the `length` values, and give new values new codes."""
        return np.fromiter(map(self._code.__getitem__, values), np.int32, length)

    @property
    def values(self) -> list[Any]:
        """Return the distinct values so far, indexed by their codes."""
        return list(self._code)


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Pause Python's cyclic garbage collector.

    Decoded rows form no cycles, and the collector's scans get ever slower among millions of them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def column(rows: Sequence[Any], field: str, dtype: Any) -> Any:
    """Return the attribute `field` of every row as an array."""
    return np.fromiter(map(attrgetter(field), rows), dtype, len(rows))


def field_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Turn the metadata of each image into a column per key, with `None` for a missing value.

    Keys that hold lists are dropped. The keys of a nested object become columns too, unless the
    outer record has the same key.
    """
    columns: dict[str, list[Any]] = {}
    for name in sorted(set().union(*rows) - NOT_FIELDS):
        values = [row.get(name) for row in rows]
        kinds = set(map(type, values))
        if dict in kinds:
            nested = [value if type(value) is dict else {} for value in values]
            columns = field_columns(nested) | columns
        elif list not in kinds:
            columns[name] = values
    return columns


def box_column(rows: Sequence[Any]) -> Floats:
    """Return the `bbox` of every row, as a float64 array of shape (N, 4).

    For speed, the boxes go through MessagePack, whose fixed-width floats NumPy can view directly.
    The offset skips the header of the outer list.
    """
    packed = msgspec.msgpack.encode([row.bbox for row in rows])
    boxes = np.frombuffer(
        packed, _PACKED_BOX, offset=len(packed) - len(rows) * _PACKED_BOX.itemsize
    )
    return boxes["sides"]["value"].astype(np.float64)


def integer_or_text_id(value: Any, source: object) -> int | str:
    """Return an id as an integer or as text. A float must be a whole number below 2**53."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | np.integer):
        return int(value)
    if not (isinstance(value, float | np.floating) and value % 1 == 0 and -(2**53) < value < 2**53):
        raise DetbenchError(f"{source}: the id {value!r} is not exactly an integer, nor text")
    return int(value)


def read_json(path: Path | str, kind: type[Record], expected: str) -> Record:
    """Decode a JSON file as the type `kind`. `expected` describes that type in error messages."""
    content = read_bytes(path, MAX_JSON_BYTES)
    try:
        return msgspec.json.decode(content, type=kind, strict=False)
    except (ValueError, RecursionError) as error:
        parse_with_stdlib(content, path)  # raises a more exact error if the JSON itself is invalid
        raise_for_bad_file(path, expected, error)


def parse_with_stdlib(content: bytes, path: Path | str) -> Any:
    """Parse JSON with the standard library, which reports lines and columns and accepts NaN."""
    try:
        return json.loads(decode_text(content, path))
    except json.JSONDecodeError as error:
        is_truncated = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the file ends too soon" if is_truncated else error.msg.lower()
        raise DetbenchError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {cause}"
        ) from None
    except RecursionError:
        raise DetbenchError(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise DetbenchError(f"{path}: {error}") from None


def raise_for_bad_row(rows: Any, kind: type, noun: str, path: Path) -> None:
    """Raise an error for the first row that is not a valid `kind`. The message calls it `noun`."""
    for position, row in enumerate(rows if isinstance(rows, list) else []):
        try:
            if isinstance(row, dict):
                _require_finite(row)
            msgspec.json.decode(msgspec.json.encode(row), type=kind, strict=False)
        except ValueError as error:
            record = row if isinstance(row, dict) else {}
            ids = ", ".join(f"{key} {record[key]!r}" for key in ("id", "image_id") if key in record)
            where = f"{noun} {position + 1}" + (f" ({ids})" if ids else "")
            raise DetbenchError(f"{path}: {where}: {str(error).replace('$.', '')}") from None


def _require_finite(row: dict[str, Any]) -> None:
    for key, value in row.items():
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, float) and not math.isfinite(number):
                raise ValueError(f"{key} is {value}; NaN and infinity are not allowed")


def raise_for_bad_file(path: Path | str, expected: str, error: Exception) -> NoReturn:
    """Raise an error that says the file as a whole does not have the `expected` structure."""
    raise DetbenchError(f"{path}: not {expected}: {error}") from None


def first_bad_box(xywh: Floats) -> tuple[int, str] | None:
    """Return the index of an invalid box in an (N, 4) array and the cause, or `None`.

    Non-finite values are reported first, then the largest coordinate if it is absurdly large, and
    then negative sizes.
    """
    if not len(xywh):
        return None
    if not np.isfinite(xywh).all():
        row = np.argmin(np.isfinite(xywh).all(1))
        cause = "is NaN or infinite"
    elif max(xywh.max(), -xywh.min()) > MAX_COORDINATE:
        row = np.abs(xywh).max(1).argmax()
        cause = "is far outside any image"
    elif min(xywh[:, 2].min(), xywh[:, 3].min()) < 0:
        row = np.argmax((xywh[:, 2:] < 0).any(1))
        cause = "has a negative width or height"
    else:
        return None
    return int(row), f"the box {xywh[row].tolist()} (x, y, width, height) {cause}"


def mask_column(rows: Sequence[Any]) -> Any:
    """Return each row's `segmentation` as undecoded JSON, or `None` if no row has one."""
    return column(rows, "segmentation", object) if any(row.segmentation for row in rows) else None
