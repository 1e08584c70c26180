"""Store and find the chunks of one row, and say which are still missing.

A chunk is a worker's output for a few images: final boxes, candidates (boxes before NMS) or call
times. A repeat is one timing of the row in a fresh process.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from detbench.core.arrays import Ints
from detbench.core.errors import DetbenchError, some_of
from detbench.models.imports import conflicts
from detbench.runs.store.chunks import (
    BoxChunk,
    Chunk,
    Description,
    TimeChunk,
    gather_candidates,
    read_chunk,
    write_chunk,
)
from detbench.runs.store.manifest import PlannedRow
from detbench.suppression.replay import Candidates

# A chunk holds this many images, rounded up to whole batches. Stored chunks are found by this
# number, so it is part of the format. Set by judgement.
CHUNK_IMAGES = 16
# A row with random weights is only timed, and for just this many calls. Set by judgement.
UNTRAINED_CALLS = 10
SAMPLING = 0  # the repeat number under which a search stores the times of its samples


class Measurement:
    """The chunks of one row.

    Every file's name holds the key of the row's fingerprint, so a row can never read the chunks of
    other weights, code or settings. A chunk is identified by its start: the index of its first
    image in the dataset's seeded order.
    """

    def __init__(self, folder: Path, plan: PlannedRow, order: Ints) -> None:
        self.folder = folder
        self._plan = plan
        self._key = plan.fingerprint.key
        batch = plan.setting.batch
        self.images = order[: UNTRAINED_CALLS * batch] if plan.setting.is_untrained else order
        self._chunk_size = math.ceil(CHUNK_IMAGES / batch) * batch  # a whole number of batches
        self._starts = range(0, len(self.images), self._chunk_size)
        self.timed_starts = self.starts_before(plan.timed_calls * batch or len(self.images))

    @property
    def timed_images(self) -> int:
        """The number of images that the chunks of one repeat time."""
        return min(len(self.images), len(self.timed_starts) * self._chunk_size)

    def starts_before(self, images: int) -> range:
        """Return the starts of the chunks that hold the first `images` images."""
        return self._starts[: math.ceil(images / self._chunk_size)]

    def images_at(self, start: int) -> list[int]:
        """Return the dataset positions of the images in the chunk at `start`."""
        return list(self.images[start : start + self._chunk_size].tolist())

    def description(self) -> Description | None:
        """Return what a worker reported about the loaded detector, or `None` if none has yet."""
        return read_chunk(self._description_path, Description)

    def describe(self, description: Description) -> None:
        """Store what a worker loaded. Raise if the stored chunks came from different code."""
        if (known := self.description()) is None:
            if self.has_chunks():  # nothing says which code made them, so they cannot be kept
                for orphan in self.folder.glob(f"*-{self._key}.*"):
                    orphan.unlink()
            known = description
        changed = conflicts(known.imports, description.imports)
        if edited := [known.imports[name].path or name for name in changed]:
            raise DetbenchError(
                f"Changed since this row's first images: {some_of(edited)}. Undo that, or measure "
                "it as a new row with --add-to"
            )
        if not np.isnan(known.execution.gflops):
            description = replace(description, execution=known.execution)
        merged = replace(description, imports=known.imports | description.imports)
        write_chunk(self._description_path, merged)

    def forget(self) -> None:
        """Delete the stored description of the detector, so that its current code is measured."""
        self._description_path.unlink(missing_ok=True)

    def forget_times(self, repeat: int | str = "*") -> None:
        """Delete the timed calls of one repeat, or of all, so that they are made again."""
        for path in self.folder.glob(f"repeat{repeat}-*-{self._key}.msgpack"):
            path.unlink()

    def has_chunks(self) -> bool:
        """Return whether any boxes, or any times of the first repeat, are stored."""
        kinds = "boxes", "repeat1"
        return any(self._path(kind, start).exists() for start in self._starts for kind in kinds)

    def outdated_imports(self) -> list[str]:
        """Return the imported files and packages that have changed since the row was measured."""
        description = self.description()
        imports = description.imports if description else {}
        return [old.path or name for name, old in imports.items() if old.is_outdated(name)]

    def missing_boxes(self) -> set[int]:
        """Return the starts of the chunks that lack boxes, or candidates if the row keeps them."""
        if self._plan.setting.is_untrained:
            return set() if self.description() else set(self._starts)
        missing = self._missing("boxes", BoxChunk, self._starts)
        if self.has_candidates():
            missing |= self._missing("candidates", BoxChunk, self._starts)
        return missing

    def missing_times(self, repeat: int) -> set[int]:
        """Return the starts of the chunks that a repeat, counted from 1, has yet to time."""
        return self._missing(f"repeat{repeat}", TimeChunk, self.timed_starts)

    def has_candidates(self) -> bool:
        """Return whether candidates were asked for and the detector can give them."""
        description = self.description()
        return self._plan.keeps_candidates and bool(description and description.has_candidates)

    def add(self, kind: str, start: int, chunk: BoxChunk | TimeChunk) -> None:
        """Store a chunk. `kind` is `boxes`, `candidates` or `repeatN`."""
        write_chunk(self._path(kind, start), chunk)

    def boxes(self, images: int | None = None) -> Iterator[BoxChunk]:
        """Yield the box chunks of all the images, or those that hold the first `images`."""
        starts = self.starts_before(images or len(self.images))
        return (self._read("boxes", start, BoxChunk) for start in starts)

    def times(self, repeat: int) -> Iterator[TimeChunk]:
        """Yield a repeat's time chunks. For a search's sample, yield whichever are stored."""
        kind = f"repeat{repeat}"
        if repeat == SAMPLING:
            paths = sorted(self.folder.glob(f"{kind}-*-{self._key}.msgpack"))
            return filter(None, (read_chunk(path, TimeChunk) for path in paths))
        return (self._read(kind, start, TimeChunk) for start in self.timed_starts)

    def candidates(self, images: Ints) -> Candidates:
        """Return the candidates of the images at these dataset positions, in that order."""
        places_in_order = np.argsort(self.images)[images]
        starts = np.unique(places_in_order // self._chunk_size * self._chunk_size).tolist()
        chunks = (self._read("candidates", start, BoxChunk) for start in starts)
        return gather_candidates(chunks, images)

    @property
    def _description_path(self) -> Path:
        return self.folder / f"loaded-{self._key}.msgpack"

    def _path(self, kind: str, start: int) -> Path:
        # Candidates come before NMS, so the rows of one network pass share them.
        key = self._plan.fingerprint.network_key if kind == "candidates" else self._key
        return self.folder / f"{kind}-{start:07}-{key}.msgpack"

    def _missing(self, kind: str, record_type: type, starts: range) -> set[int]:
        """Return the starts whose chunk is absent or damaged; all, if there is no description."""
        if self.description() is None:
            return set(starts)
        return {start for start in starts if not read_chunk(self._path(kind, start), record_type)}

    def _read(self, kind: str, start: int, record_type: type[Chunk]) -> Chunk:
        path = self._path(kind, start)
        chunk = read_chunk(path, record_type)
        if chunk is None:
            raise DetbenchError(f"{path}: is missing or damaged. Resume the run to make it again.")
        return chunk
