"""Turn the `Labels` that a format's reader returns into a checked `Dataset`.

This is the work that the formats share: finding the image files, naming the images, listing the
classes and checking the boxes. A background is an image without objects. Functions that take
`notes` append messages for the user to it.

An image's `size` is (0, 0) while it is unknown. A box's `label` is its class as the file wrote it,
a name or a number, whereas a category's `label` is an index into the dataset's class names.
"""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detbench.core.arrays import Floats
from detbench.core.dataset import Category, Dataset, Objects
from detbench.core.errors import DetbenchError, counted, some_of
from detbench.core.images import photo_size
from detbench.data import records
from detbench.data.image_files import by_name, stem_of
from detbench.data.image_search import image_folder, is_named_for_backgrounds, without_image_suffix
from detbench.data.labels import LabelledBox, LabelledImage, Labels, LabelSource


def assemble(labels: Labels, source: LabelSource, split: str) -> Dataset:
    """Build a dataset, with its images sorted by id and its boxes in pixels."""
    if not labels.images:
        raise DetbenchError(" ".join([f"{source.path}: has no labelled images.", *labels.notes]))
    root = labels.image_root
    images = labels.images
    notes = list(labels.notes)
    if root is None:
        root, images = _locate_images(labels, source, split, notes)
    if labels.in_fractions:
        images = [
            image if _has_size(image) else image._replace(size=photo_size(f"{root}/{image.file}"))
            for image in images
        ]
    image_by_id = _images_by_id(images, source.path)
    images = list(image_by_id.values())
    spellings = _categories(labels.classes, images, notes)
    sizes = np.array([image.size for image in images], np.int64)
    objects = _objects(images, spellings, source.path)
    if labels.in_fractions:
        xywh = objects.xywh * np.tile(sizes[objects.image], 2)
        objects = replace(objects, xywh=xywh, area=xywh[:, 2] * xywh[:, 3])
    first_spelling: dict[int, Category] = {}
    for category in spellings:
        first_spelling.setdefault(category.label, category)
    categories = tuple(first_spelling.values())
    return Dataset(
        name="",
        split=split,
        image_ids=list(image_by_id),
        files=[image.file for image in images],
        image_root=root,
        sizes=sizes,
        class_names=tuple(category.name for category in categories),
        categories=categories,
        objects=objects,
        fields=records.field_columns([image.fields for image in images]),
        notes=tuple(notes),
    )


def _has_size(image: LabelledImage) -> bool:
    return all(image.size)


def _locate_images(
    labels: Labels, source: LabelSource, split: str, notes: list[str]
) -> tuple[Path, list[LabelledImage]]:
    """Return the folder of the images, and each image with its path inside that folder.

    An image whose file is missing is kept, unless its size is needed to convert its boxes to
    pixels. Files that the labels do not list are added as backgrounds where the format implies it.
    """
    names = [_possible_names(image, source.path) for image in labels.images]
    folder = image_folder(source, split, names)
    files = folder.find_all(names)
    images = []
    missing = []
    for image, file, (likeliest_name, *_) in zip(labels.images, files, names, strict=True):
        if file is None:
            missing.append(os.path.basename(image.label_file or image.file))
            if labels.in_fractions and not _has_size(image):
                continue
        images.append(image._replace(file=file or _guess_missing_file(image, likeliest_name)))
    if not images:
        raise DetbenchError(
            f"{source.path}: its boxes are fractions, so the images are needed, and none is "
            "found. Give --images."
        )
    if len(missing) == len(files):
        # Labels without any images are not a fault: they can still score a file of predictions.
        return folder.path, images
    if missing:
        outcome = "left out" if len(images) < len(files) else "kept"
        notes.append(f"Labels without an image, {outcome}: {some_of(missing)}.")
    # `Labels.unlisted` says whether the folder's other files are backgrounds, belong to other
    # splits, or were never labelled.
    if labels.unlisted == "other splits":
        return folder.path, images
    unlisted_files = set(folder.files).difference(files)
    backgrounds = _backgrounds(unlisted_files, images) if labels.unlisted == "backgrounds" else []
    skipped = sorted(unlisted_files.difference(backgrounds))
    for outcome, affected in [("Taken as backgrounds,", backgrounds), ("Passed over", skipped)]:
        if affected:
            count = counted(len(affected), "image")
            notes.append(f"{outcome} {count} that the labels do not list: {some_of(affected, 3)}.")
    images += [LabelledImage(file, ()) for file in backgrounds]
    return folder.path, images


def _backgrounds(unlisted: Set[str], listed: Sequence[LabelledImage]) -> list[str]:
    """Return the unlisted images that are backgrounds, for a format that lists only boxes.

    Images in a folder with a name like `backgrounds` always count. Images beside labelled ones
    count if they are fewer than the listed images. The rest have more likely lost their labels.
    """
    labelled_folders = {os.path.dirname(image.file) for image in listed}
    declared = {file for file in unlisted if is_named_for_backgrounds(os.path.dirname(file))}
    likely = {file for file in unlisted - declared if os.path.dirname(file) in labelled_folders}
    return sorted(declared | likely if len(likely) < len(listed) else declared)


