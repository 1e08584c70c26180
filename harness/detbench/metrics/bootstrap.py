"""95% intervals for AP and for paired differences, by resampling groups of images.

A resample gives each group an exponential weight (Rubin's Bayesian bootstrap) and reuses the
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
FEWEST_GROUPS = 5  # fewer videos say too little of how videos differ
WIDENING = 1.08  # in simulations, AP varies this much more than its resamples do
LANES = 64  # resamples that share one pass over the matches
# Measured in simulations: a class whose objects lie in g groups has an AP that is about
# SPARSE_CLASS_BIAS / g ** SPARSE_CLASS_DECAY too high.
SPARSE_CLASS_BIAS = 0.15
SPARSE_CLASS_DECAY = 2 / 3
ONE = np.uint64(1)


class Resampled(NamedTuple):
    """Each class's AP, and its value in every resample. Subtract two for a paired difference."""

    ap: Floats
    draws: Floats
    """(classes, resamples)."""
    groups: Floats
    """Per class: how many groups hold its objects. A few large ones count as few."""
    all_groups: float
    """The same over all classes; 0 if too few for an interval, infinite if images are alone."""

    def __sub__(self, other: "Resampled") -> "Resampled":
        return self._replace(ap=self.ap - other.ap, draws=self.draws - other.draws)

    def share_of(self, whole: "Resampled") -> Interval:
        """This AP over that one, paired."""
        part, total = self.interval().value, whole.interval().value
        if not total > 0:
            return Interval()
        share = part / total
        error = (self - whole._replace(ap=share * whole.ap, draws=share * whole.draws)).interval()
        return Interval(share, max(share + error.low / total, 0.0), share + error.high / total)

    def of_class(self, label: int) -> "Resampled":
        only = slice(label, label + 1)
        return self._replace(ap=self.ap[only], draws=self.draws[only], groups=self.groups[only])

    def small_sample_bias(self) -> float:
        """Estimate how far this AP lies above its value on an endless set of such images."""
        groups = self.groups[self.groups > 0]
        biases = SPARSE_CLASS_BIAS / groups**SPARSE_CLASS_DECAY
        return float(biases.mean()) if len(groups) else 0.0

    def ap_interval(self) -> Interval:
        """`interval` for an AP, which cannot leave 0 to 1."""
        return Interval(*np.clip(self.interval(), 0, 1).tolist())

    def interval(self) -> Interval:
        """For the mean over the classes that have objects."""
        from scipy import special  # slow to import, and AP itself does not need it

        scored, several = self.groups > 0, self.groups > 1
        value = float(self.ap[scored].mean()) if scored.any() else np.nan
        independent = min(self.groups.sum(), self.all_groups)
        if independent < 2:
            return Interval(value)
        groups = np.maximum(self.groups[several], 2)
        # From k groups this bootstrap finds only (k - 1) / (k + 1) of a mean's variance.
        draws = self.draws[several] * np.sqrt((groups + 1) / (groups - 1))[:, None]
        # A class seen in one group shows no spread of its own. Take how far such classes lie from
        # the mean, or the other classes' spread per group, whichever is more.
        alone = self.ap[scored & ~several]
        borrowed = len(alone) * (draws.var(1) * groups).mean() if several.any() else 0.0
        variance = draws.sum(0).var() + max(borrowed, ((alone - value) ** 2).sum())
        reach = WIDENING * special.stdtrit(independent - 1, 0.975)
        half = float(reach * np.sqrt(variance) / scored.sum())
        return Interval(value, max(-1.0, value - half), min(1.0, value + half))


def resample(
    predictions: Predictions,
    matches: Matches,
    groups: Ints,
    ap: Floats,
    size: int,
    thresholds: range,
    resamples: int = RESAMPLES,
) -> Resampled:
    """Resample each class's `ap`: its mean over some IoU thresholds, in one size range.

    Predictions on the same images get the same weights, so their results can be subtracted.
    """
    dataset, classes = predictions.dataset, len(predictions.dataset.class_names)
    objects, (smallest, largest) = dataset.objects, SIZE_RANGES[size]
    counted = objects.required & (objects.area >= smallest) & (objects.area <= largest)
    image, label = objects.image[counted], objects.label[counted]
    numbers, groups = np.unique(groups, return_inverse=True)
    object_group, box_group = groups[image], groups[predictions.image]

    def block(index: int) -> Floats:
        random = np.random.default_rng([0, index])
        weights = random.standard_exponential((len(numbers), LANES), np.float32) + np.float32(1e-9)
        totals = _weigh_objects(object_group, label, weights, classes)
        areas = np.zeros((classes, LANES))
        _weigh_curves(matches, box_group, size, np.array(thresholds), weights, areas)
        draws: Floats = areas / len(thresholds) / np.maximum(totals, 1e-30)
        return draws

    draws = np.hstack(in_threads(block, range(-(-resamples // LANES))))[:, :resamples]
    overall = np.inf
    if len(numbers) < len(dataset):
        [overall] = _effective_groups(image, np.zeros_like(label), groups, 1)
        overall = overall if round(overall) >= FEWEST_GROUPS else 0.0
    return Resampled(ap, draws, _effective_groups(image, label, groups, classes), float(overall))


def _effective_groups(image: Ints, label: Ints, groups: Ints, classes: int) -> Floats:
    """Per class, Kish's effective number of groups, by how many of their images hold it."""
    images = max(1, len(groups))
    pairs = np.unique(label.astype(np.int64) * images + image)
    holders, sizes = np.unique(
        pairs // images * images + groups[pairs % images], return_counts=True
    )
    total, squares = (np.bincount(holders // images, sizes**power, classes) for power in (1, 2))
    effective: Floats = total**2 / np.maximum(squares, 1)
    return effective


@kernel
def _weigh_objects(group: Ints, label: Ints, weights: Floats, classes: int) -> Floats:
    totals = np.zeros((classes, LANES))
    for row in range(len(group)):
        for lane in range(LANES):
            totals[label[row], lane] += weights[group[row], lane]
    return totals


@kernel
def _weigh_curves(
    matches: Matches, group: Ints, size: int, thresholds: Ints, weights: Floats, areas: Floats
) -> None:
    """Add up, over each class's hits, their weight times the best precision from there on."""
    for label in range(len(areas)):
        start, count = matches.class_start[label], matches.matched_count[label]
        group_of, in_range = np.empty(count, np.int32), np.empty(count, np.bool_)
        unmatched_before, running = np.empty((count, LANES), np.float32), np.zeros(LANES)
        position = start
        for at in range(count):
            while position < start + matches.rank[start + at]:
                if matches.ranked_sizes[position] >> size & 1:
                    weight = weights[group[matches.ranked[position]]]
                    for lane in range(LANES):
                        running[lane] += weight[lane]
                position += 1
            group_of[at] = group[matches.ranked[position]]
            in_range[at] = matches.ranked_sizes[position] >> size & 1
            for lane in range(LANES):
                unmatched_before[at, lane] = running[lane]
            position += 1

        precision = np.empty((count, LANES), np.float32)
        for threshold in thresholds:
            bit = bit_of(size, threshold)
            right, wrong = np.zeros(LANES, np.float32), np.zeros(LANES, np.float32)
            for at in range(count):
                weight = weights[group_of[at]]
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
                    weight = weights[group_of[at]]
                    for lane in range(LANES):
                        best[lane] = max(best[lane], precision[at, lane])
                        area[lane] += best[lane] * weight[lane]
            for lane in range(LANES):
                areas[label, lane] += area[lane]
