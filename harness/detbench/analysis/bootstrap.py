"""95% intervals for AP and for paired differences, by resampling photos.

A resample gives each photo an exponential weight (Rubin's Bayesian bootstrap) and reuses the
matches. No weight is ever zero, so a rare class stays in every resample and in the mean.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import in_threads, kernel
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.matching import Matches, bit_of
from detbench.metrics.protocols import SIZE_RANGES

RESAMPLES = 512
LANES = 64  # resamples that share one pass over the matches
ONE = np.uint64(1)


class Interval(NamedTuple):
    """An estimate and its 95% bounds. What cannot be known is NaN."""

    value: float
    low: float = np.nan
    high: float = np.nan

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class Resampled(NamedTuple):
    """Each class's AP, and its value in every resample. Subtract two for a paired difference."""

    ap: Floats
    draws: Floats
    """(classes, resamples)."""
    photos: Ints
    """Per class: how many photos hold its objects."""

    def __sub__(self, other: "Resampled") -> "Resampled":
        return Resampled(self.ap - other.ap, self.draws - other.draws, self.photos)

    def of_class(self, label: int) -> Interval:
        own = slice(label, label + 1)
        return Resampled(self.ap[own], self.draws[own], self.photos[own]).interval()

    def interval(self) -> Interval:
        """For the mean over the classes that have objects."""
        scored, several = self.photos > 0, self.photos > 1
        value = float(self.ap[scored].mean()) if scored.any() else np.nan
        if self.photos.sum() < 2:
            return Interval(value)
        photos = self.photos[several]
        # From k photos this bootstrap finds only (k - 1) / (k + 1) of a mean's variance.
        draws = self.draws[several] * np.sqrt((photos + 1) / (photos - 1))[:, None]
        # A class seen in one photo shows no spread of its own. Take how far such classes lie from
        # the mean, or the other classes' spread per photo, whichever is more.
        alone = self.ap[scored & ~several]
        borrowed = len(alone) * (draws.var(1) * photos).mean() if several.any() else 0.0
        variance = draws.sum(0).var() + max(borrowed, ((alone - value) ** 2).sum())
        reach = special.stdtrit(self.photos.sum() - 1, 0.975)
        half = float(reach * np.sqrt(variance)) / int(scored.sum())
        return Interval(value, max(-1.0, value - half), min(1.0, value + half))


def resample(
    evaluation: Evaluation, size: int = 0, resamples: int = RESAMPLES, seed: int = 0
) -> Resampled:
    """Resample AP in one size range. Evaluations on the same photos get the same weights."""
    dataset, matches = evaluation.dataset, evaluation.matches
    objects, (smallest, largest) = dataset.objects, SIZE_RANGES[size]
    counted = objects.required & (objects.area >= smallest) & (objects.area <= largest)
    image, label = objects.image[counted], objects.label[counted]
    classes, thresholds = len(dataset.class_names), len(evaluation.protocol.thresholds)
    cells = np.unique(label.astype(np.int64) * len(dataset) + image)
    photos = np.bincount(cells // max(1, len(dataset)), minlength=classes)

    def block(index: int) -> Floats:
        random = np.random.default_rng([seed, index])
        weights = random.standard_exponential((len(dataset), LANES), np.float32) + np.float32(1e-9)
        totals, areas = _weigh_objects(image, label, weights, classes), np.zeros((classes, LANES))
        _weigh_curves(matches, evaluation.predictions.image, size, thresholds, weights, areas)
        draws: Floats = areas / thresholds / np.maximum(totals, 1e-30)
        return draws

    draws = np.hstack(in_threads(block, range(-(-resamples // LANES))))[:, :resamples]
    return Resampled(evaluation.curves.ap[:, size].mean(1), draws, photos)


def ap_interval(resampled: Resampled) -> Interval:
    """`Resampled.interval` for an AP, which cannot leave 0 to 1."""
    return Interval(*np.clip(resampled.interval(), 0, 1).tolist())


@kernel
def _weigh_objects(image: Ints, label: Ints, weights: Floats, classes: int) -> Floats:
    totals = np.zeros((classes, LANES))
    for row in range(len(image)):
        for lane in range(LANES):
            totals[label[row], lane] += weights[image[row], lane]
    return totals


@kernel
def _weigh_curves(
    matches: Matches, image: Ints, size: int, thresholds: int, weights: Floats, areas: Floats
) -> None:
    """Add up, over each class's hits, their weight times the best precision from there on."""
    for label in range(len(areas)):
        start, count = matches.class_start[label], matches.matched_count[label]
        photo, in_range = np.empty(count, np.int32), np.empty(count, np.bool_)
        unmatched_before, running = np.empty((count, LANES), np.float32), np.zeros(LANES)
        position = start
        for at in range(count):
            while position < start + matches.rank[start + at]:
                if matches.ranked_sizes[position] >> size & 1:
                    weight = weights[image[matches.ranked[position]]]
                    for lane in range(LANES):
                        running[lane] += weight[lane]
                position += 1
            photo[at] = image[matches.ranked[position]]
            in_range[at] = matches.ranked_sizes[position] >> size & 1
            for lane in range(LANES):
                unmatched_before[at, lane] = running[lane]
            position += 1

        precision = np.empty((count, LANES), np.float32)
        for threshold in range(thresholds):
            bit = bit_of(size, threshold)
            right, wrong = np.zeros(LANES, np.float32), np.zeros(LANES, np.float32)
            for at in range(count):
                weight = weights[photo[at]]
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
                    weight = weights[photo[at]]
                    for lane in range(LANES):
                        best[lane] = max(best[lane], precision[at, lane])
                        area[lane] += best[lane] * weight[lane]
            for lane in range(LANES):
                areas[label, lane] += area[lane]
