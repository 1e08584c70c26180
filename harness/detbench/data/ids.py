"""Look up the images and categories that another file, such as predictions, refers to.

Each `find_` function returns an int32 array with an index for each wanted id or name.
"""

import posixpath
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.dataset import Id
from detbench.core.errors import DetbenchError
from detbench.data.image_search import loose_names, name_key

UNKNOWN = -2  # the index of an id that matches nothing, or that matches several things
MAX_ID_DIGITS = 29  # Set by judgement: a longer string of digits is not converted to a number.


def find_ids(wanted: Sequence[Id], known: Sequence[Id]) -> Ints:
    """Return the index of each wanted id in `known`. The integer 7 also matches the text "7"."""
    index_of: dict[Id, int] = {str(name): index for index, name in enumerate(known)}
    index_of |= {name: index for index, name in enumerate(known)}
    found = [index_of.get(name, index_of.get(str(name), UNKNOWN)) for name in wanted]
    return np.array(found, np.int32)


def find_images(
    wanted: Sequence[Id], image_ids: Sequence[Id], files: Sequence[str], source: object
) -> Ints:
    """Return the index of each wanted image, which may be given by its id or by its file name.

    One interpretation applies to all of `wanted`: the one that matches most, with ids winning a
    tie. If ids and names both match everything but disagree, the error names the file `source`.
    """
    by_id = find_ids(wanted, image_ids)
    if UNKNOWN not in by_id and set(image_ids).issuperset(wanted):
        return by_id
    by_name = find_files(wanted, files)
    if UNKNOWN not in by_id and UNKNOWN not in by_name and (by_id != by_name).any():
        index = int(np.argmax(by_id != by_name))
        raise DetbenchError(
            f"{source}: image_id {wanted[index]!r} could be the id of {files[by_id[index]]} or "
            f"the stem of {files[by_name[index]]}. Write ids as the dataset does, or whole file "
            "names."
        )
    interpretations = [by_id, by_name]
    if all(isinstance(name, str) for name in image_ids):
        # Tools turn the stem 000012 into the number 12.
        interpretations.append(_unique_matches(wanted, image_ids, _with_integer_form))
    else:
        # For the id 12, tools write 12.0, or cut 000012 out of the file name.
        interpretations.append(
            find_ids([_with_integer_form(name)[-1] for name in wanted], image_ids)
        )
    return min(interpretations, key=lambda indices: int((indices == UNKNOWN).sum()))


def find_files(wanted: Sequence[Id], files: Sequence[str]) -> Ints:
    """Return the index in `files` of each wanted path, file name or stem.

    Exact spellings are tried first, then `loose_names`. A name that fits several files is
    `UNKNOWN`.
    """
    indices = _unique_matches(wanted, files, _spellings)
    if UNKNOWN not in indices:
        return indices
    index_of = _index_by_key(files, lambda file: loose_names(str(file)))
    for index in np.flatnonzero(indices == UNKNOWN).tolist():
        name = wanted[index]
        keys = loose_names(name) if isinstance(name, str) else ()
        found = next((index_of[key] for key in keys if key in index_of), UNKNOWN)
        if found != UNKNOWN and _folders_agree(str(name), files[found]):
            indices[index] = found
    return indices


def _folders_agree(one: str, other: str) -> bool:
    """Return whether two paths have the same parent folder name, or at least one has no folder.

    This keeps cam2/001.jpg from matching cam1/001.jpg when only the latter is labelled.
    """
    folders = [name_key(path).replace("\\", "/").split("/")[-2:-1] for path in (one, other)]
    return not all(folders) or folders[0] == folders[1]


def _spellings(file: Id) -> Iterable[Id]:
    """Return a file's path and its name, each with and without the suffix."""
    path = str(file).replace("\\", "/")
    name = posixpath.basename(path)
    return file, posixpath.splitext(path)[0], name, posixpath.splitext(name)[0]


def _with_integer_form(name: Id) -> Sequence[Id]:
    """Return `name`, followed by its integer value if it is written like 012 or 12.0."""
    digits = str(name).removesuffix(".0")
    return [name, int(digits)] if digits.isdecimal() and len(digits) <= MAX_ID_DIGITS else [name]


def _index_by_key(known: Sequence[Id], keys_of: Callable[[Id], Iterable[Id]]) -> dict[Id, int]:
    """Map each key of each known id to that id's index, or to `UNKNOWN` if several share it."""
    index_of: dict[Id, int] = {}
    for index, name in enumerate(known):
        for key in keys_of(name):
            index_of[key] = index if index_of.get(key, index) == index else UNKNOWN
    return index_of


def _unique_matches(
    wanted: Sequence[Id], known: Sequence[Id], keys_of: Callable[[Id], Iterable[Id]]
) -> Ints:
    index_of = _index_by_key(known, keys_of)
    return np.array([index_of.get(name, UNKNOWN) for name in wanted], np.int32)
