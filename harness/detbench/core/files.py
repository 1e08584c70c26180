"""Reading files with errors that name them, and writing files that are never half there."""

import codecs
import errno
import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from detbench.core.errors import DetbenchError

Record = TypeVar("Record")

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAX_JSON_BYTES = 4 << 30
MAX_TEXT_BYTES = 256 << 20
MAX_CONFIG_BYTES = 2 << 20


def read_bytes(path: Path | str, limit: int) -> bytes:
    """A file's content, without a UTF-8 byte order mark."""
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise DetbenchError(f"{path}: larger than the limit of {limit >> 20} MB")
            return file.readall().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise DetbenchError(f"{path}: {error.strerror}") from None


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
        return msgspec.json.decode(read_text(path), type=kind)
    except msgspec.DecodeError as error:
        raise DetbenchError(f"{path}: {error}") from None
    except RecursionError:
        raise DetbenchError(f"{path}: nested too deeply") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        with open(scratch, "rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno in DISK_FULL:
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    """Replace a file in one step."""
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_record(path: Path, record: object) -> None:
    """Replace a file with a record, as TOML or indented JSON."""
    if path.suffix == ".toml":
        write_file(path, msgspec.toml.encode(record))
    else:
        write_file(path, msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n")


def digest_of(path: Path) -> str:
    """The SHA-256 of a file, or of the files directly in a folder."""
    if path.is_dir():
        parts = [digest_of(child) for child in sorted(path.iterdir()) if child.is_file()]
        return hashlib.sha256("".join(parts).encode()).hexdigest()
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
