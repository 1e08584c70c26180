"""The chunks that are stored under one fingerprint."""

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

CHUNK_IMAGES = 16
UNTRAINED_CALLS = 10
SAMPLING = 0  # the repeat in which a search times whatever it scores


class Measurement:
    """Every file's name holds the key, so one setting can never be given another's chunks.

    A chunk is known by where it starts in the dataset's seeded order.
    """

    def __init__(self, folder: Path, plan: PlannedRow, order: Ints) -> None:
        self.folder, self._plan = folder, plan
        self._key, self._network_key = plan.fingerprint.key, plan.fingerprint.network_key
        batch = plan.setting.batch
        self.images = order[: UNTRAINED_CALLS * batch] if plan.setting.is_untrained else order
        self._step = -(-CHUNK_IMAGES // batch) * batch  # a whole number of batches
        self._starts = range(0, len(self.images), self._step)
        self.timed_starts = self.starts_before(plan.timed_calls * batch or len(self.images))

    @property
    def timed_images(self) -> int:
        """How many images the chunks of one repeat time."""
        return min(len(self.images), len(self.timed_starts) * self._step)

    def starts_before(self, images: int) -> range:
        """Of the chunks that hold this many of the first images."""
        return self._starts[: -(-images // self._step)]

    def images_at(self, start: int) -> list[int]:
        """The dataset positions of a chunk's images."""
        return list(self.images[start : start + self._step].tolist())

    def description(self) -> Description | None:
        return read_chunk(self._description_path, Description)

    def describe(self, description: Description) -> None:
        """Record what a worker loaded, unless that is other code than the stored chunks had."""
        if (known := self.description()) is None:
            if self.has_chunks():  # of unknown code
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
        """Drop the description, so that the row starts over with whatever code it now has."""
        self._description_path.unlink(missing_ok=True)

    def forget_times(self, repeat: int | str = "*") -> None:
        """Drop the timed calls of one repeat or of all, so that they are made again."""
        for path in self.folder.glob(f"repeat{repeat}-*-{self._key}.msgpack"):
            path.unlink()

    def has_chunks(self) -> bool:
        kinds = "boxes", "repeat1"
        return any(self._path(kind, start).exists() for start in self._starts for kind in kinds)

    def outdated_imports(self) -> list[str]:
        """The files and releases that have changed since this was measured."""
        imports = description.imports if (description := self.description()) else {}
        return [old.path or name for name, old in imports.items() if old.is_outdated(name)]

    def missing_boxes(self) -> set[int]:
        """The chunks whose boxes, or candidates if any are wanted, are still to be made."""
        if self._plan.setting.is_untrained:
            return set() if self.description() else set(self._starts)
        missing = self._missing("boxes", BoxChunk, self._starts)
        if self.has_candidates():
            missing |= self._missing("candidates", BoxChunk, self._starts)
        return missing

    def missing_times(self, repeat: int) -> set[int]:
        """The chunks that this repeat, counted from 1, has still to time."""
        return self._missing(f"repeat{repeat}", TimeChunk, self.timed_starts)

    def has_candidates(self) -> bool:
        description = self.description()
        return self._plan.keeps_candidates and bool(description and description.has_candidates)

    def add(self, kind: str, start: int, chunk: BoxChunk | TimeChunk) -> None:
        """Store a chunk of `boxes`, `candidates` or `repeatN`."""
        write_chunk(self._path(kind, start), chunk)

    def boxes(self, images: int | None = None) -> Iterator[BoxChunk]:
        """Those of all the images, or of this many of the first."""
        starts = self.starts_before(images or len(self.images))
        return (self._read("boxes", start, BoxChunk) for start in starts)

    def times(self, repeat: int) -> Iterator[TimeChunk]:
        kind = f"repeat{repeat}"
        if repeat == SAMPLING:
            paths = sorted(self.folder.glob(f"{kind}-*-{self._key}.msgpack"))
            return filter(None, (read_chunk(path, TimeChunk) for path in paths))
        return (self._read(kind, start, TimeChunk) for start in self.timed_starts)

    def candidates(self, images: Ints) -> Candidates:
        """The candidates of the images at these dataset positions, in that order."""
        places = np.argsort(self.images)[images]
        starts = np.unique(places // self._step * self._step).tolist()
        chunks = (self._read("candidates", start, BoxChunk) for start in starts)
        return gather_candidates(chunks, images)

    @property
    def _description_path(self) -> Path:
        return self.folder / f"loaded-{self._key}.msgpack"

    def _path(self, kind: str, start: int) -> Path:
        key = self._network_key if kind == "candidates" else self._key
        return self.folder / f"{kind}-{start:07}-{key}.msgpack"

    def _missing(self, kind: str, record: type, starts: range) -> set[int]:
        if self.description() is None:
            return set(starts)
        return {start for start in starts if not read_chunk(self._path(kind, start), record)}

    def _read(self, kind: str, start: int, record: type[Chunk]) -> Chunk:
        chunk = read_chunk(self._path(kind, start), record)
        if chunk is None:
            raise DetbenchError(
                f"{self._path(kind, start)}: is missing or damaged. "
                "Resume the run to make it again."
            )
        return chunk
