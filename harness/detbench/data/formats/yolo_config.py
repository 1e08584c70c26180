"""Read YOLO labels that a config file describes: ultralytics' `data.yaml` or Darknet's `obj.data`.

A config gives the class names and, for each split, entries that are image folders or text files
that list images. This module finds the images and their label folders, and `yolo.py` reads the
label files. Throughout, `path` is the config file, and `bases` are the folders from which its
relative paths may start.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from detbench.core.errors import DetbenchError, counted, some_of
from detbench.core.files import MAX_CONFIG_BYTES, read_text
from detbench.data.archives import refuse_archive
from detbench.data.formats.class_lists import is_class_list, read_names
from detbench.data.formats.yolo import label_folder_of, read_labels
from detbench.data.image_files import list_files, stem_of, text_files_in
from detbench.data.image_search import ImageFolder
from detbench.data.labels import LabelFormat, Labels, LabelSource
from detbench.data.sniffing import peek
from detbench.data.split_names import choose_split, split_kind

# Every top-level key of a config names a split, except for these.
NOT_SPLITS = """names nc path download roboflow kpt_shape kpt_names flip_idx channels classes backup
    eval""".split()
USUAL_SPLITS = ("train", "val", "test")


def _read(source: LabelSource) -> Labels:
    """Read one split. If the user gave a folder of images, it replaces the config's entries."""
    path, split, images = source
    config = _read_darknet(path) if path.suffix.lower() == ".data" else _read_yaml(path)
    classes = _classes(config, path)
    offered = [key for key, value in config.items() if value and key not in NOT_SPLITS]
    # With --images, a config that only has class names is enough, and "" means no named split.
    # Without --images, `choose_split` raises an error if the config offers no split.
    must_choose = bool(offered) or not images
    split = choose_split(split, offered, path) if must_choose else (split or "")
    files = list_files(images.absolute()) if images else _image_files(config, split, path)
    if not files:
        raise DetbenchError(f"{path}: found no images for the split {split!r}")
    label_folder = cache(label_folder_of)
    folders = {file: label_folder(os.path.dirname(file)) for file in files}
    notes: list[str] = []
    if images and split in offered and not _any_has_labels(folders):
        folders = (
            _match_separate_images(config, split, offered, path, ImageFolder(images), notes)
            or folders
        )
    # Only a pose dataset has `kpt_shape`. Its rows have keypoints after the box.
    labels = read_labels(folders, classes, is_pose="kpt_shape" in config)
    return replace(labels, split=split, notes=[*notes, *labels.notes])


def _any_has_labels(label_folders: dict[str, str]) -> bool:
    """Return whether any image shares its stem with a text file in a label or image folder."""
    places = {*label_folders.values(), *map(os.path.dirname, label_folders)}
    files = (file for place in places for file in text_files_in(place))
    return not set(map(stem_of, files)).isdisjoint(map(stem_of, label_folders))


