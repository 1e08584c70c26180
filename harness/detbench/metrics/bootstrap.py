"""95% intervals for AP and for paired differences, by resampling images.

A resample gives each image an exponential weight (Rubin's Bayesian bootstrap) and reuses the
matches. No weight is ever zero, so a rare class stays in every resample and in the mean.
"""

from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.dataset import Predictions
from detbench.core.interval import Interval
from detbench.core.threads import in_threads
from detbench.metrics.matching import Matches, bit_of
from detbench.metrics.protocols import SIZE_RANGES

RESAMPLES = 512
LANES = 64  # resamples that share one pass over the matches
ONE = np.uint64(1)


class Resampled(NamedTuple):
    """Each class's AP, and its value in every resample. Subtract two for a paired difference."""

    ap: Floats
    draws: Floats
    """(classes, resamples)."""
    images: Ints
    """Per class: how many images hold its objects."""

    def __sub__(self, other: "Resampled") -> "Resampled":
        return Resampled(self.ap - other.ap, self.draws - other.draws, self.images)

    def of_class(self, label: int) -> "Resampled":
        only = slice(label, label + 1)
        return Resampled(self.ap[only], self.draws[only], self.images[only])

    def ap_interval(self) -> Interval:
        """`interval` for an AP, which cannot leave 0 to 1."""
        return Interval(*np.clip(self.interval(), 0, 1).tolist())

    def interval(self) -> Interval:
        """For the mean over the classes that have objects."""
        from scipy import special  # slow to import, and AP itself does not need it

        scored, several = self.images > 0, self.images > 1
        value = float(self.ap[scored].mean()) if scored.any() else np.nan
        if self.images.sum() < 2:
            return Interval(value)
        images = self.images[several]
        # From k images this bootstrap finds only (k - 1) / (k + 1) of a mean's variance.
        draws = self.draws[several] * np.sqrt((images + 1) / (images - 1))[:, None]
        # A class seen in one image shows no spread of its own. Take how far such classes lie from
        # the mean, or the other classes' spread per image, whichever is more.
        alone = self.ap[scored & ~several]
        borrowed = len(alone) * (draws.var(1) * images).mean() if several.any() else 0.0
        variance = draws.sum(0).var() + max(borrowed, ((alone - value) ** 2).sum())
        reach = special.stdtrit(self.images.sum() - 1, 0.975)
        half = float(reach * np.sqrt(variance)) / int(scored.sum())
        return Interval(value, max(-1.0, value - half), min(1.0, value + half))


def resample(
    predictions: Predictions,
    matches: Matches,
    ap: Floats,
    size: int,
    thresholds: range,
    resamples: int = RESAMPLES,
) -> Resampled:
    """Resample each class's `ap`: its mean over some IoU thresholds, in one size range.

    Predictions on the same images get the same weights, so their results can be subtracted.
    """
    dataset = predictions.dataset
    objects, (smallest, largest) = dataset.objects, SIZE_RANGES[size]
    counted = objects.required & (objects.area >= smallest) & (objects.area <= largest)
    image, label = objects.image[counted], objects.label[counted]
    classes = len(dataset.class_names)
    pairs = np.unique(label.astype(np.int64) * len(dataset) + image)
    images = np.bincount(pairs // max(1, len(dataset)), minlength=classes)

    def block(index: int) -> Floats:
        random = np.random.default_rng([0, index])
        weights = random.standard_exponential((len(dataset), LANES), np.float32) + np.float32(1e-9)
        totals, areas = _weigh_objects(image, label, weights, classes), np.zeros((classes, LANES))
        _weigh_curves(matches, predictions.image, size, np.array(thresholds), weights, areas)
        draws: Floats = areas / len(thresholds) / np.maximum(totals, 1e-30)
        return draws

    draws = np.hstack(in_threads(block, range(-(-resamples // LANES))))[:, :resamples]
    return Resampled(ap, draws, images)


@kernel
def _weigh_objects(image: Ints, label: Ints, weights: Floats, classes: int) -> Floats:
    totals = np.zeros((classes, LANES))
    for row in range(len(image)):
        for lane in range(LANES):
            totals[label[row], lane] += weights[image[row], lane]
    return totals


@kernel
def _weigh_curves(
    matches: Matches, image: Ints, size: int, thresholds: Ints, weights: Floats, areas: Floats
) -> None:
    """Add up, over each class's hits, their weight times the best precision from there on."""
    for label in range(len(areas)):
        start, count = matches.class_start[label], matches.matched_count[label]
        image_of, in_range = np.empty(count, np.int32), np.empty(count, np.bool_)
        unmatched_before, running = np.empty((count, LANES), np.float32), np.zeros(LANES)
        position = start
        for at in range(count):
            while position < start + matches.rank[start + at]:
                if matches.ranked_sizes[position] >> size & 1:
                    weight = weights[image[matches.ranked[position]]]
                    for lane in range(LANES):
                        running[lane] += weight[lane]
                position += 1
            image_of[at] = image[matches.ranked[position]]
            in_range[at] = matches.ranked_sizes[position] >> size & 1
            for lane in range(LANES):
                unmatched_before[at, lane] = running[lane]
            position += 1

        precision = np.empty((count, LANES), np.float32)
        for threshold in thresholds:
            bit = bit_of(size, threshold)
            right, wrong = np.zeros(LANES, np.float32), np.zeros(LANES, np.float32)
            for at in range(count):
                weight = weights[image_of[at]]
                if matches.hit[start + at] >> bit & ONE:
                    for lane in range(LANES):
                        right[lane] += weight[lane]
                        claimed = right[lane] + wrong[lane] + unmatched_before[at, lane]
                        precision[at, lane] = right[lane] / claimed
                elif in_range[at] and not matches.excused[start + at] >> bit & ONE:
                    for lane in range(LANES):
                        wrong[lane] += weight[lane]
            best, area = np.zeros(LANES, np.float32), np.zeros(LANES, np.float32)
            for at in range(count - 1, -1, -1):
                if matches.hit[start + at] >> bit & ONE:
                    weight = weights[image_of[at]]
                    for lane in range(LANES):
                        best[lane] = max(best[lane], precision[at, lane])
                        area[lane] += best[lane] * weight[lane]
            for lane in range(LANES):
                areas[label, lane] += area[lane]
