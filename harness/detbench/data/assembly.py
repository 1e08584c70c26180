"""Make a dataset of what any reader found: its images, its classes and its checked boxes."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from detbench.core.arrays import Floats
from detbench.core.dataset import Category, Dataset, Objects
from detbench.core.errors import DetbenchError, counted, some_of
from detbench.core.images import photo_size
from detbench.data import records
from detbench.data.image_files import by_name, stem_of
from detbench.data.image_search import (
    ImageFolder,
    image_folder,
    is_named_for_backgrounds,
    without_image_suffix,
)
from detbench.data.labels import LabelledBox, LabelledImage, Labels, LabelSource


def assemble(labels: Labels, source: LabelSource, split: str) -> Dataset:
    if not labels.images:
        raise DetbenchError(" ".join([f"{source.path}: has no labelled images.", *labels.notes]))
    root, images, notes = labels.image_root, list(labels.images), list(labels.notes)
    if root is None:
        root, images = _located(labels, source, split, notes)
    if labels.in_fractions:
        images = [_with_size(image, root) for image in images]
    named = _by_id(images, source.path)
    images = list(named.values())
    categories = _categories(labels.classes, images, notes)
    sizes = np.array([image.size for image in images], np.int64)
    objects = _objects(images, categories, source.path)
    if labels.in_fractions:
        xywh = objects.xywh * np.tile(sizes[objects.image], 2)
        objects = replace(objects, xywh=xywh, area=xywh[:, 2] * xywh[:, 3])
    classes = sorted({category.label: category for category in reversed(categories)}.items())
    return Dataset(
        name="",
        split=split,
        image_ids=list(named),
        files=[image.file for image in images],
        image_root=root,
        sizes=sizes,
        class_names=tuple(category.name for _, category in classes),
        categories=tuple(category for _, category in classes),
        objects=objects,
        fields=records.field_columns([image.fields for image in images], records.NOT_FIELDS),
        notes=tuple(notes),
    )


def _located(
    labels: Labels, source: LabelSource, split: str, notes: list[str]
) -> tuple[Path, list[LabelledImage]]:
    """The images' folder, and each image under the name that it has there."""
    names = [_names_of(image, source.path) for image in labels.images]
    folder = ImageFolder(source.images) if source.images else None
    folder = folder or image_folder(source.path, split, names)
    files = folder.find_all(names)
    images, lost = [], []
    for image, file, (written, *_) in zip(labels.images, files, names, strict=True):
        if file is None:
            lost.append(os.path.basename(image.label_file or image.file))
            if labels.in_fractions and not all(image.size):
                continue
        images.append(image._replace(file=file or _likely_file(image, written)))
    if not images:
        raise DetbenchError(
            f"{source.path}: its boxes are fractions, so the images are needed, and none is "
            "found. Give --images."
        )
    if 0 < len(lost) < len(files):
        fate = "left out" if len(images) < len(files) else "kept"
        notes.append(f"Labels without an image, {fate}: {some_of(lost)}.")
    if len(lost) == len(files) or labels.unlisted == "other splits":
        return folder.path, images
    unlisted = set(folder.files).difference(files)
    backgrounds = _backgrounds(unlisted, images) if labels.unlisted == "backgrounds" else []
    passed_over = sorted(unlisted.difference(backgrounds))
    for fate, some in ("Taken as backgrounds,", backgrounds), ("Passed over", passed_over):
        if some:
            count = counted(len(some), "image")
            notes.append(f"{fate} {count} that the labels do not list: {some_of(some, 3)}.")
    images += [LabelledImage(file, ()) for file in backgrounds]
    return folder.path, images


def _backgrounds(unlisted: Set[str], listed: Sequence[LabelledImage]) -> list[str]:
    """Return the unlisted images that have no objects, in a format that lists only boxes.

    The others more likely lost their labels: a whole folder of them, or the majority of images.
    """
    labelled_folders = {os.path.dirname(image.file) for image in listed}
    declared = {file for file in unlisted if is_named_for_backgrounds(os.path.dirname(file))}
    likely = {file for file in unlisted - declared if os.path.dirname(file) in labelled_folders}
    return sorted(declared | likely if len(likely) < len(listed) else declared)