def _match_separate_images(
    config: dict[str, Any],
    split: str,
    splits: list[str],
    path: Path,
    images: ImageFolder,
    notes: list[str],
) -> dict[str, str]:
    """Map each image to its label folder, for labels that were exported without their images.

    `images` is the user's folder, which may hold other splits' images too. An image without a label
    file is included as a background only if the folder has no image that is known to belong to
    another split. The result is empty if no label matches an image.
    """
    folders = {}
    expected = list(_expected_images(config, split, path))
    # `find_all` takes each image's alternative names, and gives its file or `None`.
    found = images.find_all([(image.name,) for image in expected])
    for image, file in zip(expected, found, strict=True):
        if file:
            folders[os.path.join(images.path, file)] = image.label_folder
        elif image.listed_at:
            raise DetbenchError(f"{image.listed_at}: {images.path} has no image {image.name}")
    if not folders or any(image.listed_at for image in expected):
        return folders
    # Only a list says which split an image without a label file belongs to.
    unmatched = set(images.files).difference(found)
    # Only train, val and test splits are consulted. Any other key may not hold paths at all.
    other_splits = [
        other for other in splits if other != split and split_kind(other) in USUAL_SPLITS
    ]
    claimed_by_others = {
        images.find(image.name) or ""
        for other in other_splits
        for image in _expected_images(config, other, path)
    }
    # Splits may reuse file names such as 0001.jpg, so shared names alone prove nothing. If images
    # are missing as well, the folder is probably another split's.
    if None in found and claimed_by_others.intersection(found):
        raise DetbenchError(
            f"{images.path}: lacks some images of the split {split!r}, and its file names fit "
            "another split's labels too. Give the folder of this split's images."
        )
    of_other_splits = unmatched & claimed_by_others
    if not of_other_splits:
        label_folder = expected[0].label_folder
        return {
            os.path.join(images.path, file): label_folder for file in sorted(unmatched)
        } | folders
    if unknown := sorted(unmatched - of_other_splits):
        notes.append(
            f"Passed over {counted(len(unknown), 'image')} without a label file, whose split is "
            f"unknown: {some_of(unknown, 3)}."
        )
    return folders


class ExpectedImage(NamedTuple):
    """An image that a split's list or label files call for."""

    name: str
    """A list's line, or a label file's path without its suffix.

    `ImageFolder.find` matches either by the end of the path, with or without an image suffix.
    """
    label_folder: str
    listed_at: str = ""
    """The list file and line that name it, if any do."""


def _expected_images(config: dict[str, Any], split: str, path: Path) -> Iterator[ExpectedImage]:
    """Yield the images that a split should have, according to its lists or its label files."""
    entries, bases = _entries(config, split, path)

    @cache
    def label_folder(*spellings: str) -> str:
        """Return the label folder of an image folder that need not exist, trying every base."""
        places = [os.path.abspath(base / name) for base in bases for name in spellings]
        candidates = [*map(label_folder_of, places), *places]
        return next(filter(os.path.isdir, candidates), candidates[0])

    for entry in entries:
        spellings = _spellings(entry)
        place = _first_existing(spellings, bases)
        if place and os.path.isfile(place):
            for listed_at, line in _list_entries(place):
                # A list's paths start wherever training ran, so only their ends may fit.
                parts = line.split("/")[:-1]
                tails = ["/".join(parts[start:]) for start in range(len(parts))] or [""]
                yield ExpectedImage(line, label_folder(*tails), listed_at)
        else:
            for file in list_files(label_folder(*spellings), (".txt",)):
                if not is_class_list(os.path.basename(file)):
                    yield ExpectedImage(os.path.splitext(file)[0], os.path.dirname(file))


def _read_darknet(path: Path) -> dict[str, Any]:
    """Read Darknet's `key = value` lines into the same structure as a `data.yaml`."""
    pairs = (line.partition("=") for line in read_text(path, MAX_CONFIG_BYTES).splitlines())
    config: dict[str, Any] = {key.strip(): value.strip() for key, _, value in pairs if value}
    config = {
        key: _prefer_file_beside(path, value) for key, value in config.items() if key[:1] != "#"
    }
    names = os.path.join(path.parent, config.get("names", ""))
    if not os.path.isfile(names):
        raise DetbenchError(f"{path}: `names` must be a file of class names")
    return config | {"names": read_names(names)}


def _prefer_file_beside(config: Path, written: str) -> str:
    """Return just the file name if that file lies beside the config, or else the path as written.

    Darknet's paths start from the folder in which it ran, which is unknown here.
    """
    name = written.replace("\\", "/").rpartition("/")[2]
    return name if (config.parent / name).is_file() else written


