"""Finding the images of a dataset on disk, and checking them before long work starts."""

import os
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.core.images import IMAGE_SUFFIXES, photo_size
from detbench.data.image_summaries import summarise

HIDDEN = (".", "__MACOSX")


def list_files(
    folder: Path | str, suffixes: tuple[str, ...] = IMAGE_SUFFIXES, deep: bool = True
) -> list[str]:
    """Paths of the files in or below a folder, without hidden ones such as macOS's `._` twins."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if deep and not name.startswith(HIDDEN)]
        wanted = (name for name in names if name.lower().endswith(suffixes) and name[0] != ".")
        found += [os.path.join(parent, name) for name in wanted]
    return sorted(found)


def stem_of(path: str) -> str:
    """A file's name without its last suffix."""
    return os.path.splitext(os.path.basename(path))[0]


def by_name(paths: Iterable[str]) -> dict[str, str]:
    """Files by stem, in order; by their path without suffix if stems repeat across folders."""
    paths = list(dict.fromkeys(paths))
    names = [stem_of(path) for path in paths]
    if len(set(names)) < len(names):
        folders = [path.replace(os.sep, "/").split("/")[:-1] for path in (min(paths), max(paths))]
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(*folders, strict=False))
        top = sum(len(folder) + 1 for folder, _ in shared)
        names = [os.path.splitext(path[top:])[0].replace(os.sep, "/") for path in paths]
    named: dict[str, str] = {}
    for name, path in sorted(zip(names, paths, strict=True)):
        if named.setdefault(name, path) != path:
            raise DetbenchError(
                f"{named[name]} and {path} share the stem {name!r}, so labels and predictions "
                "could mean either. Rename or remove one."
            )
    return named


def image_sizes(dataset: Dataset, images: Ints) -> Ints:
    """Widths and heights at these positions, from the files where the labels give none."""
    sizes = dataset.sizes.copy()
    for image in np.unique(images[(images >= 0) & (sizes.min(1)[images] == 0)]):
        sizes[image] = photo_size(dataset.path_of(image))
    return sizes[images]


def image_faults(dataset: Dataset) -> list[str]:
    """Every image that is missing, broken, or not the size that its labels were made for."""
    faults = []
    for image, summary in enumerate(summarise(dataset.paths())):
        width, height = stated = dataset.sizes[image].tolist()
        if isinstance(summary, DetbenchError):
            faults.append(str(summary))
        elif all(stated) and summary.size != (width, height):
            actual = "{}x{}".format(*summary.size)
            fault = f"{dataset.path_of(image)}: is {actual}, but its labels say {width}x{height}."
            if summary.size == (height, width):
                fault += " The labels may ignore its EXIF rotation."
            faults.append(fault)
    return faults


def require_images(dataset: Dataset) -> None:
    """Refuse a dataset with no images, or with any that cannot be used."""
    if not len(dataset):
        raise DetbenchError(f"{dataset.name} has no images")
    if len(dataset.objects) and np.abs(dataset.objects.xywh).max() <= 1:
        raise DetbenchError(f"{dataset.name}: its boxes are fractions, where pixels are expected")
    if faults := image_faults(dataset):
        advice = " If they lie elsewhere, give --images." if len(faults) == len(dataset) else ""
        heading = f"{len(faults)} of {len(dataset)} images cannot be used.{advice}"
        raise DetbenchError("\n  ".join([heading, *faults[:5]]))
