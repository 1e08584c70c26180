"""Find the image or category that an id in another file means."""

import posixpath
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.dataset import Id
from detbench.core.errors import DetbenchError
from detbench.data.image_search import loose_names, name_key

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
    by_name = find_files(wanted, files)
    if UNKNOWN not in by_id and UNKNOWN not in by_name and (by_id != by_name).any():
        at = int(np.argmax(by_id != by_name))
        raise DetbenchError(
            f"{source}: image_id {wanted[at]!r} could be the id of {files[by_id[at]]} or the stem "
            f"of {files[by_name[at]]}. Write ids as the dataset does, or whole file names."
        )
    readings = [by_id, by_name]
    if all(isinstance(name, str) for name in image_ids):  # tools turn the stem 000012 into 12
        readings.append(_unique_matches(wanted, image_ids, _as_number))
    else:  # and cut 000012 out of a file name, or write 12.0, for the id 12
        readings.append(find_ids([_as_number(name)[-1] for name in wanted], image_ids))
    return min(readings, key=lambda reading: int((reading == UNKNOWN).sum()))


def find_files(wanted: Sequence[Id], files: Sequence[str]) -> Ints:
    """Positions by file name, whole or in part. A name that could mean several is unknown."""
    exact = _unique_matches(wanted, files, _spellings)
    if UNKNOWN not in exact:
        return exact
    position = _positions(files, lambda file: loose_names(str(file)))
    for at in np.flatnonzero(exact == UNKNOWN).tolist():
        name = wanted[at]
        keys = loose_names(name) if isinstance(name, str) else ()
        found = next((position[key] for key in keys if key in position), UNKNOWN)
        if found != UNKNOWN and _folders_agree(str(name), files[found]):
            exact[at] = found
    return exact


def _folders_agree(one: str, other: str) -> bool:
    """cam2/001.jpg is not cam1/001.jpg, though only one of them may be labelled."""
    folders = [name_key(path).replace("\\", "/").split("/")[-2:-1] for path in (one, other)]
    return not all(folders) or folders[0] == folders[1]


def _spellings(file: Id) -> Iterable[Id]:
    path = str(file).replace("\\", "/")
    name = posixpath.basename(path)
    return file, posixpath.splitext(path)[0], name, posixpath.splitext(name)[0]


def _as_number(name: Id) -> Sequence[Id]:
    digits = str(name).removesuffix(".0")
    return [name, int(digits)] if digits.isdecimal() and len(digits) < 30 else [name]


def _positions(known: Sequence[Id], keys_of: Callable[[Id], Iterable[Id]]) -> dict[Id, int]:
    position: dict[Id, int] = {}
    for at, name in enumerate(known):
        for key in keys_of(name):
            position[key] = at if position.get(key, at) == at else UNKNOWN
    return position


def _unique_matches(
    wanted: Sequence[Id], known: Sequence[Id], keys_of: Callable[[Id], Iterable[Id]]
) -> Ints:
    position = _positions(known, keys_of)
    return np.array([position.get(name, UNKNOWN) for name in wanted], np.int32)
