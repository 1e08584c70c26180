"""Predictions as a source wrote them, and their conversion to `Predictions` on a dataset.

Every format is first parsed to a `RawTable`. A `Resolver` then finds the table's images and classes
in the dataset. `read_as.py` explains the `Interpretation` that says what the numbers mean.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.boxes import to_xywh
from detbench.core.dataset import LEFT_OUT, Dataset, Id, Predictions
from detbench.core.errors import DetbenchError, counted, some_of, suggestion
from detbench.data.classes import match_classes, require_common_class
from detbench.data.ids import UNKNOWN, find_files, find_ids, find_images
from detbench.data.image_files import image_sizes
from detbench.data.predictions.read_as import (
    Interpretation,
    fitting_numberings,
    numbered_labels,
    numbering_flags,
)
from detbench.data.predictions.video_frames import find_frames
from detbench.data.records import first_bad_box, integer_or_text_id


class CodedColumn(NamedTuple):
    """A dictionary-encoded column: row i has the value `values[codes[i]]`."""

    codes: Ints
    values: Sequence[Any]

    @classmethod
    def empty(cls, rows: int) -> "CodedColumn":
        """Return a column in which every row is `None`."""
        return cls(np.zeros(rows, np.int32), [None])

    def value_at(self, row: int) -> Any:
        return self.values[self.codes[row]]


class RawTable(NamedTuple):
    """Predictions as they were written, with one row each, before any id is looked up."""

    image_id: CodedColumn
    category_id: CodedColumn
    category_name: CodedColumn
    boxes: Floats
    """Shape (rows, 4), in the source's own layout and unit."""
    scores: Floats
    masks: Any = None
    """An object array of COCO segmentations, each still as JSON."""
    file_name: CodedColumn | None = None
    layout: str = "xywh"
    """The layout of `boxes` according to the format, as a key of `LAYOUTS`."""
    place: Callable[[int], str] | None = None
    """Names a row's file and line for an error. Without it, errors give the row's number."""
    listed_files: Sequence[str] = ()
    """Every image that the detector saw, if the source lists them."""


def to_predictions(table: RawTable, dataset: Dataset, source: object) -> Predictions:
    """Convert a table that is known to be in pixels and to use the dataset's names or ids."""
    return Resolver(table, dataset, source).predictions({"layout": table.layout, "unit": "pixels"})


