"""Find the images that labels name, though their folders, case or accents are written otherwise."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from detbench.core.images import IMAGE_SUFFIXES
from detbench.data.image_files import list_files

IMAGE_FOLDERS = ("images", "jpegimages", "image_2", "imgs", "img", "image", "data")
BACKGROUND_FOLDERS = ("background", "backgrounds", "negative", "negatives")
PROBED = 5
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio adds


def name_key(name: str) -> str:
    """A file's name without its case, and with accents composed, as macOS does not."""
    if name.isascii():
        return name.strip().lower()
    text = name.encode("utf-8", "surrogateescape").decode("utf-8", "replace")  # an ASCII locale's
    return unicodedata.normalize("NFKC", text).strip().casefold()


def is_named_for_backgrounds(folder: str) -> bool:
    """Return whether a folder, or the one whose `images` it is, has a name like `backgrounds`."""
    names = [name for name in Path(folder.lower()).parts[-2:] if name not in IMAGE_FOLDERS]
    return any(name in BACKGROUND_FOLDERS for name in names)


def without_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def loose_names(file: str) -> Iterator[str]:
    """Keys that a file may be known by, from the whole path down to its stem."""
    parts = name_key(file).replace("\\", "/").split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    yield from tails
    yield from map(without_image_suffix, tails)
    if (original := _UPLOAD_PREFIX.sub("", parts[-1])) != parts[-1]:
        yield from (original, without_image_suffix(original))


class ImageFolder:
    """A folder in which images are looked up."""

    def __init__(self, path: Path, is_for_images: bool = True) -> None:
        """Only a folder that `is_for_images` is searched to any depth."""
        self.path, self._is_for_images = Path(os.path.abspath(path)), is_for_images

    @cached_property
    def files(self) -> list[str]:
        start = len(os.path.join(self.path, ""))
        found = list_files(self.path, deep=self._is_for_images)
        return [file[start:].replace(os.sep, "/") for file in found]

    @cached_property
    def _by_name(self) -> dict[str, str | None]:
        named: dict[str, str | None] = {}
        for file in self.files:
            for key in loose_names(file):
                named[key] = file if named.get(key, file) == file else None
        # A whole path is never in doubt, though another may end with it.
        return named | {file: file for file in self.files}

    def has(self, file: str) -> bool:
        return os.path.isfile(os.path.join(self.path, file))

    def find(self, *names: str) -> str | None:
        """The one file that the first fitting name stands for."""
        for name in filter(None, names):
            if name in self._by_name and (found := self._by_name[name]):
                return found
            if self.has(name):
                return name
            if found := next(filter(None, map(self._by_name.get, loose_names(name))), None):
                return found
        return None

    def find_all(self, names: Sequence[Sequence[str]]) -> list[str | None]:
        """`find` for many images. A file that several would share goes to none by a loose name."""
        found = [self.find(*of_image) for of_image in names]
        shares = Counter(found)
        return [
            file if shares[file] == 1 or names[image][0] in (file, _stem(file)) else None
            for image, file in enumerate(found)
        ]


def image_folder(labels: Path, split: str, names: Sequence[Sequence[str]]) -> ImageFolder:
    """The usual place near these labels that holds their images; else the labels' own folder."""
    labels = labels.resolve() if labels.is_dir() else labels.absolute()
    places = _places_for_folder(labels) if labels.is_dir() else _places_for_file(labels, split)
    places = [place for place in places if place.path.is_dir()]
    probed = names[:: max(1, len(names) // PROBED)]
    for of_image in probed:
        if place := next((place for place in places if place.has(of_image[0])), None):
            return place
    holders = (place for place in places if any(place.find(*of_image) for of_image in probed))
    return next(holders, ImageFolder(labels if labels.is_dir() else labels.parent, False))


def image_twins(labels: Path) -> list[Path]:
    """For `labels/val` or `val/labels`: the folders such as `images/val` or `val/images`."""
    beside = image_subfolders(labels.parent)
    above = [folder / labels.name for folder in image_subfolders(labels.parent.parent)]
    return [place for place in (*above, *beside) if place.is_dir()]


def image_subfolders(folder: Path) -> list[Path]:
    present = {name.lower(): name for name in os.listdir(folder)} if folder.is_dir() else {}
    return [folder / present[name] for name in IMAGE_FOLDERS if name in present]


def _places_for_folder(labels: Path) -> list[ImageFolder]:
    is_inside_a_set = labels.name.lower().startswith(("ann", "label", "xml", "json"))
    above = ImageFolder(labels.parent, is_inside_a_set)
    return [ImageFolder(labels), *map(ImageFolder, image_twins(labels)), above]


def _places_for_file(labels: Path, split: str) -> list[ImageFolder]:
    places = []
    for base in (labels.parent, labels.parent.parent):
        of_images = image_subfolders(base)
        of_split = [base / split / "images", base / split] if split else []
        named = [base / labels.stem, *(folder / split for folder in of_images if split), *of_split]
        places += [*map(ImageFolder, named + of_images), ImageFolder(base, False)]
    return places


def _stem(file: str | None) -> str:
    return without_image_suffix(os.path.basename(file or ""))
