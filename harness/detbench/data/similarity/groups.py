"""Find the images that are not independent, so that they can be resampled and held out together."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.dataset import Dataset, Grouping
from detbench.core.errors import DetbenchError, some_of, suggestion
from detbench.data.similarity import videos
from detbench.data.similarity.duplicates import duplicate_pairs
from detbench.data.similarity.views import views_of
from detbench.data.slicing import folders

_GROUPING_FIELD = re.compile(
    r"(video|vid|clip|sequence|seq)[ _]?(id|name|file|path)?|(patient|study|scene)[ _]?(id|token)"
)
_AUGMENTED = re.compile(r"(.+)\.rf\.[0-9a-f]{16,}\.\w+")  # how Roboflow names an image's versions
# Set by judgement: a group with this share of the images is cut into blocks of time.
DOMINANT_SHARE = 0.6

_found: WeakKeyDictionary[Dataset, Grouping] = WeakKeyDictionary()


def grouping_of(dataset: Dataset) -> Grouping:
    """Return the dataset's groups, which are found now and remembered if it has none yet."""
    if dataset.grouping is None and dataset not in _found:
        _found[dataset] = find_groups(dataset)
    return dataset.grouping or _found[dataset]


def grouped(dataset: Dataset, by: str | None = None) -> Dataset:
    """Return the dataset with its groups, as `--group` asks."""
    return replace(dataset, grouping=find_groups(dataset, by) if by else grouping_of(dataset))


def find_groups(dataset: Dataset, by: str | None = None) -> Grouping:
    """Group by a field, by `folder`, or not at all with `none`.

    By default: by a field that names a video, and else by what the images show. `time` does the
    same, and then cuts every video into blocks, as is otherwise done only to one that dominates.
    """
    grouping = Grouping.independent(len(dataset))
    if by == "none" or len(dataset) < 2:
        return grouping
    if by is not None and by != "time":
        return _joined(grouping, _equal_pairs(_column(dataset, by)), by)
    fields = [name for name in dataset.fields if _GROUPING_FIELD.fullmatch(name.lower())]
    for name in fields:
        grouping = _joined(grouping, _equal_pairs(dataset.fields[name]), name)
    has_video_field = grouping.sources and not any(None in dataset.fields[name] for name in fields)
    fewest_to_cut = 2 * videos.FEWEST_BLOCKS if by else DOMINANT_SHARE * len(dataset)
    if has_video_field and np.bincount(grouping.groups).max() < fewest_to_cut:
        return grouping

    appearances, framed_appearances, layouts, has_pixels = views_of(dataset)
    order = videos.time_order(appearances, dataset.files)
    if not has_video_field:
        steps = np.array([order[:-1], order[1:]])
        is_next = videos.continues(appearances[order], layouts[order])
        grouping = _joined(grouping, steps[:, is_next], "similar frames")
        originals = [found and found[1] for found in map(_AUGMENTED.fullmatch, dataset.files)]
        grouping = _joined(grouping, _equal_pairs(originals), "near-duplicates")
        paths = dataset.paths() if has_pixels else []
        for spectra in (appearances, framed_appearances) if has_pixels else (appearances,):
            pairs = duplicate_pairs(spectra, layouts, paths, grouping.groups)
            grouping = _joined(grouping, pairs, "near-duplicates")

    # One video that is most of the set would leave too few groups, so it is cut into blocks.
    groups = grouping.groups.copy()
    for group in np.flatnonzero(np.bincount(groups) >= fewest_to_cut):
        frames = order[grouping.groups[order] == group]
        blocks = videos.blocks_of_time(appearances[frames], layouts[frames], always=by == "time")
        groups[frames] = groups.max() + 1 + blocks
    cut = Grouping(np.unique(groups, return_inverse=True)[1], (*grouping.sources, "blocks of time"))
    return cut if cut.size > grouping.size else grouping


def _column(dataset: Dataset, name: str) -> Sequence[Any]:
    """Return every image's value of the field that `--group` names."""
    if name in dataset.fields:
        return dataset.fields[name]
    if name == "folder":
        return folders(dataset)
    choices = [*dataset.fields, "folder", "time", "none"]
    hint = suggestion(name, choices) or f" Choose from {some_of(choices, 12)}."
    raise DetbenchError(f"--group {name}: the images of {dataset.name} have no such field.{hint}")


def _equal_pairs(values: Sequence[Hashable]) -> Ints:
    """Pair each image with the first that has the same value. An empty value pairs nothing."""
    first: dict[Hashable, int] = {}
    partners = [
        image if value in (None, "") else first.setdefault(value, image)
        for image, value in enumerate(values)
    ]
    return np.array([range(len(values)), partners], np.int64)


def _joined(grouping: Grouping, pairs: Ints, source: str) -> Grouping:
    """Merge the groups of (2, pairs) images, and name the source if that changes anything."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    first, second = grouping.groups[pairs]
    if (first == second).all():
        return grouping
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(grouping.size,) * 2)
    merged = csgraph.connected_components(graph, directed=False)[1].astype(np.int64)
    return Grouping(merged[grouping.groups], tuple(dict.fromkeys([*grouping.sources, source])))
