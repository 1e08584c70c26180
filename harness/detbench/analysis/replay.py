"""Boxes of many photos as flat columns, and NMS run again on stored candidates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints, run_starts
from detbench.core.boxes import xyxy_to_xywh
from detbench.core.dataset import Dataset, Predictions
from detbench.core.detections import Detections, restore_boxes


class Packed(NamedTuple):
    """The boxes of consecutive photos. Labels are still the detector's own."""

    counts: Ints
    xyxy: Floats
    scores: Floats
    labels: Ints

    @classmethod
    def of(cls, photos: Sequence[Detections]) -> Packed:
        whole = Detections.concatenate(photos)
        return cls(
            np.array([len(each) for each in photos], np.int64),
            whole.xyxy,
            whole.scores,
            whole.labels,
        )

    @classmethod
    def join(cls, parts: Sequence[Packed]) -> Packed:
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def photos(self) -> Iterator[Detections]:
        starts = run_starts(self.counts).tolist()
        for own in map(slice, starts, starts[1:]):
            yield Detections.unchecked(self.xyxy[own], self.scores[own], self.labels[own])

    def capped(self, most: int | None) -> Packed:
        """The first boxes of each photo."""
        if most is None or self.counts.max(initial=0) <= most:
            return self
        depth = np.arange(len(self.scores)) - run_starts(self.counts)[:-1].repeat(self.counts)
        stays = depth < most
        return Packed(
            np.minimum(self.counts, most), self.xyxy[stays], self.scores[stays], self.labels[stays]
        )

    def predictions(self, dataset: Dataset, lookup: Ints, masks: Any = None) -> Predictions:
        """As predictions on all of a dataset's photos. `lookup` translates the labels."""
        return Predictions(
            image=np.arange(len(dataset), dtype=np.int32).repeat(self.counts),
            label=self.labels,
            xywh=xyxy_to_xywh(self.xyxy.astype(np.float64)),
            scores=self.scores.astype(np.float64),
            masks=masks,
            dataset=dataset,
        ).renumbered(labels=lookup)


class Candidates(NamedTuple):
    """What a staged detector decoded, in network pixels, with each photo's way back."""

    photos: Sequence[Detections]
    transforms: Floats

    def select(self, positions: Ints) -> Candidates:
        return Candidates([self.photos[at] for at in positions], self.transforms[positions])

    def replay(self, suppress: Callable[[Detections], Detections]) -> Packed:
        """Final boxes in photo pixels, exactly as `predict` would give them."""
        kept = Packed.of([suppress(each) for each in self.photos])
        placed = self.transforms.astype(kept.xyxy.dtype).repeat(kept.counts, 0)
        return kept._replace(xyxy=restore_boxes(kept.xyxy, placed))
