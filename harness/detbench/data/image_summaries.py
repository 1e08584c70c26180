"""Compute each image's hash, size and thumbnail, and cache them until the image's file changes.

The download cache holds one file of these summaries for each folder of images.
"""

import hashlib
import os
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

SIDE = 32  # Set by judgement: a thumbnail's width and height in pixels.
VERSION = 1  # raise this when summaries are computed differently, to invalidate the caches
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # the RGB weights of grey, from ITU-R BT.601


class Summary(msgspec.Struct, array_like=True, gc=False):
    """The cached facts about one image file."""

    stamp: tuple[int, int, int]
    """The file's size, mtime and ctime. The summary is stale once any of them changes."""
    sha256: str
    """The file's hash. If its pixels were remapped to 8 bits, it also covers `MAPPING_VERSION`."""
    size: tuple[int, int]
    """The width and height after EXIF rotation."""
    thumbnail: bytes
    """`SIDE` by `SIDE` grey pixels, as uint8."""


def summarise(paths: Sequence[str]) -> list[Summary | DetbenchError]:
    """Return for each absolute path its summary, or the error that reading the image raised."""
    folder_of = {path: os.path.dirname(path) for path in paths}
    caches = {folder: _remembered(_cache_file(folder)) for folder in set(folder_of.values())}
    results: dict[str, Summary | DetbenchError] = {}
    for path, folder in folder_of.items():
        cached = caches[folder].get(path)
        if cached and cached.stamp == _stamp(path):
            results[path] = cached
    uncached = [path for path in folder_of if path not in results]
    changed_folders = set()
    for path, summary in zip(uncached, in_blocks(_summary_of, uncached, 32), strict=True):
        results[path] = summary
        if isinstance(summary, Summary):
            caches[folder_of[path]][path] = summary
            changed_folders.add(folder_of[path])
    for folder in changed_folders:
        with suppress(OSError):  # a cache that cannot be written only costs time
            write_file(_cache_file(folder), msgspec.msgpack.encode(caches[folder]), durable=False)
    return [results[path] for path in paths]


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
    if is_remapped:
        # Results measured under another mapping saw other pixels, and must not be mixed with these.
        digest = hashlib.sha256(f"{digest} mapping {MAPPING_VERSION}".encode()).hexdigest()
    return Summary(stamp or (0, 0, 0), digest, size, grey.tobytes())


def _cache_file(folder: str) -> Path:
    key = value_digest([VERSION, MAPPING_VERSION, os.fsencode(folder)])
    return cache_folder() / "images" / f"{key}.msgpack"


@lru_cache(8)
def _remembered(cache_file: Path) -> dict[str, Summary]:
    """Load a cache file, keyed by image path. Callers share the returned dict, and add to it."""
    try:
        return msgspec.msgpack.decode(cache_file.read_bytes(), type=dict[str, Summary])
    except (OSError, msgspec.DecodeError):
        return {}
