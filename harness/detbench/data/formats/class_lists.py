"""Text files with a class name on each line."""

from pathlib import Path

from detbench.core.files import read_text
from detbench.data.image_files import list_files

_NAMES = ("classes.txt", "labels.txt", "predefined_classes.txt", "_classes.txt")
_SUFFIXES = (".names", ".labels")


def is_class_list(name: str) -> bool:
    return name.lower() in _NAMES or name.lower().endswith(_SUFFIXES)


def read_names(file: Path | str) -> list[str]:
    return [line.strip() for line in read_text(file).rstrip().splitlines()]


def classes_beside(folder: Path, levels_up: int = 2) -> dict[int, str] | None:
    """The names in the nearest class list, in a folder or above it, by their numbers from 0."""
    folder = folder.resolve()
    for place in (folder, *folder.parents[:levels_up]):
        files = list_files(place, (*_NAMES, *_SUFFIXES), deep=False)
        if lists := [file for file in files if is_class_list(Path(file).name)]:
            usual = min(lists, key=lambda file: Path(file).name.lower() != _NAMES[0])
            return dict(enumerate(read_names(usual))) or None
    return None
