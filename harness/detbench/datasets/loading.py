"""Tell which kind of dataset a path holds, and read it."""

import os
from collections.abc import Sequence
from pathlib import Path

from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.datasets.classes import ClassMap, merge_classes, narrow_classes
from detbench.datasets.coco import read_coco, split_of
from detbench.datasets.splits import NoSuchSplit, choose_split, split_kind

BUILT_IN = ("coco-val2017", "sample")


def load_dataset(
    source: str | os.PathLike[str],
    *,
    split: str | None = None,
    images: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    classes: Sequence[str] | None = None,
    class_map: ClassMap | None = None,
    photos: bool = True,
) -> Dataset:
    """Read COCO JSON, YOLO or Pascal VOC labels from a file or folder, or a built-in set by name.

    `limit` keeps a seeded sample. `class_map` lets one class stand for several names, and
    `classes` then narrows the set that is scored. Without `photos`, none are downloaded.
    """
    if limit is not None and limit < 1:
        raise DetbenchError(f"The limit must be at least 1, not {limit}")
    image_root = None if images is None else Path(images).expanduser().absolute()
    if image_root and not image_root.is_dir():
        raise DetbenchError(f"{images}: no such folder of images")
    if isinstance(source, str) and source in BUILT_IN:
        from detbench.datasets.built_in import load_built_in

        dataset = load_built_in(source, split, limit, download=photos)
    else:
        dataset = _read(Path(source).expanduser(), split, image_root).sample(limit)
    if class_map:
        dataset = merge_classes(dataset, class_map)
    return narrow_classes(dataset, classes) if classes else dataset


def _read(path: Path, split: str | None, images: Path | None) -> Dataset:
    from detbench.datasets.voc import read_voc

    if not path.exists():
        raise DetbenchError(f"{path}: no such file or folder. Built in: {', '.join(BUILT_IN)}.")
    if path.is_dir():
        if labels := _label_file_in(path, split):
            return _read(labels, split, images)
        if next(path.glob("*.xml"), None) or next(path.glob("*/*.xml"), None):
            return read_voc(path, split, images)
        raise DetbenchError(f"{path}: holds no COCO JSON, YOLO data.yaml or Pascal VOC XML")
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        from detbench.datasets.yolo import read_yolo

        return read_yolo(path, split, images)
    sets = [parent for parent in path.resolve().parents if parent.name.lower() == "imagesets"]
    if suffix == ".txt" and sets:
        return read_voc(sets[0].parent, path, images)
    if suffix != ".json":
        raise DetbenchError(f"{path}: expected a .json, a .yaml, a VOC split list or a folder")
    if split and split_kind(split) != split_kind(split_of(path)):
        raise NoSuchSplit(f"{path}: a COCO file is one split. For {split!r}, give its folder.")
    return read_coco(path, images)


def _label_file_in(folder: Path, split: str | None) -> Path | None:
    """The folder's one YOLO config or, failing that, its COCO file for the split."""
    configs = [path for path in sorted(folder.glob("*.y*ml")) if _mentions(path, b"names")]
    if configs:
        return _the_one([path for path in configs if path.stem == "data"] or configs, folder)
    nearby = sorted([*folder.glob("*.json"), *folder.glob("*/*.json")])
    files = [path for path in nearby[:200] if _mentions(path, b'"images"', b'"annotations"')]
    files = [path for path in files if path.name.startswith("instances")] or files
    if not files or not any(map(split_of, files)):
        return _the_one(files, folder) if files else None
    chosen = choose_split(split, sorted({split_of(path) for path in files} - {""}), folder)
    return _the_one([path for path in files if split_of(path) == chosen], folder)


def _mentions(path: Path, *words: bytes) -> bool:
    """Whether a file has one of these words near its start or its end."""
    if path.name.startswith(".") or not path.is_file():
        return False
    with open(path, "rb") as file:
        ends = file.read(1 << 16)
        file.seek(max(0, path.stat().st_size - (1 << 16)))
        ends += file.read()
    return any(word in ends for word in words)


def _the_one(paths: list[Path], folder: Path) -> Path:
    if len(paths) > 1:
        choices = ", ".join(str(path.relative_to(folder)) for path in paths)
        raise DetbenchError(f"{folder}: holds several label files. Name one of {choices}.")
    return paths[0]
