"""The words of `--read-as`, which say what the numbers in a file of predictions mean.

A file leaves up to four *aspects* open: how its classes are numbered, what a text file's rows hold,
the layout of its boxes, and their unit. An `Interpretation` has one word for some or all of them.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.boxes import LAYOUTS
from detbench.core.dataset import Dataset, Id
from detbench.core.errors import DetbenchError, suggestion
from detbench.data.classes import COCO_CLASSES, COCO_SLOTS, match_classes
from detbench.data.ids import UNKNOWN, find_ids

Interpretation = dict[str, str]
"""A word for each aspect that is settled, as in `{"layout": "corners", "unit": "pixels"}`."""

# For each aspect, its words and how messages describe them.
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


def parse_words(words: Iterable[str]) -> Interpretation:
    """Sort the user's words by aspect, and refuse unknown or conflicting ones."""
    aspect_of = {word: aspect for aspect in WORDS for word in WORDS[aspect]}
    interpretation = Interpretation()
    for word in words:
        if word not in aspect_of:
            hint = suggestion(word, aspect_of) or f" Choose from {', '.join(aspect_of)}."
            raise DetbenchError(f"--read-as {word}: unknown value.{hint}")
        earlier = interpretation.setdefault(aspect_of[word], word)
        if earlier != word:
            raise DetbenchError(f"--read-as: give {earlier} or {word}, not both")
    return interpretation


def describe(interpretation: Interpretation) -> str:
    """Return a phrase such as "boxes as two corners, in pixels"."""
    aspects = [aspect for aspect in WORDS if aspect in interpretation]
    return ", ".join(WORDS[aspect][interpretation[aspect]] for aspect in aspects)


def numbering_flags(numberings: Iterable[str]) -> list[str]:
    """Return a phrase such as "--read-as from-1 for classes counted from 1" for each numbering."""
    return [f"--read-as {word} for {WORDS['classes'][word]}" for word in numberings]


def numbered_labels(numbers: Sequence[Id], numbering: str, dataset: Dataset) -> Ints:
    """Return the dataset's label for each class number, under one of the words for `classes`.

    A number that the numbering lacks gets `UNKNOWN`. One whose class is not scored gets `LEFT_OUT`.
    """
    with_ids = [each for each in dataset.categories if each.id is not None]
    known: list[Id]
    if numbering == "ids":
        known = [each.id for each in with_ids if each.id is not None]
        labels = [each.label for each in with_ids]
    elif numbering.startswith("coco"):
        names = COCO_SLOTS if numbering == "coco-91" else COCO_CLASSES
        known = [number for number, name in enumerate(names) if name]
        labels = match_classes(COCO_CLASSES, dataset).tolist()
    else:
        # Count the categories in the order of their ids, or as they are listed if they have none.
        with_ids.sort(key=lambda each: each.id if isinstance(each.id, int) else 0)
        labels = [each.label for each in with_ids or dataset.categories if not each.is_parent]
        first = int(numbering == "from-1")
        known = list(range(first, first + len(labels)))
    # A number that is not found has a negative position, which selects the final `UNKNOWN`.
    return np.array([*labels, UNKNOWN], np.int32)[np.maximum(find_ids(numbers, known), -1)]


def fitting_numberings(numbers: Sequence[Id], dataset: Dataset) -> dict[str, Ints]:
    """Return the labels under each numbering that knows every number and scores at least one."""
    fitting = {}
    for word in WORDS["classes"]:
        labels = numbered_labels(numbers, word, dataset)
        if UNKNOWN not in labels and (labels >= 0).any():
            fitting[word] = labels
    return fitting


def ultralytics_numbering(numbers: Sequence[Id], dataset: Dataset, source: object) -> str:
    """Choose the numbering of a JSON file that has ultralytics' keys and no class 0.

    ultralytics counts from 1, except that on COCO it writes the official ids. The file is refused
    if the plausible numberings give different labels.
    """
    fitting = fitting_numberings(numbers, dataset)
    plausible = ["from-1", "ids"]
    if len(dataset.categories) >= len(COCO_CLASSES):
        plausible.insert(0, "coco-91")
    # Of the numberings that give the same labels, the last one stays.
    distinct = {fitting[word].tobytes(): word for word in plausible if word in fitting}
    if all(category.id is None for category in dataset.categories) or not distinct:
        return "ids"
    if len(distinct) > 1:
        choices = "; or ".join(numbering_flags(distinct.values()))
        raise DetbenchError(
            f"{source}: no category_id is 0, so it is not clear how the classes are numbered. "
            f"ultralytics counts from 1, or on COCO writes its ids. Give {choices}."
        )
    return next(iter(distinct.values()))


def yolo_numbering(dataset: Dataset, source: object) -> str:
    """Choose the numbering of YOLO text files, whose numbers are positions in the model's classes.

    They are refused unless the dataset evidently numbers its classes in the same way.
    """
    if any(category.is_parent for category in dataset.categories):
        return "from-0"  # Roboflow's COCO export puts a parent category before the real classes
    ids = {category.id for category in dataset.categories} - {None}
    if dataset.format == "YOLO" or (ids and ids == set(range(len(ids)))):
        return "ids"
    raise DetbenchError(
        f"{source}: {dataset.name} does not number its classes from 0, so add classes.txt with the "
        "model's class names, one a line. If they are in the dataset's order,"
        " give --read-as from-0."
    )
