"""Read the files that Open Images keeps beside its boxes: class names and image-level labels.

`box_csv.py` reads the boxes. Throughout, `boxes` is the path of their CSV file.
"""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np

from detbench.core.dataset import Dataset, Objects
from detbench.core.files import read_text
from detbench.data.ids import UNKNOWN, find_ids
from detbench.data.image_files import list_files
from detbench.data.split_names import split_kind, split_of
from detbench.data.spreadsheets import Sheet, box_columns, find_header

IMAGE_LEVEL_COLUMNS = ("imageid", "labelname", "confidence")


def class_names_beside(boxes: Path) -> dict[str, str]:
    """Return the display name of each machine id, such as `/m/01g317`."""
    names: dict[str, str] = {}
    for file in list_files(boxes.parent, (".csv",), deep=False):
        if "class" in Path(file).name.lower():
            rows = csv.reader(read_text(file).splitlines())
            names |= {row[0]: row[1].strip() for row in rows if row[1:]}
    return names


def with_checked_classes(dataset: Dataset, boxes: Path) -> Dataset:
    """Score each class only in the images that have a box of it or were verified to lack it.

    Open Images' annotators checked only some classes in each image, so a detection of any other
    class may well be right. Without the image-level labels, the dataset only gains a note.
    """
    files = _image_level_files(boxes)
    if not files:
        note = (
            "Open Images checks only some classes in each image, but every class is scored in "
            "every image here, so AP may be too low. Put the split's "
            "*-annotations-human-imagelabels*.csv beside the boxes to score only checked classes."
        )
        return replace(dataset, notes=(*dataset.notes, note))
    names = class_names_beside(boxes)
    objects = dataset.objects
    for file in files:
        objects = objects.followed_by(_verified_absences(file, dataset, names))
    note = (
        "As in Open Images, each class is scored only in the images checked for it, according to "
        f"{' and '.join(file.name for file in files)}."
    )
    return replace(dataset, objects=objects, federated=True, notes=(*dataset.notes, note))


def _image_level_files(boxes: Path) -> list[Path]:
    """Return the tables of human-verified image-level labels for the same split as `boxes`."""
    found = []
    for file in map(Path, list_files(boxes.parent, (".csv",), deep=False)):
        if "machine" in file.name or split_kind(split_of(file)) != split_kind(split_of(boxes)):
            continue
        header = find_header(file, IMAGE_LEVEL_COLUMNS)
        if header and {*IMAGE_LEVEL_COLUMNS} <= {*header.keys} and not box_columns(header.keys):
            found.append(file)
    return found


def _verified_absences(file: Path, dataset: Dataset, names: dict[str, str]) -> Objects:
    """Return an empty crowd region for each class that was verified to be absent from an image.

    A federated dataset scores a class only in the images where it has a box. An empty crowd is such
    a box, but it need not be found and it excuses no detection.
    """
    sheet = Sheet.read(file, IMAGE_LEVEL_COLUMNS)
    is_negative = sheet.numbers(["confidence"])[:, 0] == 0
    image_ids = sheet.column("imageid")[is_negative].tolist()
    class_names = [names.get(name, name) for name in sheet.column("labelname")[is_negative]]
    image = find_ids(image_ids, dataset.image_ids)
    label = find_ids(class_names, dataset.class_names)
    absences = Objects.plain(image, label, np.zeros((len(image), 4)))
    absences = replace(absences, crowd=np.ones(len(image), bool))
    return absences.take((image != UNKNOWN) & (label != UNKNOWN))
