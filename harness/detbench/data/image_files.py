"""List files on disk, name images after their files, and check images before long work starts."""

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

HIDDEN = (".", "__MACOSX")  # the prefixes of names that are never searched


def list_files(
    folder: Path | str, suffixes: tuple[str, ...] = IMAGE_SUFFIXES, deep: bool = True
) -> list[str]:
    """Return the sorted paths of the files in `folder` that end in one of the lower-case
    `suffixes`.

    Subfolders are searched if `deep`. Hidden files, such as macOS's `._` metadata, are skipped.
    """
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if deep and not name.startswith(HIDDEN)]
        wanted = (name for name in names if name.lower().endswith(suffixes) and name[0] != ".")
        found += [os.path.join(parent, name) for name in wanted]
    return sorted(found)


def text_files_in(folder: Path | str) -> list[str]:
    """Return the sorted paths of the `.txt` files directly inside `folder`."""
    return list_files(folder, (".txt",), deep=False)


def stem_of(path: str) -> str:
    """Return a file's name without its last suffix."""
    return os.path.splitext(os.path.basename(path))[0]


def by_name(paths: Iterable[str]) -> dict[str, str]:
    """Return the paths keyed by a unique name, sorted by that name.

    The names are the files' stems. If any stem repeats, every name is instead the path below the
    folder that all files share, without the suffix.
    """
    paths = list(dict.fromkeys(paths))
    names = [stem_of(path) for path in paths]
    if len(set(names)) < len(names):
        # The folders that the first and last paths share are shared by all the paths between them.
        folders = [path.replace(os.sep, "/").split("/")[:-1] for path in (min(paths), max(paths))]
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(*folders, strict=False))
        prefix_length = sum(len(folder) + 1 for folder, _ in shared)
        names = [os.path.splitext(path[prefix_length:])[0].replace(os.sep, "/") for path in paths]
    named: dict[str, str] = {}
    for name, path in sorted(zip(names, paths, strict=True)):
        if named.setdefault(name, path) != path:
            raise DetbenchError(
                f"{named[name]} and {path} share the stem {name!r}, so labels and predictions "
                "could mean either. Rename or remove one."
            )
    return named


def image_sizes(dataset: Dataset, images: Ints) -> Ints:
    """Return the (width, height) in pixels for each image index in `images`, with shape (N, 2).

    An image's file is opened only if the labels do not give its size.
    """
    sizes = dataset.sizes.copy()
    lacks_size = (images >= 0) & (sizes.min(1)[images] == 0)
    for image in np.unique(images[lacks_size]):
        sizes[image] = photo_size(dataset.path_of(image))
    return sizes[images]


def image_faults(dataset: Dataset) -> list[str]:
    """Return a message for each image that is missing, broken, or not the size in its labels."""
    faults = []
    for image, summary in enumerate(summarise(dataset.paths())):
        width, height = dataset.sizes[image].tolist()
        if isinstance(summary, DetbenchError):
            faults.append(str(summary))
        elif width and height and summary.size != (width, height):
            actual = "{}x{}".format(*summary.size)
            fault = f"{dataset.path_of(image)}: is {actual}, but its labels say {width}x{height}."
            if summary.size == (height, width):
                fault += " The labels may ignore its EXIF rotation."
            faults.append(fault)
    return faults


def require_images(dataset: Dataset) -> None:
    """Raise an error if there are no images, any is unusable, or the boxes are not in pixels."""
    if not len(dataset):
        raise DetbenchError(f"{dataset.name} has no images")
    if len(dataset.objects) and np.abs(dataset.objects.xywh).max() <= 1:
        raise DetbenchError(f"{dataset.name}: its boxes are fractions, where pixels are expected")
    if faults := image_faults(dataset):
        advice = " If they lie elsewhere, give --images." if len(faults) == len(dataset) else ""
        heading = f"{len(faults)} of {len(dataset)} images cannot be used.{advice}"
        raise DetbenchError("\n  ".join([heading, *faults[:5]]))