def _possible_names(image: LabelledImage, label_path: Path) -> tuple[str, ...]:
    """Return the names under which to look for an image, with the likeliest first.

    The label file's own path comes before the name written inside that file, which is often stale.
    """
    written = image.file.replace("\\", "/")
    if not image.label_file:
        return (written,)
    relative_path = image.label_file.removeprefix(os.path.join(label_path, "")).replace(os.sep, "/")
    return os.path.splitext(relative_path)[0], written


def _guess_missing_file(image: LabelledImage, name: str) -> str:
    """Return the file name to record for an image that was not found on disk."""
    if not image.label_file:
        return name
    written = image.file.replace("\\", "/").rpartition("/")[2]
    return written if without_image_suffix(written) == stem_of(image.label_file) else f"{name}.jpg"


def _images_by_id(images: Sequence[LabelledImage], label_path: Path) -> dict[str, LabelledImage]:
    """Key the images by id, in sorted order. An id is the stem of the label file or image file."""
    paths = [image.label_file or image.file for image in images]
    by_path = dict(zip(paths, images, strict=True))
    if len(by_path) < len(images):
        [(repeated, _)] = Counter(paths).most_common(1)
        raise DetbenchError(
            f"{label_path}: lists the image {repeated} more than once. Keep one entry."
        )
    return {name: by_path[path] for name, path in by_name(paths).items()}


def _categories(
    declared: Mapping[int, str] | Sequence[str] | None,
    images: Sequence[LabelledImage],
    notes: list[str],
) -> list[Category]:
    """Return a category for each spelling of each class, ordered by class index (`label`).

    If no classes are declared, names that differ only in case or spaces are one class. Its most
    frequent spelling comes first, and becomes the name of the class. If the labelling tool wrote a
    list of classes into its export, that is `declared`, and such names stay apart.
    """
    counts = Counter(box.label for image in images for box in image.boxes if box.label is not None)
    numbers: list[Any] = list(counts)
    if declared is None and numbers and all(isinstance(number, int) for number in numbers):
        notes.append("The classes are named by their numbers. For names, add a classes.txt.")
        declared = {number: str(number) for number in numbers}
    if isinstance(declared, Mapping):
        numbered = sorted(declared.items())
        return [
            Category(id=number, name=name, label=label)
            for label, (number, name) in enumerate(numbered)
        ]
    spellings_by_key = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], str(name))):
        key = "".join(unicodedata.normalize("NFC", str(name)).casefold().split())
        spellings_by_key[key].append(str(name))
    classes = sorted(spellings_by_key.values())
    if similar := [" and ".join(map(repr, names)) for names in classes if len(names) > 1]:
        outcome = "stay apart, as the tool declares classes"
        if declared is None:
            outcome = "are one class"
        notes.append(f"Names that differ only in case or spaces {outcome}: {some_of(similar)}.")
    if declared is not None:
        classes = [[name] for name in dict.fromkeys([*declared, *sorted(map(str, counts))])]
    # These categories get no id: the labels have no class numbers, so a prediction's number could
    # only match one by chance.
    return [
        Category(id=None, name=name, label=label)
        for label, names in enumerate(classes)
        for name in names
    ]


def _objects(
    images: Sequence[LabelledImage], categories: Sequence[Category], label_path: Path
) -> Objects:
    """Check the boxes of all images, and gather them into arrays in the order of `images`."""
    # A box may give its class by name or by number, so both are keys of this lookup.
    class_index_of: dict[object, int] = {category.name: category.label for category in categories}
    class_index_of |= {
        category.id: category.label for category in categories if category.id is not None
    }
    # Each row is an image's index and one of its boxes.
    rows = [(index, box) for index, image in enumerate(images) for box in image.boxes]

    def error_at(row: int, cause: str) -> DetbenchError:
        index = rows[row][0]
        where = images[index].label_file or f"{label_path}: {images[index].file}"
        number = 1 + sum(earlier == index for earlier, _ in rows[:row])
        return DetbenchError(f"{where}: object {number}: {cause}")

    if problem := records.first_bad_box(_xywh_array(rows)):
        raise error_at(*problem)
    if any(box.label is None for _, box in rows):
        names = list({category.label: category.name for category in categories}.values())
        rows = [
            (index, box)
            for index, original in rows
            for box in _expand_ignored_region(original, names)
        ]
    class_indices = [
        class_index_of.get(box.label, class_index_of.get(str(box.label))) for _, box in rows
    ]
    if None in class_indices:
        row = class_indices.index(None)
        raise error_at(row, f"its class {rows[row][1].label!r} is not among those declared")
    difficult = [box.difficult for _, box in rows]
    objects = Objects.plain(
        [index for index, _ in rows], class_indices, _xywh_array(rows), difficult
    )
    return replace(objects, crowd=np.array([box.crowd for _, box in rows], bool))


def _xywh_array(rows: Sequence[tuple[int, LabelledBox]]) -> Floats:
    return np.array([box.xywh for _, box in rows], np.float64).reshape(len(rows), 4)


def _expand_ignored_region(box: LabelledBox, class_names: Sequence[str]) -> list[LabelledBox]:
    """Replace a box without a class by a crowd region for every class. Keep any other box."""
    if box.label is not None:
        return [box]
    return [LabelledBox(name, box.xywh, crowd=True) for name in class_names]
