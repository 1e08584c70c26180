"""Load a dataset from a path or a built-in name, and find the other splits that lie beside it."""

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
from detbench.data.image_search import PROBED_IMAGES
from detbench.data.labels import LabelFormat, Labels, LabelSource
from detbench.data.records import garbage_collection_paused
from detbench.data.split_names import only_split, split_kind, split_of

BUILT_IN = ("coco-val2017", "sample")
# A folder with one of these names is a part of a dataset, so the dataset is not named after it.
LABEL_FOLDERS = ("annotations", "labels", "label_2", "main", "imagesets")

# These limits decide when boxes were written as corners by mistake. They are set by judgement.
MIN_BOXES = 5  # a dataset with fewer boxes is not tested
PROBED_BOXES = 200  # about this many are compared with the sizes of their images
MIN_SHARE_OUTSIDE = 0.2  # at least this share of those must overflow their image, read as xywh


class Source(NamedTuple):
    """A dataset's path or built-in name, with a function that lists the plugins' label formats."""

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
        """Load one split, with the arguments that `detbench.load_dataset` documents.

        The images are sampled to `limit` first. Then `class_map` merges classes, and `classes`
        selects among the merged ones.
        """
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
            with garbage_collection_paused():
                dataset = self._read(Path(self.place).expanduser(), split, image_root).sample(limit)
        if class_map:
            dataset = merge_classes(dataset, class_map)
        return narrow_classes(dataset, classes) if classes else dataset

    def _read(self, path: Path, split: str | None, images: Path | None) -> Dataset:
        """Detect the format at `path`, and read the labels with that format's reader."""
        if not path.exists():
            raise DetbenchError(f"{path}: no such file or folder. Built in: {', '.join(BUILT_IN)}.")
        label_format, path, notes = find_labels(path, split, self.more_formats)
        named_split = "" if label_format.holds_splits else only_split(path, split)
        source = LabelSource(path, split, images)
        try:
            dataset = label_format.read(source)
        except Exception as error:
            # Only a plugin's unexpected error is reworded. In a built-in reader it is our own bug.
            if label_format in FORMATS or isinstance(error, DetbenchError):
                raise
            raise DetbenchError(
                f"{path}: not read as {label_format.name}: {summary_of(error)}"
            ) from None
        if isinstance(dataset, Labels):
            dataset = assemble(dataset, source, dataset.split or named_split)
        dataset = _fix_corner_boxes(dataset)
        return replace(
            dataset,
            name=_dataset_name(path),
            format=label_format.name,
            notes=(*notes, *dataset.notes),
        )


def _dataset_name(path: Path) -> str:
    """Return the name of the nearest folder that is not named for labels or for a split."""
    folder = path.resolve() if path.is_dir() else path.resolve().parent
    while folder.name.lower() in (*LABEL_FOLDERS, split_of(folder)) and folder.parent.name:
        folder = folder.parent
    return folder.name


def _fix_corner_boxes(dataset: Dataset) -> Dataset:
    """Convert boxes that were written as (x1, y1, x2, y2) where (x, y, width, height) belongs.

    Scripts often make this mistake. The boxes are converted only if every one is valid as corners,
    and if in a sample many overflow their images as written while none does as corners.
    """
    objects = dataset.objects
    written = objects.xywh
    if len(objects) < MIN_BOXES or (written[:, 2:] < written[:, :2]).any():
        return dataset
    rows = np.arange(0, len(objects), max(1, len(objects) // PROBED_BOXES))
    try:
        sizes = image_sizes(dataset, objects.image[rows]) + 1  # with a pixel of tolerance
    except DetbenchError:
        return dataset
    overflows = (xywh_to_xyxy(written[rows])[:, 2:] > sizes).any(1)
    # A box that starts outside its image is outside in either box format, so it is no evidence.
    overflows &= (written[rows, :2] >= -1).all(1)
    if (
        overflows.mean() < MIN_SHARE_OUTSIDE
        or overflows.sum() < 2
        or (written[rows, 2:] > sizes).any()
    ):
        return dataset
    xywh = xyxy_to_xywh(written)
    area = np.minimum(objects.area, xywh[:, 2] * xywh[:, 3])
    note = "The boxes are read as corners, since as widths and heights many leave their images."
    objects = replace(objects, xywh=xywh, area=area)
    return replace(dataset, objects=objects, notes=(*dataset.notes, note))


def splits_seen_in_training(source: Source, scored: Dataset) -> list[Dataset]:
    """Return the splits that a model scored on `scored` has probably seen, where they can be found.

    These are the training split and, if `scored` is a test split, also the validation split.
    """
    kinds = {"train": [], "trainval": [], "test": ["train", "val"]}
    wanted = kinds.get(split_kind(scored.split), ["train"])
    return [found for kind in wanted if (found := other_split(source, scored, kind))]


def other_split(source: Source, scored: Dataset, kind: str) -> Dataset | None:
    """Return the dataset's split of this `kind`, such as "train", or `None` if it cannot be found.

    Both its labels and its images must exist. A split that is only `scored` under another name, as
    in a config that was written for evaluation alone, also gives `None`.
    """
    if source.place in BUILT_IN:
        return None
    for place in _places_with_splits(Path(source.place).expanduser().absolute(), scored):
        for images in (None, scored.image_root):
            try:
                found = source._replace(place=place).load(split=kind, images=images)
            except DetbenchError:
                continue
            paths = found.paths()
            if split_kind(found.split) == kind and any(map(os.path.isfile, paths[:PROBED_IMAGES])):
                own_paths = set(paths)
                scored_paths = set(scored.paths())
                # When the scored split's image folder is used, a superset is an alias too.
                is_alias = own_paths >= scored_paths if images else own_paths == scored_paths
                return None if is_alias else found
    return None


def _places_with_splits(source: Path, scored: Dataset) -> Iterator[Path]:
    """Yield `source` and, if it holds one split, the folders above it that may hold the rest."""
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
