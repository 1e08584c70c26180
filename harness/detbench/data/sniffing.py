"""Peek at parts of files, so that their format can be detected without parsing them."""

import mmap
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

PEEK_BYTES = 1 << 16  # Set by judgement: this much is read from each end of a file.
PEEKED_FILES = 5  # Set by judgement: this many files are read from each folder.
# This matches a JSON score such as 0.87 or 5e-3. It skips 0 and 1, which true labels may have too.
_SCORE = re.compile(rb'"(score|confidence)"\s*:\s*"?(0?\.\d*[1-9]|\d(\.\d+)?e-)')


def peek(path: Path, *suffixes: str) -> bytes:
    """Return the first and last `PEEK_BYTES` of a file, or b"" unless it has one of `suffixes`."""
    if not path.name.lower().endswith(suffixes) or not path.is_file():
        return b""
    with open(path, "rb") as file:
        start = file.read(PEEK_BYTES)
        file.seek(max(len(start), path.stat().st_size - PEEK_BYTES))
        return start + file.read()


def has_keys(content: bytes, *keys: str) -> bool:
    """Return whether every one of `keys` appears as a key, at any depth, in a piece of JSON."""
    return all(re.search(rb'"%b"\s*:' % key.encode(), content) for key in keys)


def peek_folder(folder: Path, suffix: str) -> Iterator[bytes]:
    """Return the `peek` of the first few non-blank files with `suffix` directly inside `folder`."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    paths = (folder / name for name in names if name.lower().endswith(suffix) and name[0] != ".")
    contents = (peek(path, suffix) for path in paths)
    return islice(filter(bytes.strip, contents), PEEKED_FILES)


def has_scores(path: Path) -> bool:
    """Return whether a JSON file has a fractional score anywhere. For a folder, peek at files."""
    if not path.is_file():
        return any(map(_SCORE.search, peek_folder(path, ".json")))
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        offsets = (content.find(key) for key in (b'"score"', b'"confidence"'))
        return any(_SCORE.search(content, offset) for offset in offsets if offset >= 0)
