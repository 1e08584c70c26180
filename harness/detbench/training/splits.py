"""Which images train, which choose the checkpoint, and which are reported. No two sets overlap."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError, counted
from detbench.data.image_files import require_images
from detbench.data.loading import Source, other_split
from detbench.data.similarity.copies import find_copies
from detbench.data.similarity.groups import find_groups, grouping_of
from detbench.data.similarity.leaks import without

HELD_OUT = 5  # one training group in this many chooses, when `val` is the split to report


class Splits(NamedTuple):
    train: Dataset
    choose_on: Dataset
    report_on: str
    left_out: int
    """How many images were dropped for being copies of later sets' images."""
    related: int
    """How many training images share their value of the `--group` field with a reported image."""


def find_splits(source: Source, images: Path | None, group: str | None = None) -> Splits:
    """Choose on `val` and report `test`; without a `test`, choose on part of `train`."""
    data, val = str(source.place), source.load(split="val", images=images)
    train = other_split(source, val, "train") or source.load(split="train", images=images)
    test = other_split(source, val, "test")
    for dataset in (train, val):
        require_images(dataset)
    if not train.objects.required.any():
        raise DetbenchError(f"{data}: the training split has no objects")
    given = len(train) + len(val)
    reported = test if test is not None and len(test.objects) else val
    if group:
        find_groups(reported, group)  # refuse now a field that `run` would refuse after training
    if reported is not val:
        unseen = _unseen(_unseen(train, reported, data), val, data)
        choose_on = _unseen(val, reported, data)
        left_out = given - len(unseen) - len(choose_on)
        return Splits(
            unseen, choose_on, reported.split, left_out, _related(unseen, reported, group)
        )
    unseen = _unseen(train, val, data)
    grouping = find_groups(unseen, group) if group else grouping_of(unseen)
    numbers, groups = np.unique(grouping.groups, return_inverse=True)
    if len(numbers) < 2:
        raise DetbenchError(
            f"{data}: the training images form {counted(len(numbers), 'group')}, so none can be "
            "held out to choose a checkpoint. Add a test split, or give another --group."
        )
    chooses = groups % HELD_OUT == min(HELD_OUT, len(numbers)) - 1
    parts = unseen.select(np.flatnonzero(~chooses)), unseen.select(np.flatnonzero(chooses))
    return Splits(*parts, val.split, len(train) - len(unseen), _related(parts[0], val, group))


def _related(train: Dataset, reported: Dataset, field: str | None) -> int:
    """Count the training images whose value of a field, such as a patient, is also reported."""
    values = set(reported.fields.get(field or "", ())) - {None, ""}
    return sum(value in values for value in train.fields.get(field or "", ()))


def _unseen(learnt_from: Dataset, scored: Dataset, data: str) -> Dataset:
    """A set less the copies of scored images."""
    rest = without(learnt_from, find_copies(learnt_from, scored))
    if not rest.objects.required.any():
        raise DetbenchError(
            f"{data}: every labelled image of {learnt_from.split} is also in {scored.split}"
        )
    return rest
