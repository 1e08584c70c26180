"""Divide a dataset into images to train on, to choose the checkpoint on, and to report on.

No reported image, and no copy of one, is in the other two sets, so the reported AP is not inflated
by leakage. A group is a set of related images, such as the frames of one video.
"""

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

# Without a test split, one training group in this many is held out. Set by judgement.
HOLD_OUT_EVERY = 5


class Splits(NamedTuple):
    """The three sets of images that training uses, and counts of the leakage between them."""

    train: Dataset
    choose_on: Dataset
    """The images on which the best checkpoint is chosen."""
    report_on: str
    """The name of the split on which the final AP is measured."""
    left_out: int
    """How many images were dropped because they have a copy in one of the later sets above."""
    related: int
    """How many training images share their value of the `--group` field with a reported image."""


def find_splits(source: Source, images: Path | None, group: str | None = None) -> Splits:
    """Load a dataset's splits, and remove the copies that would leak between them.

    If there is a labelled `test` split, the checkpoint is chosen on `val` and `test` is reported.
    Otherwise `val` is reported, and the checkpoint is chosen on whole groups held out of `train`.
    `group` names the metadata field that defines the groups; without it they are found from the
    images.
    """
    data = str(source.place)
    val = source.load(split="val", images=images)
    # `other_split` searches near `val`, also in its image folder, and returns `None` if it finds
    # nothing. The direct load then either finds the split or raises the usual error.
    train = other_split(source, val, "train") or source.load(split="train", images=images)
    test = other_split(source, val, "test")
    # Training reads the images of these two. It uses the test images only to look for copies, and
    # that search tolerates unreadable files.
    for dataset in (train, val):
        require_images(dataset)
    # An object is required unless it is marked as crowd or difficult.
    if not train.objects.required.any():
        raise DetbenchError(f"{data}: the training split has no objects")
    original_count = len(train) + len(val)
    reported = test if test is not None and test.objects.required.any() else val
    if group:
        # `detbench run` groups the reported split by this field after training. If the split lacks
        # the field, this call raises the same error before any time is spent.
        find_groups(reported, group)
    if reported is not val:
        clean_train = _without_copies(_without_copies(train, reported, data), val, data)
        choose_on = _without_copies(val, reported, data)
        left_out = original_count - len(clean_train) - len(choose_on)
        return Splits(
            clean_train,
            choose_on,
            reported.split,
            left_out,
            _count_related(clean_train, reported, group),
        )
    clean_train = _without_copies(train, val, data)
    # Without a field, `grouping_of` finds the groups from video fields or from similar images.
    grouping = find_groups(clean_train, group) if group else grouping_of(clean_train)
    group_numbers, groups = np.unique(grouping.groups, return_inverse=True)
    group_count = len(group_numbers)
    if group_count < 2:
        raise DetbenchError(
            f"{data}: the training images form {counted(group_count, 'group')}, so none can be "
            "held out to choose a checkpoint. Add a test split, or give another --group."
        )
    # Hold out every fifth group or, if there are fewer than five, the last group.
    is_held_out = groups % HOLD_OUT_EVERY == min(HOLD_OUT_EVERY, group_count) - 1
    rest = clean_train.select(np.flatnonzero(~is_held_out))
    choose_on = clean_train.select(np.flatnonzero(is_held_out))
    if group:  # The user's field may put copies of one image in different groups.
        rest = _without_copies(rest, choose_on, data)
    left_out = len(train) - len(rest) - len(choose_on)
    return Splits(rest, choose_on, val.split, left_out, _count_related(rest, val, group))


def _count_related(train: Dataset, reported: Dataset, field: str | None) -> int:
    """Count the training images whose value of a field, such as a patient, is also reported."""
    values = set(reported.fields.get(field or "", ())) - {None, ""}
    return sum(value in values for value in train.fields.get(field or "", ()))


def _without_copies(dataset: Dataset, scored: Dataset, data: str) -> Dataset:
    """Return `dataset` without the images that have a copy in `scored`. Errors name `data`."""
    rest = without(dataset, find_copies(dataset, scored))
    if not rest.objects.required.any():
        raise DetbenchError(
            f"{data}: every labelled image of {dataset.split} is also in {scored.split}"
        )
    return rest
