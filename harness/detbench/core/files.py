"""Read files with errors that name them, and write files atomically.

A scratch path is a temporary file or folder that is renamed into place once it is complete. A
record is a msgspec struct, or plain data, that is stored as JSON or TOML.
"""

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

# The error numbers for a full disk, a full quota and a limit on file size.
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Set by judgement: limits on input files, so that a wrong file gives an error instead of filling
# the memory. The first two are for the label and prediction files that `detbench.data` reads.
MAX_JSON_BYTES = 4 << 30
MAX_TABLE_BYTES = 2 << 30
MAX_TEXT_BYTES = 256 << 20
MAX_CONFIG_BYTES = 2 << 20
SCRATCH_PREFIX = ".detbench-unfinished-"
# A scratch name keeps this much of the real name. At up to 4 bytes a character, the whole stays
# within the 255 bytes that a file name may have.
SCRATCH_NAME_CHARACTERS = 50


def read_bytes(path: Path | str, limit: int) -> bytes:
    """Read a file of at most `limit` bytes, dropping any UTF-8 byte order mark."""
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
    """Decode UTF-8, or raise an error that gives the file and the line."""
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DetbenchError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def read_text(path: Path | str, limit: int = MAX_TEXT_BYTES) -> str:
    """Read a UTF-8 file of at most `limit` bytes."""
    return decode_text(read_bytes(path, limit), path)


def read_record(path: Path, kind: type[Record]) -> Record:
    """Read a TOML or JSON file, by its suffix, and validate it as the type `kind`."""
    try:
        if path.suffix == ".toml":
            return msgspec.toml.decode(read_text(path, MAX_CONFIG_BYTES), type=kind)
        # `strict=False` reads the strings "nan" and "inf" from `write_record` back as floats.
        return msgspec.json.decode(read_text(path), type=kind, strict=False)
    except msgspec.DecodeError as error:
        raise DetbenchError(f"{path}: {error}") from None
    except RecursionError:
        raise DetbenchError(f"{path}: nested too deeply") from None


@contextmanager
def naming(path: Path, scratch: Path | None = None) -> Iterator[None]:
    """Make an `OSError` from writing `path`, or its `scratch` stand-in, name `path`.

    Left alone, a failed write names no file, and a failed copy names its source first. An error
    that names some other file keeps that name. `scratch` may be a file or a folder.
    """
    try:
        yield
    except OSError as error:
        # `filename2` is the destination of a failed copy or rename.
        blamed_file = error.filename2 or error.filename
        # Only a full disk is sure to come from a write. Other nameless errors may be from a read.
        if blamed_file is None and error.errno in DISK_FULL:
            error.filename = str(path)
        elif (
            scratch
            and isinstance(blamed_file, str | Path)
            and Path(blamed_file).is_relative_to(scratch)
        ):
            error.filename = str(path / Path(blamed_file).relative_to(scratch))
            del error.filename2  # setting it to None would print "-> None"
        raise


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield the path of a scratch file, and rename it to `path` if the block succeeds.

    If `durable`, it is flushed to the disk first, so that a power cut cannot leave `path` empty.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # The end of the name is kept because it holds the suffix, which says the file's format.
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
        with suppress(OSError):  # a failure to clean up must not hide the original error
            scratch.unlink()


def _require_empty(folder: Path) -> None:
    """Refuse an `--out` that holds anything but the `lost+found` of a new file system."""
    names = os.listdir(folder) if folder.is_dir() else []
    contents = sorted(name for name in names if name != "lost+found")
    if contents or (folder.exists() and not folder.is_dir()):
        example = f" (it holds {some_of(contents, 2)})" if contents else ""
        raise DetbenchError(
            f"{folder}: is not an empty folder{example}. Empty it, or give another --out."
        )


@contextmanager
def output_folder(folder: Path) -> Iterator[None]:
    """Create an empty `--out` folder and test that it can be written, before long work starts.

    The folder may be a link or a mount point. On exit, any folder that this created is removed if
    it is still empty.
    """

    def remove_if_empty(directory: Path) -> None:
        with suppress(OSError):
            directory.rmdir()

    with ExitStack() as cleanup:
        try:
            _require_empty(folder)
            target = Path(os.path.realpath(folder))
            for directory in (*reversed(target.parents), target):
                if not directory.exists():
                    directory.mkdir(exist_ok=True)
                    cleanup.callback(remove_if_empty, directory)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"0")
        except OSError as error:
            raise DetbenchError(
                f"{folder}: cannot be written ({error.strerror}). Give another --out."
            ) from None
        yield


def write_file(path: Path, content: bytes | str, durable: bool = True) -> None:
    """Write a file atomically, creating its folder if needed."""
    with replacing(path, durable) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_record(path: Path, record: object) -> None:
    """Write a record atomically, as TOML or as indented JSON by the path's suffix."""
    if path.suffix == ".toml":
        write_file(path, msgspec.toml.encode(record))
    else:
        content = msgspec.json.encode(_non_finite_as_text(msgspec.to_builtins(record)))
        write_file(path, msgspec.json.format(content, indent=1) + b"\n")


def _non_finite_as_text(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with strings that `read_record` reads back."""
    if isinstance(value, dict):
        return {key: _non_finite_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_non_finite_as_text(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def file_digest(path: Path | str) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: object) -> str:
    """Return a short hash of plain data or records, which ignores the order of mapping keys."""
    return hashlib.sha256(msgspec.msgpack.encode(value, order="deterministic")).hexdigest()[:16]


def files_below(folder: Path) -> list[Path]:
    """Return the sorted files in a folder and its subfolders, without hidden files or bytecode."""
    paths = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in paths if path.is_file())
