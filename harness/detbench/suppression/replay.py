"""Boxes of many images as flat columns, and NMS run again on stored candidates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints, run_starts
from detbench.core.boxes import xyxy_to_xywh
from detbench.core.dataset import Dataset, Predictions
from detbench.core.detections import Detections, restore_boxes


class Packed(NamedTuple):
    """The boxes of consecutive images. Labels are still the detector's own."""

    counts: Ints
    xyxy: Floats
    scores: Floats
    labels: Ints

    @classmethod
    def of(cls, images: Sequence[Detections]) -> Packed:
        whole = Detections.concatenate(images)
        return cls(
            np.array([len(boxes) for boxes in images], np.int64),
            whole.xyxy,
            whole.scores,
            whole.labels,
        )

    @classmethod
    def join(cls, parts: Sequence[Packed]) -> Packed:
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def images(self) -> Iterator[Detections]:
        starts = run_starts(self.counts).tolist()
        for span in map(slice, starts, starts[1:]):
            yield Detections.unchecked(self.xyxy[span], self.scores[span], self.labels[span])

    def capped(self, most: int | None) -> Packed:
        """The first boxes of each image."""
        if most is None or self.counts.max(initial=0) <= most:
            return self
        depth = np.arange(len(self.scores)) - run_starts(self.counts)[:-1].repeat(self.counts)
        stays = depth < most
        return Packed(
            np.minimum(self.counts, most), self.xyxy[stays], self.scores[stays], self.labels[stays]
        )

    def predictions(
        self, dataset: Dataset, lookup: Ints, images: Ints | None = None, masks: Any = None
    ) -> Predictions:
        """As predictions on these images of a dataset, or all. `lookup` translates the labels."""
        positions = np.arange(len(dataset)) if images is None else images
        return Predictions(
            image=positions.astype(np.int32).repeat(self.counts),
            label=self.labels,
            xywh=xyxy_to_xywh(self.xyxy.astype(np.float64)),
            scores=self.scores.astype(np.float64),
            masks=masks,
            dataset=dataset,
        ).renumbered(labels=lookup)


class Candidates(NamedTuple):
    """What a staged detector decoded, in network pixels, with each image's way back."""

    images: Sequence[Detections]
    transforms: Floats
    score_floor: float
    """None below it were decoded."""

    def select(self, positions: Ints) -> Candidates:
        images = [self.images[position] for position in positions]
        return Candidates(images, self.transforms[positions], self.score_floor)

    def replay(self, suppress: Callable[[Detections], Detections]) -> Packed:
        """Final boxes in image pixels, exactly as `predict` would give them."""
        kept = Packed.of([suppress(boxes) for boxes in self.images])
        per_box = self.transforms.astype(kept.xyxy.dtype).repeat(kept.counts, 0)
        return kept._replace(xyxy=restore_boxes(kept.xyxy, per_box))
