"""Predictions as a file has them, and the look-up of their images and classes in a dataset."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.dataset import LEFT_OUT, Dataset, Predictions
from detbench.core.errors import DetbenchError, some_of, suggestion
from detbench.datasets import records
from detbench.datasets.classes import match_classes, require_common_class
from detbench.datasets.ids import UNKNOWN, find_ids, find_images
from detbench.datasets.records import whole_id


class Coded(NamedTuple):
    """A column as its distinct values, and each row's position among them."""

    codes: Ints
    values: Sequence[Any]


class Table(NamedTuple):
    """Predictions as they were written, before any id is looked up."""

    image_id: Coded
    category_id: Coded
    category_name: Coded
    xywh: Floats
    scores: Floats
    masks: Any = None


def to_predictions(table: Table, dataset: Dataset, source: object) -> Predictions:
    """Check a table, and look up its images and classes in the dataset."""
    wanted = [whole_id(given, source) for given in table.image_id.values]

    def refuse(row: int, cause: str) -> DetbenchError:
        where = f"prediction {row + 1} (image_id {wanted[table.image_id.codes[row]]!r})"
        return DetbenchError(f"{source}: {where}: {cause}")

    if bad := records.first_bad_box(table.xywh):
        raise refuse(*bad)
    if not np.isfinite(table.scores).all():
        raise refuse(int(np.argmin(np.isfinite(table.scores))), "the score is NaN or infinite")
    images = find_images(wanted, dataset.image_ids, dataset.files, source)
    image = images[table.image_id.codes]
    if UNKNOWN in images:
        split = f" ({dataset.split})" if dataset.split else ""
        raise refuse(
            int(np.argmax(image == UNKNOWN)),
            f"no single image of {dataset.name}{split} has this id or file name. "
            f"Its ids are {some_of(dataset.image_ids, 3)}.",
        )
    label, notes = _labels(table, dataset, source)
    if UNKNOWN in label:
        row = int(np.argmax(label == UNKNOWN))
        raise refuse(row, _unknown_category(table.category_id, row, label, dataset))
    found = Predictions(
        image=image,
        label=label,
        xywh=table.xywh,
        scores=table.scores,
        masks=table.masks,
        dataset=dataset,
        notes=notes,
    )
    return found.renumbered()


def _labels(table: Table, dataset: Dataset, source: object) -> tuple[Ints, tuple[str, ...]]:
    """By name where there is one, since a name means the same everywhere; otherwise by id."""
    numbered = [category for category in dataset.categories if category.id is not None]
    ids = ["" if given is None else whole_id(given, source) for given in table.category_id.values]
    positions = find_ids(ids, [category.id for category in numbered if category.id is not None])
    by_id = [UNKNOWN if at == UNKNOWN else numbered[at].label for at in positions]
    label = np.array(by_id, np.int32)[table.category_id.codes]
    names = ["" if name is None else str(name) for name in table.category_name.values]
    if not any(names):
        return label, ()

    by_name = match_classes(names, dataset)
    listed = {category.name for category in dataset.categories}
    strays = [name for name, at in zip(names, by_name, strict=True) if name and at == LEFT_OUT]
    strays = [name for name in strays if name not in listed]
    if len(strays) == len(names):
        require_common_class(names, dataset, str(source))
    codes = table.category_name.codes
    label = np.where(np.array([bool(name) for name in names])[codes], by_name[codes], label)
    if not strays:
        return label, ()
    unpredicted = [name for at, name in enumerate(dataset.class_names) if at not in by_name]
    hint = next(filter(None, (suggestion(name, unpredicted) for name in strays[:100])), "")
    return label, (f"Not classes of {dataset.name}, so not scored: {some_of(strays)}.{hint}",)


def _unknown_category(ids: Coded, row: int, label: Ints, dataset: Dataset) -> str:
    if ids.values[ids.codes[row]] is None:
        return "has neither category_id nor category_name"
    unknown = [ids.values[code] for code in np.unique(ids.codes[label == UNKNOWN])]
    known = [category.id for category in dataset.categories if category.id is not None]
    if not known:
        return f"{dataset.name} has no class numbers; write category_name in place of category_id"
    return (
        f"category_id {ids.values[ids.codes[row]]!r} is not in {dataset.name}, whose ids are "
        f"{some_of(known)}. Unknown ids: {some_of(unknown, 12)}. If these are a model's class "
        "positions (0 to 79 for COCO), convert them or write category_name."
    )
