"""Each image's hash, size and thumbnail, remembered for as long as its file is untouched."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from detbench.core.deep_images import MAPPING_VERSION
from detbench.core.downloads import cache_folder
from detbench.core.errors import DetbenchError
from detbench.core.files import file_digest, value_digest, write_file
from detbench.core.images import read_small
from detbench.core.threads import in_blocks

SIDE = 32
VERSION = 1  # of how a summary is made
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Summary(msgspec.Struct, array_like=True, gc=False):
    stamp: tuple[int, int, int]
    """The file's size, and when its content and its entry last changed."""
    sha256: str
    """The file's hash; combined with the mapping's version if that changed this file's pixels."""
    size: tuple[int, int]
    """Upright width and height."""
    thumbnail: bytes
    """`SIDE` by `SIDE` grey pixels."""


def summarise(paths: Sequence[str]) -> list[Summary | DetbenchError]:
    """For each absolute path, a summary; or why the image cannot be read."""
    folders: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        folders[os.path.dirname(path)].append(path)
    stores = {folder: _store_for(folder) for folder in folders}
    known = {folder: _remembered(store) for folder, store in stores.items()}

    found: dict[str, Summary | DetbenchError] = {}
    for folder, members in folders.items():
        for path in members:
            summary = known[folder].get(path)
            if summary and summary.stamp == _stamp(path):
                found[path] = summary
    new = [path for path in dict.fromkeys(paths) if path not in found]
    changed = set()
    for path, made in zip(new, in_blocks(_summary_of, new, 32), strict=True):
        found[path] = made
        if isinstance(made, Summary):
            known[os.path.dirname(path)][path] = made
            changed.add(os.path.dirname(path))
    for folder in changed:
        with suppress(OSError):  # a cache that cannot be written only costs time
            write_file(stores[folder], msgspec.msgpack.encode(known[folder]), durable=False)
    return [found[path] for path in paths]


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _summary_of(path: str) -> Summary | DetbenchError:
    stamp = _stamp(path)
    try:
        pixels, size, is_remapped = read_small(path, (SIDE, SIDE))
    except DetbenchError as error:
        return error.with_traceback(None)
    grey = (pixels @ LUMA).round().astype(np.uint8)
    digest = file_digest(path)
    if is_remapped:  # so that rows measured on the earlier pixels are never mixed with new ones
        digest = hashlib.sha256(f"{digest} mapping {MAPPING_VERSION}".encode()).hexdigest()
    return Summary(stamp or (0, 0, 0), digest, size, grey.tobytes())


def _store_for(folder: str) -> Path:
    key = value_digest([VERSION, MAPPING_VERSION, os.fsencode(folder)])
    return cache_folder() / "images" / f"{key}.msgpack"


@lru_cache(8)
def _remembered(store: Path) -> dict[str, Summary]:
    try:
        return msgspec.msgpack.decode(store.read_bytes(), type=dict[str, Summary])
    except (OSError, msgspec.DecodeError):
        return {}
