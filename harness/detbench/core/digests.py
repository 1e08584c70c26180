"""Hashes of files and values."""

import hashlib
import os
from pathlib import Path

import msgspec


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