def _names_of(image: LabelledImage, labels: Path) -> tuple[str, ...]:
    """What an image may be called. A name that is written inside its label file is often stale."""
    written = image.file.replace("\\", "/")
    if not image.label_file:
        return (written,)
    inside = image.label_file.removeprefix(os.path.join(labels, "")).replace(os.sep, "/")
    return os.path.splitext(inside)[0], written


def _likely_file(image: LabelledImage, name: str) -> str:
    if not image.label_file:
        return name
    written = image.file.replace("\\", "/").rpartition("/")[2]
    return written if without_image_suffix(written) == stem_of(image.label_file) else f"{name}.jpg"


def _with_size(image: LabelledImage, root: Path) -> LabelledImage:
    return image if all(image.size) else image._replace(size=photo_size(f"{root}/{image.file}"))


def _by_id(images: Sequence[LabelledImage], labels: Path) -> dict[str, LabelledImage]:
    paths = [image.label_file or image.file for image in images]
    by_path = dict(zip(paths, images, strict=True))
    if len(by_path) < len(images):
        [(twice, _)] = Counter(paths).most_common(1)
        raise DetbenchError(f"{labels}: lists the image {twice} more than once. Keep one entry.")
    return {name: by_path[path] for name, path in by_name(paths).items()}


def _categories(
    declared: Mapping[int, str] | Sequence[str] | None,
    images: Sequence[LabelledImage],
    notes: list[str],
) -> list[Category]:
    """Every spelling of a class, with its label. The first of a label gives the class its name."""
    if isinstance(declared, Mapping):
        return [
            Category(number, declared[number], at) for at, number in enumerate(sorted(declared))
        ]
    used = Counter(box.label for image in images for box in image.boxes if box.label is not None)
    if used and all(isinstance(label, int) for label in used) and declared is None:
        notes.append("The classes are named by their numbers. For names, add a classes.txt.")
        return [Category(number, str(number), at) for at, number in enumerate(sorted(used))]
    alike = defaultdict(list)
    for name in sorted(used, key=lambda name: (-used[name], str(name))):
        key = "".join(unicodedata.normalize("NFC", str(name)).casefold().split())
        alike[key].append(str(name))
    classes = sorted(alike.values())
    if twins := [" and ".join(map(repr, spellings)) for spellings in classes if spellings[1:]]:
        fate = "are one class" if declared is None else "stay apart, as the tool declares classes"
        notes.append(f"Names that differ only in case or spaces {fate}: {some_of(twins)}.")
    if declared is not None:
        classes = [[name] for name in dict.fromkeys([*declared, *sorted(map(str, used))])]
    # Without numbers in the labels, a numbered prediction could only be matched by luck.
    return [Category(None, name, at) for at, spellings in enumerate(classes) for name in spellings]


def _objects(
    images: Sequence[LabelledImage], categories: Sequence[Category], labels: Path
) -> Objects:
    label_of: dict[object, int] = {category.name: category.label for category in categories}
    label_of |= {c.id: c.label for c in categories if c.id is not None}
    rows = [(at, box) for at, image in enumerate(images) for box in image.boxes]

    def refuse(row: int, cause: str) -> DetbenchError:
        at = rows[row][0]
        where = images[at].label_file or f"{labels}: {images[at].file}"
        number = 1 + sum(earlier == at for earlier, _ in rows[:row])
        return DetbenchError(f"{where}: object {number}: {cause}")

    if bad := records.first_bad_box(_boxes_of(rows)):
        raise refuse(*bad)
    if any(box.label is None for _, box in rows):
        names = list({category.label: category.name for category in categories}.values())
        rows = [(at, box) for at, given in rows for box in _for_each_class(given, names)]
    label = [label_of.get(box.label, label_of.get(str(box.label))) for _, box in rows]
    if None in label:
        row = label.index(None)
        raise refuse(row, f"its class {rows[row][1].label!r} is not among those declared")
    difficult = [box.difficult for _, box in rows]
    objects = Objects.plain([at for at, _ in rows], label, _boxes_of(rows), difficult)
    return replace(objects, crowd=np.array([box.crowd for _, box in rows], bool))


def _boxes_of(rows: Sequence[tuple[int, LabelledBox]]) -> Floats:
    return np.array([box.xywh for _, box in rows], np.float64).reshape(len(rows), 4)


def _for_each_class(box: LabelledBox, names: Sequence[str]) -> list[LabelledBox]:
    return (
        [LabelledBox(name, box.xywh, crowd=True) for name in names] if box.label is None else [box]
    )
