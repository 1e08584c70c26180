"""Compute AP on slices of a dataset, and test whether a slice is weaker than the rest.

A slice is the images that share one value of a field, such as `camera=gate`. Its AP also depends on
which classes it holds, so weakness is tested on a "gap" that compares like classes with like.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import special

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.dataset import LEFT_OUT, Boxes, Dataset
from detbench.core.interval import Interval
from detbench.core.sorting import group_by
from detbench.metrics.bootstrap import FEWEST_GROUPS, Resampled
from detbench.metrics.evaluation import Evaluation, evaluate
from detbench.metrics.matching import ONE, Matches, bit_of

RISK = 0.05  # the family-wise error rate: of naming any slice by chance, however many there are
# Set by judgement: enough for a standard error.
RESAMPLES = 128
AnyBoxes = TypeVar("AnyBoxes", bound=Boxes)


class Slice(NamedTuple):
    """The images that have one value of a field."""

    field: str
    value: str
    images: Ints
    """Positions in the dataset."""


class SliceScore(NamedTuple):
    """One detector's accuracy on one slice. The figures are fractions."""

    field: str
    value: str
    images: int
    ap: Interval
    gap: Interval
    """How much better its objects fare than those of the same classes in the other images."""
    is_weak: bool
    resampled: Resampled


def slices_of(dataset: Dataset) -> list[Slice]:
    """List a dataset's slices, apart from those without images."""
    found = []
    for field, (values, codes) in dataset.slices.items():
        rows = np.arange(len(codes), dtype=np.int32)
        order, starts = group_by(codes.astype(np.int32), len(values), rows)
        parts = zip(values, np.split(order, starts[1:-1]), strict=True)
        found += [Slice(field, value, images) for value, images in parts if len(images)]
    return found


def on_slices(evaluation: Evaluation, slices: Sequence[Slice]) -> Iterator[Evaluation]:
    """Score each slice, on only the classes that have objects in it.

    The other classes have no AP there. Without them, a slice costs time and memory in proportion to
    its own boxes, however large the whole dataset is.
    """
    dataset = evaluation.dataset
    protocol = evaluation.protocol
    objects_on = _selector(dataset.objects, len(dataset))
    predictions_on = _selector(evaluation.predictions, len(dataset))
    for images in (part.images for part in slices):
        objects = objects_on(images)
        labels = np.unique(objects.label)
        new_labels = np.full(len(dataset.class_names), LEFT_OUT)
        new_labels[labels] = np.arange(len(labels))
        subset = replace(
            dataset,
            image_ids=[dataset.image_ids[image] for image in images],
            files=[""] * len(images),
            sizes=dataset.sizes[images],
            class_names=tuple(dataset.class_names[label] for label in labels),
            categories=(),
            objects=objects.renumbered(labels=new_labels),
            fields={},
            slices={},
            grouping=evaluation.grouping.select(images),
        )
        yield evaluate(
            subset,
            replace(predictions_on(images).renumbered(labels=new_labels), dataset=subset),
            protocol=protocol.name,
            iou_thresholds=protocol.thresholds,
            max_detections=protocol.max_detections,
            masks=evaluation.masks,
        )


def _selector(boxes: AnyBoxes, image_count: int) -> Callable[[Ints], AnyBoxes]:
    """Index boxes by image. The result takes the boxes of some images, and renumbers those."""
    order, starts = group_by(boxes.image, image_count, np.arange(len(boxes), dtype=np.int32))

    def on_images(images: Ints) -> AnyBoxes:
        counts = starts[images + 1] - starts[images]
        offsets = starts[images] - (np.cumsum(counts) - counts)
        rows = order[np.arange(counts.sum()) + offsets.repeat(counts)]
        return replace(
            boxes.take(rows), image=np.arange(len(images), dtype=np.int32).repeat(counts)
        )

    return on_images


def resampled_slices(evaluation: Evaluation, slices: Sequence[Slice]) -> Iterator[Resampled]:
    """Resample the AP of each slice in turn."""
    return (scored.resampled(resamples=RESAMPLES) for scored in on_slices(evaluation, slices))


def score_slices(evaluation: Evaluation, rows_looked_at: int = 1) -> list[SliceScore]:
    """Score every slice. The test for weakness allows for `rows_looked_at` detectors."""
    slices = slices_of(evaluation.dataset)
    scores = []
    gaps = Gaps(evaluation)
    for part, resampled in zip(slices, resampled_slices(evaluation, slices), strict=True):
        gap, is_weak = gaps.of(part.images, len(slices) * rows_looked_at)
        ap = resampled.ap_interval()
        scores.append(SliceScore(*part[:2], len(part.images), ap, gap, is_weak, resampled))
    return scores


def widened(interval: Interval, freedom: float, tests: int) -> Interval:
    """Widen a 95% interval by Bonferroni's rule, so that a number of one-sided tests share `RISK`.

    `freedom` is the degrees of freedom of the interval's t distribution.
    """
    if not interval.has_bounds:
        return interval
    factor = special.stdtrit(freedom, 1 - RISK / tests) / special.stdtrit(freedom, 0.975)
    half = float(factor) * max(interval.high - interval.value, interval.value - interval.low)
    return Interval(interval.value, interval.value - half, interval.value + half)


