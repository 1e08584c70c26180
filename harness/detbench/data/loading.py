"""Find the splits that lie beside the one that is scored."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detbench.core.boxes import xywh_to_xyxy, xyxy_to_xywh
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError, summary_of
from detbench.data.archives import refuse_archive
from detbench.data.assembly import assemble
from detbench.data.classes import ClassMap, merge_classes, narrow_classes
from detbench.data.discovery import FORMATS, find_labels
from detbench.data.image_files import image_sizes
from detbench.data.labels import LabelFormat, Labels, LabelSource
from detbench.data.records import collection_paused
from detbench.data.splits import only_split, split_kind, split_of

BUILT_IN = ("coco-val2017", "sample")
LABEL_FOLDERS = ("annotations", "labels", "label_2", "main", "imagesets")
FEWEST_BOXES, PROBED_BOXES, MANY_OUTSIDE = 5, 200, 0.2


class Source(NamedTuple):
    """Where a dataset is, and the formats that plugins bring."""

    place: str | os.PathLike[str]
    more_formats: Callable[[], Iterable[LabelFormat]] = tuple

    def load(
        self,
        *,
        split: str | None = None,
        images: str | os.PathLike[str] | None = None,
        limit: int | None = None,
        classes: Sequence[str] | None = None,
        class_map: ClassMap | None = None,
        download: bool = True,
    ) -> Dataset:
        if limit is not None and limit < 1:
            raise DetbenchError(f"The limit must be at least 1, not {limit}")
        image_root = None if images is None else Path(images).expanduser().absolute()
        if image_root and not image_root.is_dir():
            refuse_archive(image_root)
            raise DetbenchError(f"{images}: no such folder of images")
        if isinstance(self.place, str) and self.place in BUILT_IN:
            from detbench.data.built_in import load_built_in

            dataset = load_built_in(self.place, split, limit, download)
        else:
            with collection_paused():
                dataset = self._read(Path(self.place).expanduser(), split, image_root).sample(limit)
        if class_map:
            dataset = merge_classes(dataset, class_map)
        return narrow_classes(dataset, classes) if classes else dataset

    def _read(self, path: Path, split: str | None, images: Path | None) -> Dataset:
        if not path.exists():
            raise DetbenchError(f"{path}: no such file or folder. Built in: {', '.join(BUILT_IN)}.")
        known, path, notes = find_labels(path, split, self.more_formats)
        named_split = "" if known.holds_splits else only_split(path, split)
        source = LabelSource(path, split, images)
        try:
            dataset = known.read(source)
        except Exception as error:
            if known in FORMATS or isinstance(error, DetbenchError):
                raise
            raise DetbenchError(f"{path}: not read as {known.name}: {summary_of(error)}") from None
        if isinstance(dataset, Labels):
            dataset = assemble(dataset, source, dataset.split or named_split)
        dataset = _with_corners_mended(dataset)
        return replace(
            dataset, name=_name_of(path), format=known.name, notes=(*notes, *dataset.notes)
        )


def _name_of(path: Path) -> str:
    folder = path.resolve() if path.is_dir() else path.resolve().parent
    while folder.name.lower() in (*LABEL_FOLDERS, split_of(folder)) and folder.parent.name:
        folder = folder.parent
    return folder.name


def _with_corners_mended(dataset: Dataset) -> Dataset:
    """Scripts often write corners where a width and a height belong. The images' edges tell."""
    objects = dataset.objects
    raw = objects.xywh
    if len(objects) < FEWEST_BOXES or (raw[:, 2:] < raw[:, :2]).any():
        return dataset
    rows = np.arange(0, len(objects), max(1, len(objects) // PROBED_BOXES))
    try:
        sizes = image_sizes(dataset, objects.image[rows]) + 1
    except DetbenchError:
        return dataset
    leaves = (xywh_to_xyxy(raw[rows])[:, 2:] > sizes).any(1)
    leaves &= (raw[rows, :2] >= -1).all(1)  # the others leave under either reading
    if leaves.mean() < MANY_OUTSIDE or leaves.sum() < 2 or (raw[rows, 2:] > sizes).any():
        return dataset
    xywh = xyxy_to_xywh(raw)
    area = np.minimum(objects.area, xywh[:, 2] * xywh[:, 3])
    note = "The boxes are read as corners, since as widths and heights many leave their images."
    objects = replace(objects, xywh=xywh, area=area)
    return replace(dataset, objects=objects, notes=(*dataset.notes, note))


PROBED = 5


def splits_learnt_from(source: Source, scored: Dataset) -> list[Dataset]:
    """The training split and, for a test split, the validation split, where they are at hand."""
    kinds = {"train": [], "trainval": [], "test": ["train", "val"]}
    wanted = kinds.get(split_kind(scored.split), ["train"])
    return [found for kind in wanted if (found := other_split(source, scored, kind))]


def other_split(source: Source, scored: Dataset, kind: str) -> Dataset | None:
    """The split of this kind, if its labels and images can be found.

    One that is only the scored split under another name, as in a config that was written for
    evaluation alone, is none.
    """
    if source.place in BUILT_IN:
        return None
    for place in _places(Path(source.place).expanduser().absolute(), scored):
        for images in (None, scored.image_root):
            try:
                found = source._replace(place=place).load(split=kind, images=images)
            except DetbenchError:
                continue
            paths = found.paths()
            if split_kind(found.split) == kind and any(map(os.path.isfile, paths[:PROBED])):
                is_alias = set(paths).issuperset(scored.paths()) and images is not None
                return None if is_alias or set(paths) == set(scored.paths()) else found
    return None


def _places(source: Path, scored: Dataset) -> Iterator[Path]:
    """The source, and for one split's own file or folder, the folders that hold all of them."""
    yield source
    if source.suffix.lower() in (".yaml", ".yml") or not scored.split:
        return
    folder = source if source.is_dir() else source.parent
    if source.is_file():
        yield folder
    if split_kind(folder.name) == split_kind(scored.split):
        yield folder.parent
    elif source.suffix.lower() == ".txt":
        yield from (up.parent for up in source.parents if up.name.lower() == "imagesets")
