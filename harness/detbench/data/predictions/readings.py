"""The ordinary ways to read a file's numbers, each with the word that `--read-as` knows it by."""

from collections.abc import Iterable, Sequence

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.boxes import LAYOUTS
from detbench.core.dataset import Dataset, Id
from detbench.core.errors import DetbenchError, suggestion
from detbench.data.classes import COCO_CLASSES, COCO_SLOTS, match_classes
from detbench.data.ids import UNKNOWN, find_ids

Reading = dict[str, str]
"""A word for each of `WORDS`' keys; those left out are open."""

WORDS = {
    "classes": {
        "ids": "class numbers as the dataset's ids",
        "from-0": "classes counted from 0",
        "from-1": "classes counted from 1",
        "coco-80": "class numbers as COCO's 80 positions",
        "coco-91": "class numbers as COCO's official ids",
    },
    "rows": {
        "score-last": "the score after the box",
        "score-second": "the score before the box",
        "polygons": "polygons",
        "keypoints": "keypoints after the box",
    },
    "layout": {word: f"boxes as {meaning}" for word, meaning in LAYOUTS.items()},
    "unit": {"pixels": "in pixels", "fractions": "in fractions of the image"},
}
AS_WRITTEN: Reading = {"classes": "ids", "layout": "xywh", "unit": "pixels"}


def parse_reading(words: Iterable[str]) -> Reading:
    axis_of, reading = {word: axis for axis in WORDS for word in WORDS[axis]}, Reading()
    for word in words:
        if word not in axis_of:
            hint = suggestion(word, axis_of) or f" Choose from {', '.join(axis_of)}."
            raise DetbenchError(f"--read-as {word}: no such reading.{hint}")
        if reading.setdefault(axis_of[word], word) != word:
            raise DetbenchError(f"--read-as: give {reading[axis_of[word]]} or {word}, not both")
    return reading


def in_words(reading: Reading) -> str:
    return ", ".join(WORDS[axis][reading[axis]] for axis in WORDS if axis in reading)


def numbered_labels(numbers: Sequence[Id], numbering: str, dataset: Dataset) -> Ints:
    """The dataset's label for each class number; `UNKNOWN` for one that has no meaning."""
    numbered = [category for category in dataset.categories if category.id is not None]
    known: list[Id]
    if numbering == "ids":
        known, labels = [c.id for c in numbered if c.id is not None], [c.label for c in numbered]
    elif numbering.startswith("coco"):
        names = COCO_SLOTS if numbering == "coco-91" else COCO_CLASSES
        known = [number for number, name in enumerate(names) if name]
        labels = match_classes(COCO_CLASSES, dataset).tolist()
    else:
        ordered = sorted(numbered, key=lambda c: c.id if isinstance(c.id, int) else 0)
        labels = [c.label for c in ordered or dataset.categories if not c.is_parent]
        known = [int(numbering[-1]) + position for position in range(len(labels))]
    lookup = np.array([UNKNOWN, *labels], np.int32)
    return lookup.take(np.maximum(find_ids(numbers, known), -1) + 1)


def fitting_numberings(numbers: Sequence[Id], dataset: Dataset) -> dict[str, Ints]:
    """The numberings that give every number a meaning, and the labels that each gives."""
    labels = {word: numbered_labels(numbers, word, dataset) for word in WORDS["classes"]}
    return {w: found for w, found in labels.items() if UNKNOWN not in found and (found >= 0).any()}


def ultralytics_numbering(numbers: Sequence[Id], dataset: Dataset, source: object) -> str:
    """For a file with ultralytics' keys and no class 0. It counts from 1, or writes COCO's ids."""
    fitting = fitting_numberings(numbers, dataset)
    has_cocos = len(dataset.categories) >= len(COCO_CLASSES) and "coco-91" in fitting
    likely = ["ids", "from-1", "coco-91"] if has_cocos else ["ids", "from-1"]
    distinct = {fitting[word].tobytes(): word for word in reversed(likely) if word in fitting}
    if all(category.id is None for category in dataset.categories) or not distinct:
        return "ids"
    if len(distinct) > 1:
        choices = (f"--read-as {word} for {WORDS['classes'][word]}" for word in distinct.values())
        raise DetbenchError(
            f"{source}: no category_id is 0, so it is not clear how the classes are numbered. "
            f"ultralytics counts from 1, or on COCO writes its ids. Give {'; or '.join(choices)}."
        )
    return next(iter(distinct.values()))


def position_numbering(dataset: Dataset, source: object) -> str:
    """For YOLO's text files, whose numbers are the model's own positions."""
    ids = {category.id for category in dataset.categories} - {None}
    if any(category.is_parent for category in dataset.categories):
        return "from-0"
    if dataset.format == "YOLO" or (ids and ids == set(range(len(ids)))):
        return "ids"
    raise DetbenchError(
        f"{source}: {dataset.name} does not number its classes from 0, so add classes.txt with the "
        "model's class names, one a line. If they are in the dataset's order,"
        " give --read-as from-0."
    )
