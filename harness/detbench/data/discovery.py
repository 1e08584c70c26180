"""Detect the label format of a path, and choose which of a folder's label files to read."""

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
from detbench.data.split_names import choose_split, split_of

# If a folder holds several formats, the one that comes first here is read.
FORMATS: list[LabelFormat] = [
    module.FORMAT
    for module in (
        yolo_config,
        label_studio,
        coco,
        voc,
        cvat,
        labelme,
        createml,
        imagefolder,
        box_csv,
        kitti,
        yolo,
    )
]
# A file that no format recognises goes to this reader, whose error says best what is wrong.
FALLBACK_READERS = {".json": coco, ".yaml": yolo_config, ".yml": yolo_config, ".csv": box_csv}
# Label files and folders with these conventional names are preferred to others.
USUAL_PREFIXES = ("instances", "data.")
USUAL_NAMES = ("annotations", "labels", "label_2")
MAX_FILES_PER_SUFFIX = 50  # Set by judgement: how many are examined in each folder.
MAX_SUBFOLDERS = 100  # Set by judgement: how many are examined in each folder.


class Found(NamedTuple):
    """A file or folder of labels, its format, and notes for the user on what was passed over."""

    format: LabelFormat
    path: Path
    notes: tuple[str, ...] = ()


def find_labels(
    path: Path, split: str | None, more_formats: Callable[[], Iterable[LabelFormat]]
) -> Found:
    """Find the labels of `split` at `path`, which is a label file or a folder to search.

    `more_formats` returns the formats of plugins. It is called only if no built-in format fits.
    """
    paths = _candidate_paths(path) if path.is_dir() else [path]
    found = _recognise(paths, FORMATS) or _recognise(paths, more_formats())
    if found:
        return _choose(found, path, split) if path.is_dir() else found[0]
    refuse_archive(path)
    refuse_archives_in(path)
    if module := FALLBACK_READERS.get(path.suffix.lower()):
        return Found(module.FORMAT, path)
    names = ", ".join(dict.fromkeys(label_format.name for label_format in FORMATS))
    hint = " Give the folder that it lies in." if path.suffix.lower() in (".xml", ".txt") else ""
    raise DetbenchError(f"{path}: holds no labels in a format that is read: {names}.{hint}")


def _candidate_paths(folder: Path, depth: int = 2) -> list[Path]:
    """List `folder`, and the files and folders down to `depth` levels below it.

    Images, hidden entries and detbench's own run folders are skipped.
    """
    paths = [folder]
    if not depth:
        return paths
    try:
        entries = [e for e in os.scandir(folder) if not e.name.lower().endswith(IMAGE_SUFFIXES)]
    except PermissionError:
        return []
    seen = Counter[str]()
    for entry in sorted(entries, key=lambda entry: entry.name):
        kind = "/" if entry.is_dir() else entry.name.rpartition(".")[2].lower()
        seen[kind] += 1
        if entry.name.startswith(HIDDEN):
            continue
        if not entry.is_dir():
            # A name such as Roboflow's `_annotations.coco.json` is examined even past the limit.
            if seen[kind] <= MAX_FILES_PER_SUFFIX or not entry.name[0].isalnum():
                paths.append(Path(entry))
        elif seen[kind] <= MAX_SUBFOLDERS and not _is_run_folder(Path(entry)):
            paths += _candidate_paths(Path(entry), depth - 1)
    return paths


def _is_run_folder(folder: Path) -> bool:
    return os.path.exists(folder / "manifest.json") and os.path.isdir(folder / "rows")


def _recognise(paths: Sequence[Path], formats: Iterable[LabelFormat]) -> list[Found]:
    """Return each path that a format recognises, in the order of `formats`.

    A file belongs to the first format that recognises it, while a folder may hold several formats.
    A path is left out if its parent folder was first recognised as the same format.
    """
    first_format: dict[Path, LabelFormat] = {}
    found = []
    for label_format in formats:
        for path in paths:
            is_unclaimed = path not in first_format or path.is_dir()
            is_part_of_parent = first_format.get(path.parent) is label_format
            if is_unclaimed and not is_part_of_parent and label_format.opens(path):
                first_format.setdefault(path, label_format)
                found.append(Found(label_format, path))
    return found


def _choose(found: list[Found], folder: Path, split: str | None) -> Found:
    """Choose the labels to read among those in `folder`, and note the alternatives.

    Anything below `folder` that has scores is a model's output, and is never chosen.
    """
    with_scores = []
    while True:
        best = _preferred(found, folder, split)
        outputs = [
            other
            for other in best
            if other.format.is_scored
            and other.path != folder
            and other.format.is_scored(other.path)
        ]
        if not outputs:
            break
        with_scores += outputs
        found = [other for other in found if other not in outputs]
        if not found:
            raise DetbenchError(
                f"{with_scores[0].path}: has scores, as a model's output does. To use it as the "
                "labels anyway, give this path instead of its folder."
            )
    chosen = _single_choice(best, folder)
    # The note leaves out other splits of the chosen labels, since nobody expects those to be read.
    unread = [
        f"{_display_name(other, folder)} ({other.format.name})"
        for other in found
        if other.format.name != chosen.format.name
        or (other.format is chosen.format and other not in best and not split_of(other.path))
    ]
    unread += [f"{_display_name(output, folder)} (it has scores)" for output in with_scores]
    return chosen._replace(notes=(f"Passed over {some_of(unread, 4)}.",) if unread else ())


def _preferred(found: Sequence[Found], folder: Path, split: str | None) -> list[Found]:
    """Narrow `found` to its first format, then to the split, then to conventional names if any."""
    kept = [other for other in found if other.format is found[0].format]
    if found[0].format is yolo_config.FORMAT:
        # A config covers every split, so the only preference is for one directly in the folder.
        kept = [other for other in kept if other.path.parent == folder] or kept
    elif len(kept) > 1 and any(_split_within(other.path, folder) for other in kept):
        named = [(_split_within(other.path, folder) or other.path.stem, other) for other in kept]
        chosen = choose_split(split, sorted({name for name, _ in named}), folder)
        kept = [other for name, other in named if name == chosen]
    return [other for other in kept if _is_usual_name(other.path.name.lower())] or kept


def _is_usual_name(name: str) -> bool:
    return name.startswith(USUAL_PREFIXES) or name in USUAL_NAMES


def _split_within(path: Path, folder: Path) -> str:
    """Return the split that is named in `path`, ignoring the names of `folder` and its parents."""
    return split_of(Path("/", path.relative_to(folder)))


def _single_choice(found: Sequence[Found], folder: Path) -> Found:
    """Return the only candidate, or the common parent of several folders. Refuse several files."""
    if len(found) == 1:
        return found[0]
    if all(other.path.is_dir() for other in found):  # such as a folder for each video
        return found[0]._replace(path=Path(os.path.commonpath([other.path for other in found])))
    choices = some_of([_display_name(other, folder) for other in found], 12)
    raise DetbenchError(f"{folder}: holds several label files. Name one of {choices}.")


def _display_name(found: Found, folder: Path) -> str:
    return str(found.path.relative_to(folder)) if found.path != folder else "its other files"
