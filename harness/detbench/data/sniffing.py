"""Quick looks at files, to tell what they are."""

import mmap
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

PEEK_BYTES, PEEKED_FILES = 1 << 16, 5
_SCORE = re.compile(rb'"(score|confidence)"\s*:\s*"?(0?\.\d*[1-9]|\d(\.\d+)?e-)')


def ends_of(path: Path, *suffixes: str) -> bytes:
    """The start and the end of a file with one of these suffixes; nothing for anything else."""
    if not path.name.lower().endswith(suffixes) or not path.is_file():
        return b""
    with open(path, "rb") as file:
        start = file.read(PEEK_BYTES)
        file.seek(max(len(start), path.stat().st_size - PEEK_BYTES))
        return start + file.read()


def has_keys(content: bytes, *keys: str) -> bool:
    """Whether some JSON has all these keys."""
    return all(re.search(rb'"%b"\s*:' % key.encode(), content) for key in keys)


def first_files(folder: Path, suffix: str) -> Iterator[tuple[Path, bytes]]:
    """A few of a folder's own files that are not empty, each with its ends."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    paths = (folder / name for name in names if name.lower().endswith(suffix) and name[0] != ".")
    with_ends = ((path, ends_of(path, suffix)) for path in paths)
    return islice(((path, ends) for path, ends in with_ends if ends.strip()), PEEKED_FILES)


def has_scores(path: Path) -> bool:
    """Whether a JSON file gives scores between 0 and 1 anywhere."""
    if not path.is_file():
        return any(_SCORE.search(ends) for _, ends in first_files(path, ".json"))
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        places = (content.find(key) for key in (b'"score"', b'"confidence"'))
        return any(_SCORE.search(content, place) for place in places if place >= 0)
