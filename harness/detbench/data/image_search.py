"""Find the image files that labels refer to.

Labels often come from another machine, so the folders, case, accents or suffix in a name may differ
from those on disk. A loose match ignores such differences.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from detbench.core.images import IMAGE_SUFFIXES
from detbench.data.image_files import list_files
from detbench.data.labels import LabelSource

# The conventional names of image folders, in order of preference.
IMAGE_FOLDERS = ("images", "jpegimages", "image_2", "imgs", "img", "image", "data")
# The names of folders whose images are meant to have no objects.
BACKGROUND_FOLDERS = ("background", "backgrounds", "negative", "negatives")
# Set by judgement: about this many are looked up to test whether a folder is the right one.
PROBED_IMAGES = 5
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds this to an uploaded file's name


def name_key(name: str) -> str:
    """Normalise a file name for comparison: fold case, and compose accents that macOS splits."""
    if name.isascii():
        return name.strip().lower()
    # Under an ASCII locale, Python represents the non-ASCII bytes of a file name as surrogates.
    text = name.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
    return unicodedata.normalize("NFKC", text).strip().casefold()


def is_named_for_backgrounds(folder: str) -> bool:
    """Return whether a folder or its parent has a name such as `backgrounds` or `negatives`."""
    return any(name in BACKGROUND_FOLDERS for name in Path(folder.lower()).parts[-2:])


def without_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def loose_names(file: str) -> Iterator[str]:
    """Yield the keys for matching a file loosely, with the most specific first.

    `A/b.JPG` gives `a/b.jpg`, `b.jpg`, `a/b` and `b`. The name without Label Studio's upload prefix
    comes last.
    """
    parts = name_key(file).replace("\\", "/").split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    yield from tails
    yield from map(without_image_suffix, tails)
    if (original := _UPLOAD_PREFIX.sub("", parts[-1])) != parts[-1]:
        yield from (original, without_image_suffix(original))


class ImageFolder:
    """A folder in which images are looked up by name. Its files are listed once, when needed."""

    def __init__(self, path: Path, deep: bool = True) -> None:
        """Subfolders are listed only if `deep`, which suits a folder that is meant for images."""
        self.path = Path(os.path.abspath(path))
        self._deep = deep

    @cached_property
    def files(self) -> list[str]:
        """Return the paths of the images, relative to the folder and with forward slashes."""
        start = len(os.path.join(self.path, ""))
        found = list_files(self.path, deep=self._deep)
        return [file[start:].replace(os.sep, "/") for file in found]

    @cached_property
    def _file_by_key(self) -> dict[str, str | None]:
        """Map each loose name to its file, or to `None` if several files share that name."""
        named: dict[str, str | None] = {}
        for file in self.files:
            for key in loose_names(file):
                named[key] = file if named.get(key, file) == file else None
        # A whole relative path is never ambiguous, even if a longer path ends with it.
        return named | {file: file for file in self.files}

    def has(self, file: str) -> bool:
        return os.path.isfile(os.path.join(self.path, file))

    def find(self, *names: str) -> str | None:
        """Return the file of the first name that matches exactly one file, or `None`."""
        for name in filter(None, names):
            if found := self._file_by_key.get(name):
                return found
            if self.has(name):
                return name
            for key in loose_names(name):
                if found := self._file_by_key.get(key):
                    return found
        return None

    def find_all(self, names: Sequence[Sequence[str]]) -> list[str | None]:
        """Return the file of each image, given the names that each image may have.

        If several images match one file, only an image whose first name is that file's exact path
        or stem gets it. The others get `None`.
        """
        found = [self.find(*aliases) for aliases in names]
        match_counts = Counter(found)
        return [
            file if match_counts[file] == 1 or names[image][0] in (file, _stem(file)) else None
            for image, file in enumerate(found)
        ]


def image_folder(source: LabelSource, split: str, names: Sequence[Sequence[str]]) -> ImageFolder:
    """Return the folder of the images. `names` lists the possible names of each image.

    A folder that the user gave is always used. Otherwise a few images are looked up in the
    conventional places near the labels, first exactly and then loosely. The fallback is the
    labels' own folder.
    """
    if source.images:
        return ImageFolder(source.images)
    if source.path.is_dir():
        label_folder = source.path.resolve()
        places = _places_for_folder(label_folder)
    else:
        label_folder = source.path.absolute().parent
        places = _places_for_file(source.path.absolute(), split)
    places = [place for place in places if place.path.is_dir()]
    probed = names[:: max(1, len(names) // PROBED_IMAGES)]
    for aliases in probed:
        for place in places:
            if place.has(aliases[0]):
                return place
    for place in places:
        if any(place.find(*aliases) for aliases in probed):
            return place
    return ImageFolder(label_folder, deep=False)


def mirrored_image_folders(labels: Path) -> list[Path]:
    """Return the image folders that mirror a label folder, such as `images/val` for `labels/val`.

    Sibling folders, such as `val/images` for `val/labels`, come after those.
    """
    beside = _image_subfolders(labels.parent)
    above = [folder / labels.name for folder in _image_subfolders(labels.parent.parent)]
    return [place for place in (*above, *beside) if place.is_dir()]


def _image_subfolders(folder: Path) -> list[Path]:
    """Return the subfolders that have a name in `IMAGE_FOLDERS`, in any case."""
    present = {name.lower(): name for name in os.listdir(folder)} if folder.is_dir() else {}
    return [folder / present[name] for name in IMAGE_FOLDERS if name in present]


def _places_for_folder(labels: Path) -> list[ImageFolder]:
    """Return where the images of a folder of label files may be, with the likeliest place first."""
    # The parent of a folder such as `Annotations` is the dataset, so it is worth a deep search.
    parent_is_dataset = labels.name.lower().startswith(("ann", "label", "xml", "json"))
    above = ImageFolder(labels.parent, deep=parent_is_dataset)
    return [ImageFolder(labels), *map(ImageFolder, mirrored_image_folders(labels)), above]


def _places_for_file(label_file: Path, split: str) -> list[ImageFolder]:
    """Return where the images of a single label file may be, with the likeliest place first."""
    places = []
    for base in (label_file.parent, label_file.parent.parent):
        subfolders = _image_subfolders(base)
        folders = [base / label_file.stem]
        if split:
            folders += [folder / split for folder in subfolders]
            folders += [base / split / "images", base / split]
        places += [*map(ImageFolder, folders + subfolders), ImageFolder(base, deep=False)]
    return places


def _stem(file: str | None) -> str:
    return without_image_suffix(os.path.basename(file or ""))
