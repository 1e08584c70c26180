"""95% confidence intervals for AP and for paired differences in AP, by a cluster bootstrap.

A *group* is a set of images that are not independent, such as the frames of one video; an unrelated
image is a group of its own. Each resample gives every group a random exponential weight (Rubin's
Bayesian bootstrap) and computes a weighted AP from the existing matches. No weight is ever zero, so
a rare class stays in every resample and in the mean over classes.
"""

from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.dataset import Predictions
from detbench.core.interval import Interval
from detbench.core.threads import in_threads
from detbench.metrics.matching import ONE, Matches, bit_of
from detbench.metrics.protocols import SIZE_RANGES

# Set by judgement: the default number of bootstrap resamples.
RESAMPLES = 512
# Set by judgement: fewer videos say too little about how videos differ.
FEWEST_GROUPS = 5
WIDENING = 1.08  # measured in simulations: AP varies this much more than its resamples do
# Set by judgement: how many resamples share one pass over the matches, as a vectorised inner loop.
LANES = 64
# Measured in simulations: a class whose objects lie in g groups has an AP that is about
# SPARSE_CLASS_BIAS / g ** SPARSE_CLASS_DECAY too high.
SPARSE_CLASS_BIAS = 0.15
SPARSE_CLASS_DECAY = 2 / 3


class Resampled(NamedTuple):
    """Each class's AP and its bootstrap distribution.

    Results on the same images share their weights, so `a - b` is their paired difference.
    """

    ap: Floats
    """Shape (classes,), with NaN for a class that has no objects."""
    draws: Floats
    """Shape (classes, resamples): the AP in each resample."""
    groups: Floats
    """Per class, Kish's effective number of groups that hold it. A few large ones count as few."""
    all_groups: float
    """The effective number of groups over all classes. It is 0 if there are too few for an
    interval, and infinite if every image is a group of its own."""

    def __sub__(self, other: "Resampled") -> "Resampled":
        return self._replace(ap=self.ap - other.ap, draws=self.draws - other.draws)

    def share_of(self, whole: "Resampled") -> Interval:
        """Return the ratio of this AP to `whole`'s, with a paired interval by the delta method."""
        total = whole.interval().value
        if not total > 0:
            return Interval()
        share = self.interval().value / total
        scaled = whole._replace(ap=share * whole.ap, draws=share * whole.draws)
        error = (self - scaled).interval()
        return Interval(share, max(share + error.low / total, 0.0), share + error.high / total)

    def of_class(self, label: int) -> "Resampled":
        """Keep only one class."""
        return Resampled(
            self.ap[[label]], self.draws[[label]], self.groups[[label]], self.all_groups
        )

    def small_sample_bias(self) -> float:
        """Estimate how far this AP lies above its value on an endless set of such images.

        `interval` does not correct for this bias. Callers such as `decide/judging.py` subtract it.
        """
        groups = self.groups[self.groups > 0]
        biases = SPARSE_CLASS_BIAS / groups**SPARSE_CLASS_DECAY
        return float(biases.mean()) if len(groups) else 0.0

    def ap_interval(self) -> Interval:
        """Return `interval` clipped to the range of an AP, which is 0 to 1."""
        return Interval(*np.clip(self.interval(), 0, 1).tolist())

    def interval(self) -> Interval:
        """Return the mean over the classes that have objects, with its 95% interval.

        This is Student's t interval around the bootstrap's standard error. It has no bounds if
        there are too few groups.
        """
        from scipy import special  # slow to import, and AP itself does not need it

        has_objects = self.groups > 0
        value = float(self.ap[has_objects].mean()) if has_objects.any() else np.nan
        # The sample size sets the degrees of freedom. Each pair of a class and a group counts as an
        # observation, but with grouped images there are never more than the effective groups.
        sample_size = min(self.groups.sum(), self.all_groups)
        if sample_size < 2:
            return Interval(value)

        # From k groups this bootstrap finds only (k - 1) / (k + 1) of a mean's variance.
        in_several = self.groups > 1
        # An effective count just above 1 would make the correction huge, so k is at least 2.
        group_counts = np.maximum(self.groups[in_several], 2)
        draws = self.draws[in_several] * np.sqrt((group_counts + 1) / (group_counts - 1))[:, None]

        # A class seen in one group shows no spread of its own. Take how far such classes lie from
        # the mean, or the variance that the other classes would have with one group, whichever is
        # more. The latter is a class's variance times its number of groups.
        lone_aps = self.ap[has_objects & ~in_several]
        borrowed = len(lone_aps) * (draws.var(1) * group_counts).mean() if in_several.any() else 0.0
        variance_of_sum = draws.sum(0).var() + max(borrowed, ((lone_aps - value) ** 2).sum())

        critical_value = WIDENING * special.stdtrit(sample_size - 1, 0.975)
        half_width = float(critical_value * np.sqrt(variance_of_sum) / has_objects.sum())
        return Interval(value, max(-1.0, value - half_width), min(1.0, value + half_width))


