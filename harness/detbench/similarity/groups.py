"""Find the images that are not independent, so that they can be resampled and held out together."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.compiled import kernel
from detbench.core.dataset import Dataset, Grouping
from detbench.core.errors import DetbenchError, some_of, suggestion
from detbench.datasets.slicing import folders
from detbench.similarity import videos
from detbench.similarity.neighbours import descriptors, nearest
from detbench.similarity.scenes import NEAR_MISS, scene_distances
from detbench.similarity.views import Views, views_of

NONE, TIME, FOLDER = "none", "time", "folder"
FRAMES, DUPLICATES, BLOCKS = "similar frames", "near-duplicates", "blocks of time"
_GROUPING_FIELD = re.compile(
    r"(video|vid|clip|sequence|seq)[ _]?(id|name|file|path)?|(patient|study|scene)[ _]?(id|token)"
)
_AUGMENTED = re.compile(r"(.+)\.rf\.[0-9a-f]{16,}\.\w+")  # how Roboflow names an image's versions
NEIGHBOURS, ROUNDS, FEWEST_BLIND = 8, 3, 5
STRICTNESS = (1.0, 0.5, 0.25, 0.1, 0.02)  # limits on the distance of two scenes
DOMINANT = 0.6  # a group with this share of the images is cut into blocks of time

_found: WeakKeyDictionary[Dataset, Grouping] = WeakKeyDictionary()


def grouping_of(dataset: Dataset) -> Grouping:
    """The dataset's groups; found now, and remembered, if it has none yet."""
    if dataset.grouping is None and dataset not in _found:
        _found[dataset] = find_groups(dataset)
    return dataset.grouping or _found[dataset]


def grouped(dataset: Dataset, by: str | None = None) -> Dataset:
    """The dataset with its groups, as `--group` asks."""
    return replace(dataset, grouping=find_groups(dataset, by) if by else grouping_of(dataset))


def find_groups(dataset: Dataset, by: str | None = None) -> Grouping:
    """Group by a field, by `folder`, or not at all with `none`.

    By default: by a field that names a video, and else by what the images show. `time` does the
    same, and then cuts every video into blocks, as is otherwise done only to one that dominates.
    """
    if by == NONE or len(dataset) < 2:
        return Grouping.independent(len(dataset))
    finder = _Finder(dataset)
    if by not in (None, TIME):
        finder.join_equal(_column(dataset, str(by)), str(by))
        return finder.grouping()
    fields = [name for name in dataset.fields if _GROUPING_FIELD.fullmatch(name.lower())]
    for name in fields:
        finder.join_equal(dataset.fields[name], name)
    if not finder.sources or any(None in dataset.fields[name] for name in fields):
        finder.join_frames()
        finder.join_duplicates()
    finder.cut(always=by == TIME)
    return finder.grouping()


def _column(dataset: Dataset, name: str) -> Sequence[Any]:
    if name in dataset.fields:
        return dataset.fields[name]
    if name == FOLDER:
        return folders(dataset)
    choices = [*dataset.fields, FOLDER, TIME, NONE]
    hint = suggestion(name, choices) or f" Choose from {some_of(choices, 12)}."
    raise DetbenchError(f"--group {name}: the images of {dataset.name} have no such field.{hint}")


class _Finder:
    """Starts with each image alone, and joins groups."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._groups = dataset, np.arange(len(dataset))
        self.sources: list[str] = []

    @cached_property
    def _views(self) -> Views:
        return views_of(self._dataset)

    @cached_property
    def _order(self) -> Ints:
        return videos.time_order(self._views, self._dataset.files)

    def grouping(self) -> Grouping:
        return Grouping(np.unique(self._groups, return_inverse=True)[1], tuple(self.sources))

    def join_equal(self, values: Sequence[Hashable], source: str) -> None:
        """Join the images that have the same value. An empty one joins nothing."""
        first: dict[Hashable, int] = {}
        partners = [
            image if value in (None, "") else first.setdefault(value, image)
            for image, value in enumerate(values)
        ]
        self._join(np.arange(len(partners)), np.array(partners, np.int64), source)

    def join_frames(self) -> None:
        earlier, later = self._order[:-1], self._order[1:]
        is_next = videos.continues(self._views, self._order)
        self._join(earlier[is_next], later[is_next], FRAMES)

    def join_duplicates(self) -> None:
        originals = [_AUGMENTED.fullmatch(file) for file in self._dataset.files]
        self.join_equal([found and found[1] for found in originals], DUPLICATES)
        before = self._groups.copy(), list(self.sources)
        described = descriptors(self._views.thumbnails)
        images = np.flatnonzero(np.diff(self._views.starts))
        for _ in range(ROUNDS):  # many copies crowd out the rest, so go on with one of each group
            near = nearest(described[images], described[images], NEIGHBOURS + 1)
            asking = np.broadcast_to(images[:, None], near.shape)[near >= 0]
            self._join_same_scenes(
                np.concatenate([asking, self._order[:-1]]),
                np.concatenate([images[near[near >= 0]], self._order[1:]]),
            )
            remaining = images[np.unique(self._groups[images], return_index=True)[1]]
            if len(images) - len(remaining) < NEIGHBOURS:
                break
            images = remaining
        # Without pixels, the same boxes on nearly every image may be a fixed layout, not one scene.
        if not self._views.has_pixels.any() and len(remaining) < FEWEST_BLIND:
            self._groups, self.sources = before

    def cut(self, always: bool) -> None:
        """Cut a dominant group into blocks of time, or `always` every long one."""
        fewest_images = 2 * videos.FEWEST_BLOCKS if always else DOMINANT * len(self._groups)
        numbers, sizes = np.unique(self._groups, return_counts=True)
        for group in numbers[sizes >= fewest_images]:
            frames = self._order[self._groups[self._order] == group]
            blocks = videos.blocks_of_time(self._views, frames, always)
            if blocks.any():
                self._groups[frames] = frames[np.searchsorted(blocks, blocks)]
                self._note(BLOCKS)

    def _join_same_scenes(self, first: Ints, second: Ints) -> None:
        apart = self._groups[first] != self._groups[second]
        pairs = np.unique(np.sort([first[apart], second[apart]], axis=0), axis=1)
        first, second = np.ascontiguousarray(pairs)
        distances = scene_distances(self._views, first, second)
        # Plain scenes agree by chance, which shows as more near misses than matches. Be stricter.
        for limit in STRICTNESS:
            is_same, groups = distances <= limit, self._groups.copy()
            _unite(groups, first[is_same], second[is_same])
            near_misses = (distances <= limit * NEAR_MISS) & (groups[first] != groups[second])
            if near_misses.sum() <= is_same.sum() / 2 or limit == STRICTNESS[-1]:
                self._join(first[is_same], second[is_same], DUPLICATES)
                return

    def _join(self, first: Ints, second: Ints, source: str) -> None:
        if (self._groups[first] != self._groups[second]).any():
            _unite(self._groups, first, second)
            self._note(source)

    def _note(self, source: str) -> None:
        if source not in self.sources:
            self.sources.append(source)


@kernel
def _unite(groups: Ints, first: Ints, second: Ints) -> None:
    """Join pairs in place. A group's number is that of its first image."""
    for pair in range(len(first)):
        one, other = _root(groups, first[pair]), _root(groups, second[pair])
        groups[max(one, other)] = min(one, other)
    for image in range(len(groups)):
        groups[image] = groups[groups[image]]


@kernel
def _root(groups: Ints, image: int) -> int:
    while groups[image] != image:
        groups[image] = groups[groups[image]]
        image = groups[image]
    return image
