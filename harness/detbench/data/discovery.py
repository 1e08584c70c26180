"""Tell which format a path has, and which of a folder's labels to read."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from detbench.core.errors import DetbenchError, some_of
from detbench.core.images import IMAGE_SUFFIXES
from detbench.data.archives import refuse_archive, refuse_archives_in
from detbench.data.formats import (
    box_csv,
    coco,
    createml,
    cvat,
    imagefolder,
    kitti,
    label_studio,
    labelme,
    voc,
    yolo,
    yolo_config,
)
from detbench.data.image_files import HIDDEN
from detbench.data.labels import LabelFormat
from detbench.data.splits import choose_split, split_of

_MODULES = yolo_config, label_studio, coco, voc, cvat, labelme, createml, imagefolder, box_csv
FORMATS: list[LabelFormat] = [module.FORMAT for module in (*_MODULES, kitti, yolo)]
"""Where a folder has several, the first is read."""
BY_SUFFIX = {".json": coco, ".yaml": yolo_config, ".yml": yolo_config, ".csv": box_csv}
USUAL_NAMES = ("instances", "data.", "annotations", "labels", "label_2")
MOST_OF_A_KIND, MOST_FOLDERS = 50, 100  # that are looked at in each folder


class Found(NamedTuple):
    format: LabelFormat
    path: Path
    notes: tuple[str, ...] = ()


def find_labels(
    path: Path, split: str | None, more_formats: Callable[[], Iterable[LabelFormat]]
) -> Found:
    """`more_formats` are asked only if no built-in one fits."""
    places = _places_in(path) if path.is_dir() else [path]
    found = _opened(places, FORMATS) or _opened(places, more_formats())
    if found and path.is_dir():
        return _choose(found, path, split)
    if found:
        return found[0]
    refuse_archive(path)
    refuse_archives_in(path)
    if module := BY_SUFFIX.get(path.suffix.lower()):  # whose reader says best what is wrong
        return Found(module.FORMAT, path)
    names = ", ".join(dict.fromkeys(known.name for known in FORMATS))
    hint = " Give the folder that it lies in." if path.suffix.lower() in (".xml", ".txt") else ""
    raise DetbenchError(f"{path}: holds no labels in a format that is read: {names}.{hint}")


def _places_in(folder: Path, depth: int = 2) -> list[Path]:
    """A folder, its files and its subfolders' files; and the folders within those."""
    if not depth:
        return [folder]
    places, seen = [folder], Counter[str]()
    try:
        entries = [e for e in os.scandir(folder) if not e.name.lower().endswith(IMAGE_SUFFIXES)]
    except PermissionError:
        return []
    for entry in sorted(entries, key=lambda entry: entry.name):
        kind = "/" if entry.is_dir() else entry.name.rpartition(".")[2].lower()
        seen[kind] += 1
        if entry.name.startswith(HIDDEN):
            continue
        if kind == "/" and seen[kind] <= MOST_FOLDERS:
            is_a_run = os.path.exists(os.path.join(entry.path, "manifest.json")) and os.path.isdir(
                os.path.join(entry.path, "rows")
            )
            places += [] if is_a_run else _places_in(Path(entry.path), depth - 1)
        elif kind != "/" and (seen[kind] <= MOST_OF_A_KIND or not entry.name[0].isalnum()):
            places.append(Path(entry.path))
    return places


def _opened(places: Sequence[Path], formats: Iterable[LabelFormat]) -> list[Found]:
    found: dict[Path, Found] = {}
    both: list[Found] = []  # a folder may hold the files of several formats
    for known in formats:
        for place in places:
            is_a_part = place.parent in found and found[place.parent].format is known
            if (place not in found or place.is_dir()) and not is_a_part and known.opens(place):
                both.append(found.setdefault(place, Found(known, place))._replace(format=known))
    return both


def _choose(found: list[Found], folder: Path, split: str | None) -> Found:
    scored = []
    while found:
        best = _best(found, folder, split)
        outputs = [f for f in best if f.format.is_scored and f.path != folder and _is_scored(f)]
        if not outputs:
            break
        scored += outputs
        found = [other for other in found if other not in outputs]
    else:
        raise DetbenchError(
            f"{scored[0].path}: has scores, as a model's output does. To take it for the labels "
            "even so, name it."
        )
    chosen = _the_one(best, folder)
    unread = [
        f"{_shown(other, folder)} ({other.format.name})"
        for other in found
        if other.format.name != chosen.format.name
        or (other.format is chosen.format and other not in best and not split_of(other.path))
    ]
    unread += [f"{_shown(output, folder)} (it has scores)" for output in scored]
    return chosen._replace(notes=(f"Passed over {some_of(unread, 4)}.",) if unread else ())


def _is_scored(found: Found) -> bool:
    return found.format.is_scored is not None and found.format.is_scored(found.path)


def _best(found: Sequence[Found], folder: Path, split: str | None) -> list[Found]:
    """Those of the first format that are for the split, and have a usual name if any has."""
    same = [other for other in found if other.format is found[0].format]
    if same[0].format is yolo_config.FORMAT:
        same = [other for other in same if other.path.parent == folder] or same
    elif len(same) > 1 and any(_split_within(other.path, folder) for other in same):
        named = [(_split_within(other.path, folder) or other.path.stem, other) for other in same]
        chosen = choose_split(split, sorted({name for name, _ in named}), folder)
        same = [other for name, other in named if name == chosen]
    usual = [
        other
        for other in same
        if other.path.name.lower().startswith(USUAL_NAMES[:2])
        or other.path.name.lower() in USUAL_NAMES
    ]
    return usual or same


def _split_within(path: Path, folder: Path) -> str:
    """The split that a path's name announces, leaving aside that of the folder itself."""
    return split_of(Path("/", path.relative_to(folder)))


def _the_one(found: Sequence[Found], folder: Path) -> Found:
    if len(found) == 1:
        return found[0]
    if all(other.path.is_dir() for other in found):  # such as a folder for each video
        return found[0]._replace(path=Path(os.path.commonpath([other.path for other in found])))
    choices = some_of([_shown(other, folder) for other in found], 12)
    raise DetbenchError(f"{folder}: holds several label files. Name one of {choices}.")


def _shown(found: Found, folder: Path) -> str:
    return str(found.path.relative_to(folder)) if found.path != folder else "its other files"