def resample(
    predictions: Predictions,
    matches: Matches,
    groups: Ints,
    ap: Floats,
    size: int,
    thresholds: range,
    resamples: int,
) -> Resampled:
    """Bootstrap each class's AP in one size range, averaged over some IoU thresholds.

    The weights depend only on fixed seeds and on the groups, so results on the same images can be
    subtracted. A resample takes the exact area under its curve, not the mean at 101 recalls.

    Args:
        predictions: The predictions that were matched.
        matches: The result of matching them.
        groups: Each image's group.
        ap: Each class's unweighted AP, which is passed on to the result.
        size: A position in `SIZE_RANGES`.
        thresholds: Positions in the protocol's IoU thresholds.
        resamples: How many resamples to draw.
    """
    dataset = predictions.dataset
    classes = len(dataset.class_names)
    objects = dataset.objects
    smallest, largest = SIZE_RANGES[size]
    is_counted = objects.required & (objects.area >= smallest) & (objects.area <= largest)
    image = objects.image[is_counted]
    label = objects.label[is_counted]
    group_ids, groups = np.unique(groups, return_inverse=True)
    object_group = groups[image]
    box_group = groups[predictions.image]

    def draw_block(block: int) -> Floats:
        """Return every class's AP in `LANES` resamples."""
        random = np.random.default_rng([0, block])
        weights = random.standard_exponential((len(group_ids), LANES), np.float32)
        weights += np.float32(1e-9)  # a float32 draw can be 0, which could make a precision 0 / 0
        totals = _weighted_object_counts(object_group, label, weights, classes)
        areas = np.zeros((classes, LANES))
        _add_weighted_areas(matches, box_group, size, np.array(thresholds), weights, areas)
        return areas / len(thresholds) / np.maximum(totals, 1e-30)

    draws = np.hstack(in_threads(draw_block, range(-(-resamples // LANES))))[:, :resamples]
    all_groups = np.inf
    if len(group_ids) < len(dataset):
        [effective] = _effective_groups(image, np.zeros_like(label), groups, 1)
        all_groups = float(effective) if round(effective) >= FEWEST_GROUPS else 0.0
    return Resampled(ap, draws, _effective_groups(image, label, groups, classes), all_groups)


def _effective_groups(image: Ints, label: Ints, groups: Ints, classes: int) -> Floats:
    """Return Kish's effective number of groups, sum(n)² / sum(n²), for each class.

    `image` and `label` describe the objects, and n is how many of a group's images hold the class.
    """
    # Pairs of integers are packed into one, because np.unique is much faster on those.
    stride = max(1, len(groups))
    label, image = np.divmod(np.unique(label.astype(np.int64) * stride + image), stride)
    class_and_group, counts = np.unique(label * stride + groups[image], return_counts=True)
    label = class_and_group // stride
    squares = np.bincount(label, counts**2, classes)
    return np.bincount(label, counts, classes) ** 2 / np.maximum(squares, 1)


@kernel
def _weighted_object_counts(group: Ints, label: Ints, weights: Floats, classes: int) -> Floats:
    """Return the total weight of each class's objects, with shape (classes, LANES)."""
    totals = np.zeros((classes, LANES))
    for row in range(len(group)):
        for lane in range(LANES):
            totals[label[row], lane] += weights[group[row], lane]
    return totals


@kernel
def _add_weighted_areas(
    matches: Matches, group: Ints, size: int, thresholds: Ints, weights: Floats, areas: Floats
) -> None:
    """Add each hit's weight times its interpolated precision to `areas`, for every threshold.

    Dividing by the class's weighted object count and by the number of thresholds then gives AP.
    `group` has an entry per prediction row, `weights` has the shape (groups, LANES), and `areas`
    has the shape (classes, LANES). `Matches` explains the ranked and the matched list.

    `rank` is a match's position in the ranked list, and `ranked_sizes` has a bit per size range. An
    excused match is one that COCO ignores. `ONE` is 1 as a uint64, to suit the 64-bit masks.
    """
    for label in range(len(areas)):
        start = matches.class_start[label]
        count = matches.matched_count[label]

        # A prediction that matched nothing is a false alarm at every threshold. Sum the weight of
        # those that outrank each match once, so that the loops below visit only the matches.
        match_group = np.empty(count, np.int32)
        is_in_range = np.empty(count, np.bool_)
        unmatched_before = np.empty((count, LANES), np.float32)
        unmatched = np.zeros(LANES)
        position = start
        for match in range(count):
            while position < start + matches.rank[start + match]:
                if matches.ranked_sizes[position] >> size & 1:
                    weight = weights[group[matches.ranked[position]]]
                    for lane in range(LANES):
                        unmatched[lane] += weight[lane]
                position += 1
            match_group[match] = group[matches.ranked[position]]
            is_in_range[match] = matches.ranked_sizes[position] >> size & 1
            for lane in range(LANES):
                unmatched_before[match, lane] = unmatched[lane]
            position += 1

        precision = np.empty((count, LANES), np.float32)
        for threshold in thresholds:
            bit = bit_of(size, threshold)
            # Walk down the ranking, and record the weighted precision at each hit.
            hits = np.zeros(LANES, np.float32)
            false_alarms = np.zeros(LANES, np.float32)
            for match in range(count):
                weight = weights[match_group[match]]
                if matches.hit[start + match] >> bit & ONE:
                    for lane in range(LANES):
                        hits[lane] += weight[lane]
                        total = hits[lane] + false_alarms[lane] + unmatched_before[match, lane]
                        precision[match, lane] = hits[lane] / total
                elif is_in_range[match] and not matches.excused[start + match] >> bit & ONE:
                    for lane in range(LANES):
                        false_alarms[lane] += weight[lane]

            # Walk back up. The interpolated precision is the best at this hit or any later one.
            best = np.zeros(LANES, np.float32)
            area = np.zeros(LANES, np.float32)
            for match in range(count - 1, -1, -1):
                if matches.hit[start + match] >> bit & ONE:
                    weight = weights[match_group[match]]
                    for lane in range(LANES):
                        best[lane] = max(best[lane], precision[match, lane])
                        area[lane] += best[lane] * weight[lane]
            for lane in range(LANES):
                areas[label, lane] += area[lane]
