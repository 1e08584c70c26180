"""Store the boxes of many images as flat columns, and run NMS again on stored candidates.

Candidates are a network's decoded boxes before NMS. Storing them lets other NMS settings be scored
without running the network again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints, run_starts
from detbench.core.boxes import xyxy_to_xywh
from detbench.core.dataset import Dataset, Predictions
from detbench.core.detections import Detections, restore_boxes


class Packed(NamedTuple):
    """The boxes of consecutive images, concatenated. The labels are the detector's own."""

    counts: Ints
    """The number of boxes in each image."""
    xyxy: Floats
    scores: Floats
    labels: Ints

    @classmethod
    def of(cls, images: Sequence[Detections]) -> Packed:
        """Pack one `Detections` per image. Masks are dropped."""
        joined = Detections.concatenate(images)
        return cls(
            np.array([len(boxes) for boxes in images], np.int64),
            joined.xyxy,
            joined.scores,
            joined.labels,
        )

    @classmethod
    def join(cls, parts: Sequence[Packed]) -> Packed:
        """Concatenate the images of several packs."""
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def images(self) -> Iterator[Detections]:
        """Yield each image's boxes, as views of the columns."""
        starts = run_starts(self.counts).tolist()
        for span in map(slice, starts, starts[1:]):
            yield Detections.unchecked(self.xyxy[span], self.scores[span], self.labels[span])

    def capped(self, limit: int | None) -> Packed:
        """Keep the first `limit` boxes of each image, or all of them for `None`."""
        if limit is None or self.counts.max(initial=0) <= limit:
            return self
        rank_in_image = np.arange(len(self.scores)) - run_starts(self.counts)[:-1].repeat(
            self.counts
        )
        keep = rank_in_image < limit
        return Packed(
            np.minimum(self.counts, limit), self.xyxy[keep], self.scores[keep], self.labels[keep]
        )

    def predictions(
        self, dataset: Dataset, lookup: Ints, images: Ints | None = None, masks: Any = None
    ) -> Predictions:
        """Convert the boxes to predictions on a dataset.

        `lookup` maps the detector's labels to the dataset's; boxes that map to `LEFT_OUT` are
        dropped. `images` gives each packed image's position in the dataset, and defaults to all of
        its images in order.
        """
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
    """The boxes of several images before NMS, in the pixels of the network's input."""

    images: Sequence[Detections]
    transforms: Floats
    """(images, 7): the fields of each image's `Transform`, which leads back to image pixels."""
    score_floor: float
    """The score threshold of decoding. No candidate has a lower score."""

    def select(self, positions: Ints) -> Candidates:
        images = [self.images[position] for position in positions]
        return Candidates(images, self.transforms[positions], self.score_floor)

    def replay(self, suppress: Callable[[Detections], Detections]) -> Packed:
        """Run `suppress` on each image, and return boxes in image pixels, as `predict` would."""
        kept = Packed.of([suppress(boxes) for boxes in self.images])
        per_box = self.transforms.astype(kept.xyxy.dtype).repeat(kept.counts, 0)
        return kept._replace(xyxy=restore_boxes(kept.xyxy, per_box))