def change_on(
    before: Resampled, after: Resampled, images: int, tests: int
) -> tuple[Interval, Interval]:
    """Return a slice's paired change in AP, with its 95% interval and one for so many tests."""
    paired = after - before
    freedom = min(paired.groups.sum(), paired.all_groups, images) - 1
    return paired.interval(), widened(paired.interval(), max(1, freedom), tests)


class Gaps:
    """Measures how much better a slice's objects are found than the same classes elsewhere."""

    def __init__(self, evaluation: Evaluation) -> None:
        dataset = evaluation.dataset
        self._surplus = surplus_by_image(evaluation)
        self._groups = evaluation.grouping.groups
        self._objects = dataset.objects.take(dataset.objects.required)
        self._per_class = np.maximum(dataset.objects_per_class(), 1)
        self._weight = 1.0 + np.bincount(self._objects.image, minlength=len(dataset))
        # The variance of the surplus per unit of weight, over the groups of the whole set.
        totals, weights = (np.bincount(self._groups, v) for v in (self._surplus, self._weight))
        self._variance = (totals**2).sum() / (weights**2).sum()

    def of(self, images: Ints, tests: int) -> tuple[Interval, bool]:
        """Return the gap in AP of these images, and whether it is significantly below 0.

        The slice is one of `tests` that are tested. A class that lies wholly inside it has nothing
        to be compared with, and does not count. The interval is from a cluster-robust variance.
        """
        is_in = np.zeros(len(self._groups), bool)
        is_in[images] = True
        inside = np.bincount(
            self._objects.label[is_in[self._objects.image]], None, len(self._per_class)
        )
        comparable = (inside * (1 - inside / self._per_class)).sum()
        if comparable < 1:
            return Interval(), False
        share = self._weight[is_in].sum() / self._weight.sum()
        totals, weights = (
            np.bincount(self._groups, (is_in - share) * v) for v in (self._surplus, self._weight)
        )
        value = float(self._surplus[is_in].sum() / comparable)
        groups = min(_effective(self._groups[side], self._weight[side]) for side in (is_in, ~is_in))
        if groups < FEWEST_GROUPS - 0.5:
            return Interval(value), False
        # A few groups may agree by chance, so take their spread to be no less than the set's.
        own = ((totals - totals.sum() * np.abs(weights) / np.abs(weights).sum()) ** 2).sum()
        error = np.sqrt(max(own, self._variance * (weights**2).sum())) / comparable
        half = float(special.stdtrit(groups - 1, 0.975) * error)
        gap = Interval(value, value - half, value + half)
        return gap, widened(gap, groups - 1, tests).high < 0


def _effective(groups: Ints, weights: Floats) -> float:
    """Return Kish's effective number of groups, given each image's group and weight."""
    totals = np.bincount(groups, weights)
    return float(totals.sum() ** 2 / max((totals**2).sum(), 1e-12))


def surplus_by_image(evaluation: Evaluation) -> Floats:
    """Return each image's influence on AP, in units of objects.

    That is the derivative of each class's AP by the image's weight, times the class's objects,
    summed over the classes. A class's influences add up to zero, so an image is not the worse for
    holding hard classes.
    """
    dataset = evaluation.dataset
    matches = evaluation.matches
    surplus = np.zeros(len(dataset))
    thresholds = len(evaluation.protocol.thresholds)
    ap = _add_credit(matches, evaluation.predictions.image, thresholds, surplus)
    objects = dataset.objects.take(dataset.objects.required)
    expected = np.bincount(objects.image, ap[objects.label], len(dataset))
    return np.asarray(surplus / thresholds - expected)


@kernel
def _add_credit(matches: Matches, image: Ints, thresholds: int, credit: Floats) -> Floats:
    """Add each box's effect on AP to its image's `credit`, and return each class's AP.

    A hit earns the precision at its rank. It also raises the precision of every later hit, while a
    false alarm lowers it. The credit is summed over the IoU thresholds, and precision is not
    interpolated.
    """
    ap = np.zeros(len(matches.objects))
    for label in range(len(ap)):
        start = matches.class_start[label]
        count = matches.matched_count[label]
        rank = matches.rank[start:]
        ranked = matches.ranked[start:]
        cost_from = np.zeros(matches.ranked_count[label] + 1)  # to a false alarm at each rank
        precision = np.empty(count)
        claimed = np.empty(count)  # how many boxes count, up to each matched one
        for threshold in range(thresholds):
            bit = bit_of(0, threshold)
            hits = excused = 0
            for at in range(count):
                hits += int(matches.hit[start + at] >> bit & ONE)
                excused += int(matches.excused[start + at] >> bit & ONE)
                claimed[at] = max(1, rank[at] + 1 - excused)
                precision[at] = hits / claimed[at]
            gain = cost = 0.0  # to the later hits, of one more hit or false alarm at this rank
            for at in range(count - 1, -1, -1):
                owner = image[ranked[rank[at]]]
                if matches.hit[start + at] >> bit & ONE:
                    gain += (1 - precision[at]) / claimed[at]
                    cost += precision[at] / claimed[at]
                    cost_from[rank[at]] += precision[at] / claimed[at]
                    credit[owner] += precision[at] + gain + cost  # `cost` is taken back below
                    ap[label] += precision[at] / matches.objects[label, 0] / thresholds
                elif matches.excused[start + at] >> bit & ONE:
                    credit[owner] += cost
        for position in range(len(cost_from) - 2, -1, -1):
            cost_from[position] += cost_from[position + 1]
            credit[image[ranked[position]]] -= cost_from[position]
    return ap