def _read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML config, in which every scalar stays text."""
    import yaml

    try:
        # BaseLoader builds only text, lists and maps, so a class named `on` stays "on".
        config = yaml.load(read_text(path, MAX_CONFIG_BYTES), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", error)
        raise DetbenchError(f"{path}{line}: not valid YAML: {cause}") from None
    except RecursionError:
        raise DetbenchError(f"{path}: nested too deeply") from None
    if not isinstance(config, dict):
        raise DetbenchError(f"{path}: expected keys such as `val` and `names`")
    return config


def _classes(config: dict[str, Any], path: Path) -> dict[int, str]:
    """Return the class names by number. A list of `names` must agree with any count in `nc`."""
    names = config.get("names")
    count = config.get("nc")
    if isinstance(names, list):
        if count and count != str(len(names)):
            raise DetbenchError(f"{path}: `nc` is not {len(names)}, the number of `names`")
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        number.isdecimal() and isinstance(name, str) for number, name in names.items()
    ):
        raise DetbenchError(f"{path}: `names` must be a list of class names, or a map by number")
    return {int(number): name for number, name in names.items()}


def _entries(config: dict[str, Any], split: str, path: Path) -> tuple[list[str], list[Path]]:
    """Return the folders and list files of a split, and the folders that they may start from."""
    here = path.absolute().parent
    root = config.get("path", "")
    entries = config[split] if isinstance(config[split], list) else [config[split]]
    if not all(isinstance(entry, str) for entry in [root, *entries]):
        raise DetbenchError(f"{path}: `path` and `{split}` must be paths")
    # The config's `path` key is often stale, so the config's own folder is a base too.
    bases = [here / Path(root.replace("\\", "/")).expanduser(), here]
    return [entry.replace("\\", "/") for entry in entries], bases


def _spellings(entry: str) -> list[str]:
    """Return the paths that an entry may mean. Roboflow writes ../valid to mean ./valid."""
    return [entry.removeprefix("../"), entry]


def _image_files(config: dict[str, Any], split: str, path: Path) -> list[str]:
    """Return the paths of a split's images. Every entry must exist and have some images."""
    entries, bases = _entries(config, split, path)
    images = []
    for entry in entries:
        place = _first_existing(_spellings(entry), bases)
        if place is None:
            raise DetbenchError(
                f"{path}: `{split}: {entry}` is not at {bases[0] / entry}. "
                "Correct it, or give --images."
            )
        found = list_files(Path(place)) if os.path.isdir(place) else _listed_images(place, bases)
        if not found:
            raise DetbenchError(
                f"{path}: found no images for the split {split!r} in {place}. "
                "Correct it, or give --images."
            )
        images += found
    return images


def _listed_images(list_file: str, bases: list[Path]) -> list[str]:
    """Return the paths of the images in a list file. One that has moved is sought near the list."""
    images = []
    bases = [Path(list_file).parent, *bases]
    nearby = ImageFolder(bases[0])
    for listed_at, entry in _list_entries(list_file):
        # Darknet's lists start with data/, the name of the folder that they lie in.
        image = _first_existing([entry, entry.removeprefix("data/")], bases)
        if image is None and (moved := nearby.find(entry)):
            image = os.path.join(nearby.path, moved)
        if image is None:
            raise DetbenchError(
                f"{listed_at}: there is no image {entry}. If it lies elsewhere, give --images."
            )
        images.append(image)
    return images


def _list_entries(list_file: str) -> Iterator[tuple[str, str]]:
    """Yield ("FILE, line N", path) for each distinct path in a list of images."""
    refuse_archive(list_file)
    seen = set()
    for number, line in enumerate(read_text(list_file).splitlines(), 1):
        if (entry := line.strip().replace("\\", "/")) and entry not in seen:
            seen.add(entry)
            yield f"{list_file}, line {number}", entry


def _first_existing(entries: list[str], bases: list[Path]) -> str | None:
    places = (os.path.abspath(os.path.join(base, entry)) for base in bases for entry in entries)
    return next(filter(os.path.exists, places), None)


def _opens(path: Path) -> bool:
    return bool(re.search(rb"""(?m)\bnames["']?\s*[:=]""", peek(path, ".yaml", ".yml", ".data")))


FORMAT = LabelFormat(name="YOLO", opens=_opens, read=_read, holds_splits=True)
