"""YOLO datasets: a `data.yaml`, images, and a text file of fractions per image."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from detbench.core.arrays import Floats, Ints
from detbench.core.dataset import Dataset, Objects, numbered_categories
from detbench.core.errors import DetbenchError
from detbench.core.files import MAX_CONFIG_BYTES, read_text
from detbench.core.images import photo_size
from detbench.datasets.image_files import by_name, list_files
from detbench.datasets.splits import choose_split

# Labelling tools leave fractions a little outside 0 to 1. Pixels are far outside.
FRACTION_LIMIT = 1.5


def read_yolo(path: Path, split: str | None, images: Path | None) -> Dataset:
    """Read one split. `images` stands in for the folder that the file gives for it."""
    config = _read_config(path)
    names = _class_names(config, path)
    others = ("names", "nc", "path", "download", "roboflow", "kpt_shape", "flip_idx", "channels")
    offered = [key for key, value in config.items() if value and key not in others]
    split = choose_split(split, offered, path) if offered or not images else split or ""
    paths = by_name(list_files(images.absolute()) if images else _image_files(config, split, path))
    if not paths:
        raise DetbenchError(f"{path}: found no images for the split {split!r}")

    label_files = [_label_file(file) for file in paths.values()]
    present = [os.path.isfile(file) for file in label_files]
    if not any(present):
        raise DetbenchError(f"{path}: no image has a label file; looked for {label_files[0]}")
    posed = "kpt_shape" in config
    rows = [
        read_rows(file, len(names), posed=posed) if there else []
        for file, there in zip(label_files, present, strict=True)
    ]
    sizes = np.array([photo_size(file) for file in paths.values()], np.int64)
    image, label, xywh, _ = rows_to_columns(rows, sizes)
    top = os.path.commonpath([os.path.dirname(file) for file in paths.values()])
    return Dataset(
        name=path.resolve().parent.name,
        split=split,
        image_ids=list(paths),
        files=[file[len(top) :].lstrip(os.sep) for file in paths.values()],
        image_root=Path(top),
        sizes=sizes,
        class_names=names,
        categories=numbered_categories(names),
        objects=Objects.plain(image, label, xywh),
    )


def _read_config(path: Path) -> dict[str, Any]:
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


def _class_names(config: dict[str, Any], path: Path) -> tuple[str, ...]:
    names, count = config.get("names"), config.get("nc")
    if isinstance(names, dict):
        if set(names) != {str(label) for label in range(len(names))}:
            raise DetbenchError(f"{path}: `names` must be numbered from 0 without gaps")
        names = [names[str(label)] for label in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise DetbenchError(f"{path}: `names` must be a list of class names, or a map from 0 up")
    if count and count != str(len(names)):
        raise DetbenchError(f"{path}: `nc` is not {len(names)}, the number of `names`")
    return tuple(names)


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
    for number, line in enumerate(read_text(list_file).splitlines(), 1):
        if entry := line.strip().replace("\\", "/"):
            # Darknet's lists start with data/, the name of the folder that they lie in.
            image = _first_existing([entry, entry.removeprefix("data/")], bases)
            if image is None:
                raise DetbenchError(f"{list_file}, line {number}: there is no image {entry}")
            images.append(image)
    return images


def _first_existing(entries: list[str], bases: list[Path]) -> str | None:
    places = (os.path.abspath(os.path.join(base, entry)) for base in bases for entry in entries)
    return next(filter(os.path.exists, places), None)


def _label_file(image: str) -> str:
    beside = os.path.splitext(image)[0] + ".txt"
    before, found, after = beside.rpartition(f"{os.sep}images{os.sep}")
    apart = os.path.join(before, "labels", after) if found else beside
    return beside if not os.path.isfile(apart) and os.path.isfile(beside) else apart


def read_rows(
    file: str, classes: int, *, scored: bool = False, posed: bool = False
) -> list[list[float]]:
    """Rows of class, centre x, centre y, width, height and score. A polygon gives its box."""
    rows = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            try:
                rows.append(_parse_row(fields[:5] if posed else fields, classes, scored))
            except ValueError as error:
                raise DetbenchError(f"{file}, line {number}: {error}") from None
    return rows


def _parse_row(fields: list[str], classes: int, scored: bool) -> list[float]:
    try:
        label, *shape = map(float, fields)
    except ValueError:
        raise ValueError(
            f"expected numbers with spaces between and decimal points, not {' '.join(fields)!r}"
        ) from None
    if not math.isfinite(label + sum(shape)):
        raise ValueError("NaN and infinity are not allowed")
    score = shape.pop() if scored and shape else 0.0
    if len(shape) < 4 or len(shape) % 2:
        last = ", then a score" if scored else ""
        raise ValueError(
            f"{len(fields)} fields; expected a class, then cx cy w h or a polygon{last}"
        )
    if not (0 <= label < classes and label.is_integer()):
        raise ValueError(
            f"class {fields[0]} is not one of the {classes} names (0 to {classes - 1})"
        )
    if max(shape) > FRACTION_LIMIT or min(shape) < -FRACTION_LIMIT:
        raise ValueError(
            "coordinates must be fractions of the image's size; these look like pixels"
        )
    if len(shape) > 4:
        (left, right), (top, bottom) = ((min(v), max(v)) for v in (shape[::2], shape[1::2]))
        shape = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    if shape[2] < 0 or shape[3] < 0:
        raise ValueError("the box has a negative width or height")
    return [label, *shape, score]


def rows_to_columns(
    rows: Sequence[list[list[float]]], sizes: Ints
) -> tuple[Ints, Ints, Floats, Floats]:
    """Each image's rows as image, label, pixel xywh and score columns."""
    image = np.repeat(np.arange(len(rows), dtype=np.int32), [len(of_image) for of_image in rows])
    table = np.array([row for of_image in rows for row in of_image], np.float64).reshape(-1, 6)
    centre, size = table[:, 1:3], table[:, 3:5]
    xywh = np.hstack([centre - size / 2, size]) * np.tile(sizes[image], 2)
    return image, table[:, 0].astype(np.int32), xywh, table[:, 5].copy()