class Resolver:
    """Finds a table's images in a dataset once, and then converts it under any interpretation.

    Attributes:
        table: The predictions as they were written.
        image: Each row's position in the dataset, or `LEFT_OUT`.
        names: The distinct class names, with "" for rows that have none.
        numbers: The distinct class numbers, with "" for rows that have none.
    """

    def __init__(self, table: RawTable, dataset: Dataset, source: object, subset: bool = False):
        """`source` names the table in errors. `subset` allows images that the dataset lacks."""
        self.table = table
        self._dataset = dataset
        self._source = source
        self._notes: list[str] = []
        is_finite = np.isfinite(table.scores)
        if not is_finite.all():
            raise self._row_error(int(is_finite.argmin()), "the score is NaN or infinite")
        self.image = self._image_positions(subset)
        self.names = ["" if name is None else str(name) for name in table.category_name.values]
        self.numbers: list[Id] = [
            "" if number is None else integer_or_text_id(number, source)
            for number in table.category_id.values
        ]

    def predictions(self, interpretation: Interpretation, rows: Any = slice(None)) -> Predictions:
        """Convert some rows, or all, to xywh boxes in pixels with the dataset's labels.

        Rows whose image or class is left out of the dataset are dropped.
        """
        table = self.table
        image = self.image[rows]
        xywh = to_xywh(table.boxes[rows], interpretation["layout"])
        if bad_box := first_bad_box(xywh):
            raise self._row_error(*bad_box)
        if interpretation["unit"] == "fractions":
            xywh = xywh * np.tile(image_sizes(self._dataset, image), 2)
        return Predictions(
            image=image,
            label=self._labels(interpretation.get("classes", "ids"), rows),
            xywh=xywh,
            scores=table.scores[rows],
            masks=None if table.masks is None else table.masks[rows],
            dataset=self._dataset,
            notes=tuple(self._notes),
        ).renumbered()

    def _row_error(self, row: int, cause: str) -> DetbenchError:
        """Return an error that says where a row is written."""
        if self.table.place:
            return DetbenchError(f"{self.table.place(row)}: {cause}")
        image_id = self.table.image_id.value_at(row)
        return DetbenchError(
            f"{self._source}: prediction {row + 1} (image_id {image_id!r}): {cause}"
        )

    def _image_positions(self, subset: bool) -> Ints:
        """Return each row's position in the dataset.

        An image that the dataset lacks is an error. With `subset` it is `LEFT_OUT` instead, unless
        the dataset lacks every image.
        """
        dataset = self._dataset
        column, positions = self._find_images()
        is_unknown = positions == UNKNOWN
        if is_unknown.any():
            if is_unknown.all() or not subset:
                row = int(np.argmax(is_unknown[column.codes]))
                name = f"{dataset.name} {dataset.split}".strip()
                advice = " If the labels cover only some images, give --subset."
                raise self._row_error(
                    row,
                    f"no single image of {name} has the id or file name {column.value_at(row)!r}. "
                    f"Its ids are {some_of(dataset.image_ids, 3)}."
                    f"{'' if is_unknown.all() else advice}",
                )
            images = counted(int(is_unknown.sum()), "image")
            self._notes.append(f"Left out the predictions on {images} that the labels lack.")
            positions[is_unknown] = LEFT_OUT
        return positions[column.codes]

    def _find_images(self) -> tuple[CodedColumn, Ints]:
        """Return the column that identifies the images, and the position of each of its values.

        File names go before ids, because two tools may number the same images differently. The
        names may also be those of video frames.
        """
        dataset = self._dataset
        files = self.table.file_name
        if files is not None:
            if all(files.values):
                positions = find_files(files.values, dataset.files)
                if (positions != UNKNOWN).any():
                    return files, positions
            listed = self.table.listed_files
            if set(listed).issuperset(files.values):
                frames = find_frames(listed, dataset, self._source, self._notes)
                if frames is not None:
                    return files, frames[find_ids(files.values, listed)]
        column = self.table.image_id
        ids = [integer_or_text_id(value, self._source) for value in column.values]
        return column, find_images(ids, dataset.image_ids, dataset.files, self._source)

    def _labels(self, numbering: str, rows: Any) -> Ints:
        """Return the label of each row: by its class name if it has one, or else by its number."""
        number_codes = self.table.category_id.codes[rows]
        name_codes = self.table.category_name.codes[rows]
        labels: Ints = numbered_labels(self.numbers, numbering, self._dataset)[number_codes]
        if any(self.names):
            has_name = np.array([bool(name) for name in self.names])
            labels = np.where(has_name[name_codes], self._labels_of_names[name_codes], labels)
        if UNKNOWN in labels:
            row = int(np.argmax(labels == UNKNOWN))
            unknown = [self.numbers[code] for code in np.unique(number_codes[labels == UNKNOWN])]
            cause = self._explain_unknown_number(self.numbers[number_codes[row]], unknown)
            raise self._row_error(row, cause)
        return labels

    @cached_property
    def _labels_of_names(self) -> Ints:
        """The label of each of `names`. Names that the dataset lacks get a note, once."""
        dataset = self._dataset
        labels = match_classes(self.names, dataset)
        # A category that the dataset lists but does not score was left out on purpose.
        listed = {category.name for category in dataset.categories}
        foreign = [
            name
            for name, label in zip(self.names, labels, strict=True)
            if label == LEFT_OUT and name and name not in listed
        ]
        if len(foreign) == len(self.names):
            require_common_class(self.names, dataset, str(self._source))
        if foreign:
            unused = [name for label, name in enumerate(dataset.class_names) if label not in labels]
            hints = (suggestion(name, unused) for name in foreign[:100])
            hint = next(filter(None, hints), "")
            self._notes.append(
                f"Not classes of {dataset.name}, so not scored: {some_of(foreign)}.{hint}"
            )
        return labels

    def _explain_unknown_number(self, number: Id, all_unknown: Sequence[Id]) -> str:
        """Say why a class number has no label, and which `--read-as` words would give it one."""
        dataset = self._dataset
        if number == "":
            return "has neither category_id nor category_name"
        if known := [category.id for category in dataset.categories if category.id is not None]:
            cause = (
                f"category_id {number!r} is not in {dataset.name}, whose ids are {some_of(known)}. "
                f"Unknown ids: {some_of(all_unknown, 12)}."
            )
        else:
            cause = f"{dataset.name} has no class numbers, only {some_of(dataset.class_names)}."
        flags = numbering_flags(fitting_numberings(self.numbers, dataset))
        return f"{cause} {'; or give '.join(['Write category_name', *flags])}."
