"""Find the image or category that an id in another file means."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.dataset import Id
from detbench.core.errors import DetbenchError

UNKNOWN = -2


def find_ids(wanted: Sequence[Id], known: Sequence[Id]) -> Ints:
    """Positions in `known`. An integer and its digits as text are the same id."""
    position: dict[Id, int] = {str(name): at for at, name in enumerate(known)}
    position |= {name: at for at, name in enumerate(known)}
    found = [position.get(name, position.get(str(name), UNKNOWN)) for name in wanted]
    return np.array(found, np.int32)


def find_images(
    wanted: Sequence[Id], image_ids: Sequence[Id], files: Sequence[str], source: object
) -> Ints:
    """Positions by id, or else by file name. One reading holds for the whole file."""
    by_id = find_ids(wanted, image_ids)
    if UNKNOWN not in by_id and set(image_ids).issuperset(wanted):
        return by_id
    by_name = _unique_matches(wanted, files, _spellings)
    if UNKNOWN not in by_id and UNKNOWN not in by_name and (by_id != by_name).any():
        at = int(np.argmax(by_id != by_name))
        raise DetbenchError(
            f"{source}: image_id {wanted[at]!r} could be the id of {files[by_id[at]]} or the stem "
            f"of {files[by_name[at]]}. Write ids as the dataset does, or whole file names."
        )
    readings = [by_id, by_name]
    if all(isinstance(name, str) for name in image_ids):  # tools turn the stem 000012 into 12
        readings.append(_unique_matches(wanted, image_ids, _as_number))
    return min(readings, key=lambda reading: int((reading == UNKNOWN).sum()))


def _spellings(file: Id) -> Iterable[Id]:
    path = PurePosixPath(str(file).replace("\\", "/"))
    return {file, str(path).removesuffix(path.suffix), path.name, path.stem}


def _as_number(stem: Id) -> Iterable[Id]:
    return [stem, int(stem)] if str(stem).isdecimal() else [stem]


def _unique_matches(
    wanted: Sequence[Id], known: Sequence[Id], keys_of: Callable[[Id], Iterable[Id]]
) -> Ints:
    position: dict[Id, int] = {}
    for at, name in enumerate(known):
        for key in keys_of(name):
            position[key] = UNKNOWN if key in position else at
    return np.array([position.get(name, UNKNOWN) for name in wanted], np.int32)
