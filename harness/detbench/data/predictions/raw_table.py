"""Predictions as a file has them, and the look-up of their images and classes in a dataset."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.boxes import to_xywh
from detbench.core.dataset import LEFT_OUT, Dataset, Id, Predictions
from detbench.core.errors import DetbenchError, counted, some_of, suggestion
from detbench.data import records
from detbench.data.classes import match_classes, require_common_class
from detbench.data.ids import UNKNOWN, find_files, find_ids, find_images
from detbench.data.image_files import image_sizes
from detbench.data.predictions import readings
from detbench.data.predictions.readings import AS_WRITTEN, Reading
from detbench.data.predictions.video_frames import find_frames
from detbench.data.records import whole_id


class Coded(NamedTuple):
    """A column as its distinct values, and each row's position among them."""

    codes: Ints
    values: Sequence[Any]

    @classmethod
    def empty(cls, rows: int) -> "Coded":
        return cls(np.zeros(rows, np.int32), [None])


class Table(NamedTuple):
    """Predictions as they were written, before any id is looked up."""

    image_id: Coded
    category_id: Coded
    category_name: Coded
    boxes: Floats
    scores: Floats
    masks: Any = None
    file_name: Coded | None = None
    layout: str = "xywh"
    """What the format says that `boxes` are."""
    place: Callable[[int], str] | None = None
    """Where a row is written, if not simply at its position in the source."""
    listed_files: Sequence[str] = ()
    """Every image that the detector saw, if the source lists them."""


def to_predictions(table: Table, dataset: Dataset, source: object) -> Predictions:
    """Look up a table that is known to mean just what it says."""
    return Lookup(table, dataset, source).predictions(AS_WRITTEN | {"layout": table.layout})


class Lookup:
    """A table with its images found, which can then be read in several ways."""

    def __init__(self, table: Table, dataset: Dataset, source: object, subset: bool = False):
        self.table, self._dataset, self._source = table, dataset, source
        self._notes: list[str] = []
        if not np.isfinite(table.scores).all():
            row = int(np.argmin(np.isfinite(table.scores)))
            raise self._refusal(row, "the score is NaN or infinite")
        self.image = self._images(subset)
        self.names = ["" if name is None else str(name) for name in table.category_name.values]
        self.numbers: list[Id] = [
            "" if given is None else whole_id(given, source) for given in table.category_id.values
        ]

    def predictions(self, reading: Reading, rows: Any = slice(None)) -> Predictions:
        """Some rows, or all, under one reading."""
        table, image = self.table, self.image[rows]
        xywh = to_xywh(table.boxes[rows], reading["layout"])
        if bad := records.first_bad_box(xywh):
            raise self._refusal(*bad)
        if reading["unit"] == "fractions":
            xywh = xywh * np.tile(image_sizes(self._dataset, image), 2)
        found = Predictions(
            image=image,
            label=self._labels(reading.get("classes", "ids"), rows),
            xywh=xywh,
            scores=table.scores[rows],
            masks=None if table.masks is None else table.masks[rows],
            dataset=self._dataset,
            notes=tuple(self._notes),
        )
        return found.renumbered()

    def _refusal(self, row: int, cause: str) -> DetbenchError:
        table = self.table
        given = table.image_id.values[table.image_id.codes[row]]
        if table.place:
            return DetbenchError(f"{table.place(row)}: {cause}")
        return DetbenchError(f"{self._source}: prediction {row + 1} (image_id {given!r}): {cause}")

    def _images(self, subset: bool) -> Ints:
        """A file's name means the same everywhere, so it goes before an id."""
        dataset, column, positions = self._dataset, self.table.file_name, None
        if column is not None and all(column.values):
            positions = find_files(column.values, dataset.files)
        is_named = positions is not None and (positions != UNKNOWN).any()
        if not is_named and column is not None and (frames := self._frames(column)) is not None:
            positions = frames
        elif column is None or positions is None or not is_named:
            column = self.table.image_id
            wanted = [whole_id(given, self._source) for given in column.values]
            positions = find_images(wanted, dataset.image_ids, dataset.files, self._source)
        unknown = positions == UNKNOWN
        if subset and not unknown.all():
            if unknown.any():
                others = counted(int(unknown.sum()), "image")
                self._notes.append(f"Left out the predictions on {others} that the labels lack.")
            positions[unknown] = LEFT_OUT
        elif unknown.any():
            row, name = int(np.argmax(unknown[column.codes])), f"{dataset.name} {dataset.split}"
            advice = (
                "" if unknown.all() else " If the labels cover only some images, give --subset."
            )
            raise self._refusal(
                row,
                f"no single image of {name.strip()} has the id or file name "
                f"{column.values[column.codes[row]]!r}. Its ids are "
                f"{some_of(dataset.image_ids, 3)}.{advice}",
            )
        return positions[column.codes]

    def _frames(self, files: Coded) -> Ints | None:
        """Return the position of each of these files, if they are frames of labelled videos."""
        listed = self.table.listed_files
        if not set(listed).issuperset(files.values):
            return None
        positions = find_frames(listed, self._dataset, self._source, self._notes)
        return None if positions is None else positions[find_ids(files.values, listed)]

    def _labels(self, numbering: str, rows: Any) -> Ints:
        """By name where there is one, since a name means the same everywhere; else by number."""
        numbers, names = self.table.category_id.codes[rows], self.table.category_name.codes[rows]
        label: Ints = readings.numbered_labels(self.numbers, numbering, self._dataset)[numbers]
        if any(self.names):
            has_name = np.array([bool(name) for name in self.names])
            label = np.where(has_name[names], self._named_labels[names], label)
        if UNKNOWN in label:
            row = int(np.argmax(label == UNKNOWN))
            unknown = [self.numbers[code] for code in np.unique(numbers[label == UNKNOWN])]
            raise self._refusal(row, self._unknown_category(self.numbers[numbers[row]], unknown))
        return label

    @cached_property
    def _named_labels(self) -> Ints:
        dataset, labels = self._dataset, match_classes(self.names, self._dataset)
        listed = {category.name for category in dataset.categories}
        strays = [name for name, at in zip(self.names, labels, strict=True) if at == LEFT_OUT]
        strays = [name for name in strays if name and name not in listed]
        if len(strays) == len(self.names):
            require_common_class(self.names, dataset, str(self._source))
        if strays:
            unpredicted = [name for at, name in enumerate(dataset.class_names) if at not in labels]
            hint = next(filter(None, (suggestion(name, unpredicted) for name in strays[:100])), "")
            self._notes.append(
                f"Not classes of {dataset.name}, so not scored: {some_of(strays)}.{hint}"
            )
        return labels

    def _unknown_category(self, number: Id, unknown: Sequence[Id]) -> str:
        dataset = self._dataset
        if number == "":
            return "has neither category_id nor category_name"
        if known := [category.id for category in dataset.categories if category.id is not None]:
            fault = (
                f"category_id {number!r} is not in {dataset.name}, whose ids are {some_of(known)}. "
                f"Unknown ids: {some_of(unknown, 12)}."
            )
        else:
            fault = f"{dataset.name} has no class numbers, only {some_of(dataset.class_names)}."
        fitting = readings.fitting_numberings(self.numbers, dataset)
        choices = [f"--read-as {word} for {readings.WORDS['classes'][word]}" for word in fitting]
        return f"{fault} {'; or give '.join(['Write category_name', *choices])}."
