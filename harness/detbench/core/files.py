"""Reading files with errors that name them, and writing files that are never half there."""

import codecs
import errno
import hashlib
import math
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from detbench.core.errors import DetbenchError, some_of

Record = TypeVar("Record")

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAX_JSON_BYTES = 4 << 30
MAX_TABLE_BYTES = 2 << 30
MAX_TEXT_BYTES = 256 << 20
MAX_CONFIG_BYTES = 2 << 20
SCRATCH_PREFIX = ".detbench-unfinished-"
SCRATCH_NAME_CHARACTERS = 50  # of the real name, so that a scratch name stays within 255 bytes


def read_bytes(path: Path | str, limit: int) -> bytes:
    """A file's content, without a UTF-8 byte order mark."""
    try:
        with open(path, "rb", buffering=0) as file:
            require_size(path, os.fstat(file.fileno()).st_size, limit)
            return file.readall().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise DetbenchError(f"{path}: {error.strerror}") from None


def require_size(path: Path | str, size: int, limit: int) -> None:
    if size > limit:
        raise DetbenchError(f"{path}: larger than the limit of {limit >> 20} MB")


def decode_text(content: bytes, path: Path | str) -> str:
    """UTF-8 text, or an error that gives the line."""
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DetbenchError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def read_text(path: Path | str, limit: int = MAX_TEXT_BYTES) -> str:
    """A UTF-8 file's text."""
    return decode_text(read_bytes(path, limit), path)


def read_record(path: Path, kind: type[Record]) -> Record:
    """A TOML or JSON file, checked against `kind`."""
    try:
        if path.suffix == ".toml":
            return msgspec.toml.decode(read_text(path, MAX_CONFIG_BYTES), type=kind)
        return msgspec.json.decode(read_text(path), type=kind, strict=False)
    except msgspec.DecodeError as error:
        raise DetbenchError(f"{path}: {error}") from None
    except RecursionError:
        raise DetbenchError(f"{path}: nested too deeply") from None


@contextmanager
def naming(path: Path, scratch: Path | None = None) -> Iterator[None]:
    """Make an `OSError` from writing `path`, or the `scratch` that stands in for it, name `path`.

    A failed write names no file, and a failed copy names its source first. An error that names
    some other file keeps that name.
    """
    try:
        yield
    except OSError as error:
        named = error.filename2 or error.filename
        if named is None and error.errno in DISK_FULL:
            error.filename = str(path)
        elif scratch and isinstance(named, str | Path) and Path(named).is_relative_to(scratch):
            error.filename = str(path / Path(named).relative_to(scratch))
            del error.filename2
        raise


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is whole.

    If `durable`, it is also on the disk by then, so that a power cut cannot leave it empty.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    ending = path.name[-SCRATCH_NAME_CHARACTERS:]
    scratch = path.with_name(f"{SCRATCH_PREFIX}{uuid.uuid4().hex[:8]}-{ending}")
    try:
        with naming(path, scratch):
            yield scratch
            if durable:
                with open(scratch, "rb+") as file:
                    os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        with suppress(OSError):  # which would hide the error that matters
            scratch.unlink()


def require_no_files(folder: Path) -> None:
    """Refuse an `--out` that holds anything but the `lost+found` of a new file system."""
    names = os.listdir(folder) if folder.is_dir() else []
    held = sorted(name for name in names if name != "lost+found")
    if held or (folder.exists() and not folder.is_dir()):
        example = f" (it holds {some_of(held, 2)})" if held else ""
        raise DetbenchError(
            f"{folder}: is not an empty folder{example}. Empty it, or give another --out."
        )


@contextmanager
def output_folder(folder: Path) -> Iterator[None]:
    """Make an empty `--out` and show that it can be written, before any long work starts.

    It may be a link or a mount point. Folders that this made are removed if they stay empty.
    """

    def remove_if_empty(place: Path) -> None:
        with suppress(OSError):
            place.rmdir()

    with ExitStack() as cleanup:
        try:
            require_no_files(folder)
            target = Path(os.path.realpath(folder))
            for place in (*reversed(target.parents), target):
                if not place.exists():
                    place.mkdir(exist_ok=True)
                    cleanup.callback(remove_if_empty, place)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"0")
        except OSError as error:
            raise DetbenchError(
                f"{folder}: cannot be written ({error.strerror}). Give another --out."
            ) from None
        yield


def write_file(path: Path, content: bytes | str, durable: bool = True) -> None:
    """Replace a file in one step."""
    with replacing(path, durable) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_record(path: Path, record: object) -> None:
    """Replace a file with a record, as TOML or indented JSON."""
    if path.suffix == ".toml":
        write_file(path, msgspec.toml.encode(record))
    else:
        content = msgspec.json.encode(_with_spelled_floats(msgspec.to_builtins(record)))
        write_file(path, msgspec.json.format(content, indent=1) + b"\n")


def _with_spelled_floats(value: Any) -> Any:
    """Write NaN and infinity as text, which `read_record` reads back. JSON has neither."""
    if isinstance(value, dict):
        return {key: _with_spelled_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_spelled_floats(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def file_digest(path: Path | str) -> str:
    """The SHA-256 of a file."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: object) -> str:
    """A short hash of plain data and records. The order of a mapping's keys does not count."""
    return hashlib.sha256(msgspec.msgpack.encode(value, order="deterministic")).hexdigest()[:16]


def files_below(folder: Path) -> list[Path]:
    """Every file in a folder and its subfolders, in order, less hidden ones and Python's caches."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.is_file())
