"""YOLO labels that a config file describes: ultralytics' `data.yaml`, or Darknet's `obj.data`."""

import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from detbench.core.errors import DetbenchError
from detbench.core.files import MAX_CONFIG_BYTES, read_text
from detbench.datasets.formats.class_lists import read_names
from detbench.datasets.formats.yolo import read_labels
from detbench.datasets.image_files import list_files
from detbench.datasets.image_search import ImageFolder
from detbench.datasets.labels import LabelFormat, Labels, LabelSource
from detbench.datasets.sniffing import ends_of
from detbench.datasets.splits import choose_split

NOT_SPLITS = """names nc path download roboflow kpt_shape kpt_names flip_idx channels classes backup
    eval""".split()


def _read(source: LabelSource) -> Labels:
    """`images` stands in for the folder that the file gives for the split."""
    path, split, images = source
    config = _read_darknet(path) if path.suffix.lower() == ".data" else _read_yaml(path)
    classes = _classes(config, path)
    offered = [key for key, value in config.items() if value and key not in NOT_SPLITS]
    split = choose_split(split, offered, path) if offered or not images else split or ""
    files = list_files(images.absolute()) if images else _image_files(config, split, path)
    if not files:
        raise DetbenchError(f"{path}: found no images for the split {split!r}")
    label_folder = cache(_label_folder)
    folders = {file: label_folder(os.path.dirname(file)) for file in files}
    return replace(read_labels(folders, classes, "kpt_shape" in config), split=split)


def _read_darknet(path: Path) -> dict[str, Any]:
    pairs = (line.partition("=") for line in read_text(path, MAX_CONFIG_BYTES).splitlines())
    config: dict[str, Any] = {key.strip(): value.strip() for key, _, value in pairs if value}
    config = {key: _beside(path, value) for key, value in config.items() if key[:1] != "#"}
    if not os.path.isfile(names := os.path.join(path.parent, config.get("names", ""))):
        raise DetbenchError(f"{path}: `names` must be a file of class names")
    return config | {"names": read_names(names)}


def _beside(config: Path, written: str) -> str:
    """Darknet's paths are from where it ran, so take a file of that name beside the config."""
    name = written.replace("\\", "/").rpartition("/")[2]
    return name if (config.parent / name).is_file() else written


def _read_yaml(path: Path) -> dict[str, Any]:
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
    names, count = config.get("names"), config.get("nc")
    if isinstance(names, list):
        if count and count != str(len(names)):
            raise DetbenchError(f"{path}: `nc` is not {len(names)}, the number of `names`")
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        number.isdecimal() and isinstance(name, str) for number, name in names.items()
    ):
        raise DetbenchError(f"{path}: `names` must be a list of class names, or a map by number")
    return {int(number): name for number, name in names.items()}


def _image_files(config: dict[str, Any], split: str, path: Path) -> list[str]:
    here, root = path.absolute().parent, config.get("path", "")
    entries = config[split] if isinstance(config[split], list) else [config[split]]
    if not all(isinstance(entry, str) for entry in [root, *entries]):
        raise DetbenchError(f"{path}: `path` and `{split}` must be paths")
    # `path` is often stale, and Roboflow writes ../valid for a folder beside the file.
    bases = [here / Path(root.replace("\\", "/")).expanduser(), here]
    images = []
    for written in entries:
        entry = written.replace("\\", "/")
        place = _first_existing([entry.removeprefix("../"), entry], bases)
        if place is None:
            raise DetbenchError(
                f"{path}: `{split}: {written}` is not at {bases[0] / entry}. "
                "Correct it, or give --images."
            )
        images += list_files(Path(place)) if os.path.isdir(place) else _listed(place, bases)
    return images


def _listed(list_file: str, bases: list[Path]) -> list[str]:
    images, bases = [], [Path(list_file).parent, *bases]
    nearby = ImageFolder(bases[0])
    for number, line in enumerate(read_text(list_file).splitlines(), 1):
        if entry := line.strip().replace("\\", "/"):
            # Darknet's lists start with data/, the name of the folder that they lie in.
            image = _first_existing([entry, entry.removeprefix("data/")], bases)
            if image is None and (moved := nearby.find(entry)):
                image = os.path.join(nearby.path, moved)
            if image is None:
                raise DetbenchError(f"{list_file}, line {number}: there is no image {entry}")
            images.append(image)
    return images


def _first_existing(entries: list[str], bases: list[Path]) -> str | None:
    places = (os.path.abspath(os.path.join(base, entry)) for base in bases for entry in entries)
    return next(filter(os.path.exists, places), None)


def _label_folder(images: str) -> str:
    """The last `images` in a folder's path becomes `labels`."""
    if not (parts := re.fullmatch(r"(.*[/\\])(?i:images|jpegimages)([/\\].*)?", images)):
        return images
    twins = [f"{parts[1]}{name}{parts[2] or ''}" for name in ("labels", "Labels")]
    return next(filter(os.path.isdir, twins), images)


def _opens(path: Path) -> bool:
    return bool(re.search(rb"""(?m)\bnames["']?\s*[:=]""", ends_of(path, ".yaml", ".yml", ".data")))


FORMAT = LabelFormat(name="YOLO", opens=_opens, read=_read, holds_splits=True)
