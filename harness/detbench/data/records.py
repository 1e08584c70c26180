"""JSON records to columns, quickly; and a slower second look that words an error well."""

import gc
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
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
NO_MASK = msgspec.Raw()
NO_BOX = (0.0, 0.0, 0.0, 0.0)
NOT_FIELDS = {"id", "file_name", "width", "height", "coco_url", "flickr_url"}
Record = TypeVar("Record")

_PACKED_BOX = np.dtype([("tag", "u1"), ("sides", [("tag", "u1"), ("value", ">f8")], 4)])


class Codes:
    """Numbers the distinct values of a column in order of first appearance."""

    def __init__(self) -> None:
        self._code: dict[Any, int] = defaultdict(count().__next__)

    def of(self, values: Iterable[Any], length: int) -> Ints:
        return np.fromiter(map(self._code.__getitem__, values), np.int32, length)

    @property
    def values(self) -> list[Any]:
        return list(self._code)


@contextmanager
def collection_paused() -> Iterator[None]:
    """Rows form no cycles, and looking for some among millions takes ever longer."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def column(rows: Sequence[Any], field: str, dtype: Any) -> Any:
    """One field of every row."""
    return np.fromiter(map(attrgetter(field), rows), dtype, len(rows))


def field_columns(rows: Sequence[Mapping[str, Any]], skipped: Set[str]) -> dict[str, list[Any]]:
    """A column for each key that holds single values. Those of a nested object count too."""
    columns: dict[str, list[Any]] = {}
    for name in sorted(set().union(*rows) - skipped):
        values = [row.get(name) for row in rows]
        kinds = set(map(type, values))
        if dict in kinds:
            nested = [value if type(value) is dict else {} for value in values]
            columns = field_columns(nested, skipped) | columns
        elif list not in kinds:
            columns[name] = values
    return columns


def box_column(rows: Sequence[Any]) -> Floats:
    """The `bbox` of every row. MessagePack gives floats a fixed width, which NumPy can view."""
    packed = msgspec.msgpack.encode([row.bbox for row in rows])
    boxes = np.frombuffer(
        packed, _PACKED_BOX, offset=len(packed) - len(rows) * _PACKED_BOX.itemsize
    )
    return boxes["sides"]["value"].astype(np.float64)


def whole_id(value: Any, source: object) -> int | str:
    """An id as an integer or text."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | np.integer):
        return int(value)
    if not (isinstance(value, float | np.floating) and value % 1 == 0 and -(2**53) < value < 2**53):
        raise DetbenchError(f"{source}: the id {value!r} is not exactly an integer, nor text")
    return int(value)


def read_json(path: Path | str, kind: type[Record], expected: str) -> Record:
    """A JSON file, checked against `kind`."""
    content = read_bytes(path, MAX_JSON_BYTES)
    try:
        return msgspec.json.decode(content, type=kind, strict=False)
    except (ValueError, RecursionError) as error:
        parse_slowly(content, path)
        blame_file(path, expected, error)


def parse_slowly(content: bytes, path: Path | str) -> Any:
    """Parse with the standard library, which gives lines and columns, and reads NaN."""
    try:
        return json.loads(decode_text(content, path))
    except json.JSONDecodeError as error:
        ends = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the file ends too soon" if ends else error.msg.lower()
        raise DetbenchError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {cause}"
        ) from None
    except RecursionError:
        raise DetbenchError(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise DetbenchError(f"{path}: {error}") from None


def blame_row(rows: Any, kind: type, noun: str, path: Path) -> None:
    """Raise for the first row that is not a valid `kind`."""
    for position, row in enumerate(rows if isinstance(rows, list) else []):
        try:
            if isinstance(row, dict):
                _require_finite(row)
            msgspec.json.decode(msgspec.json.encode(row), type=kind, strict=False)
        except ValueError as error:
            known = row if isinstance(row, dict) else {}
            ids = ", ".join(f"{key} {known[key]!r}" for key in ("id", "image_id") if key in known)
            where = f"{noun} {position + 1}" + (f" ({ids})" if ids else "")
            raise DetbenchError(f"{path}: {where}: {str(error).replace('$.', '')}") from None


def _require_finite(row: dict[str, Any]) -> None:
    for key, value in row.items():
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, float) and not math.isfinite(number):
                raise ValueError(f"{key} is {value}; NaN and infinity are not allowed")


def blame_file(path: Path | str, expected: str, error: Exception) -> NoReturn:
    """Raise for a file whose overall shape is wrong."""
    raise DetbenchError(f"{path}: not {expected}: {error}") from None


def first_bad_box(xywh: Floats) -> tuple[int, str] | None:
    """The first row whose box cannot be scored, and why."""
    if not np.isfinite(xywh).all():
        row, cause = int(np.argmin(np.isfinite(xywh).all(1))), "is NaN or infinite"
    elif len(xywh) and max(xywh.max(), -xywh.min()) > MAX_COORDINATE:
        row, cause = int(np.abs(xywh).max(1).argmax()), "is far outside any image"
    elif len(xywh) and min(xywh[:, 2].min(), xywh[:, 3].min()) < 0:
        row, cause = int(np.argmax((xywh[:, 2:] < 0).any(1))), "has a negative width or height"
    else:
        return None
    return row, f"the box {xywh[row].tolist()} (x, y, width, height) {cause}"


def mask_column(rows: Sequence[Any]) -> Any:
    """Each row's segmentation, still as JSON; or `None` if no row has one."""
    return column(rows, "segmentation", object) if any(row.segmentation for row in rows) else None
