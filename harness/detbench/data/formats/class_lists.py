"""Find and read text files with one class name per line, such as `classes.txt`."""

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
    """Return the names in the nearest class list, keyed by class number from 0, or `None`.

    The list is looked for in `folder` and then in its parents. Within a folder, `classes.txt` wins.
    """
    folder = folder.resolve()
    for place in (folder, *folder.parents[:levels_up]):
        files = list_files(place, (*_NAMES, *_SUFFIXES), deep=False)
        if class_lists := [file for file in files if is_class_list(Path(file).name)]:
            preferred = min(class_lists, key=lambda file: Path(file).name.lower() != _NAMES[0])
            return dict(enumerate(read_names(preferred))) or None
    return None
