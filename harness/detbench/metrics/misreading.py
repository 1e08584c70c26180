"""Tell predictions that are misread from those that are merely poor.

A reading is one way to interpret a detector's numbers: a box format, a unit or a class numbering.
Files of predictions, measured rows and the plugin check each list the readings that could apply
to them, and `better_reading` judges all of them by the same standard.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.boxes import LAYOUTS, to_xywh, xywh_to_xyxy, xyxy_to_xywh
from detbench.core.dataset import Dataset, Grouping, Predictions
from detbench.core.errors import DetbenchError
from detbench.data.classes import match_classes
from detbench.data.image_files import image_sizes
from detbench.metrics.evaluation import Evaluation, evaluate

# Set by judgement: predictions with a higher AP50 are not suspected.
SUSPECT_BELOW_AP50 = 0.25
# Set by judgement: a weak detector gained 0.07 from shifted labels that were right.
LEAST_GAIN_AP50 = 0.1
# Set by judgement: a gain that needs no interval, even on a few images.
OBVIOUS_GAIN_AP50 = 0.5
# Set by judgement: short of an obvious gain, strong evidence must double AP50.
TIMES_BETTER = 2
# Set by judgement: a later reading must beat the best so far by this much.
TIE_AP = 0.01
IOU_THRESHOLDS = (0.5, 0.7, 0.9)  # the higher two rank readings that differ by a small offset
# Set by judgement: the readings are compared on this many images.
SAMPLE_IMAGES = 150
# Set by judgement: with fewer objects, no reading is tried.
FEWEST_OBJECTS = 5
LARGEST_FRACTION = 2  # a normalised box may reach somewhat beyond its image
INPUT_SIDES_PX = (300, *range(224, 1281, 32))  # SSD300, and the multiples of the usual stride

BoxReading = Callable[[Floats, Ints], Floats]
"""From a detector's four numbers and each one's image width and height, to xywh in pixels."""


class Misreading(NamedTuple):
    """A reading that scores significantly better than the one that was used."""

    text: str
    """A sentence that describes the better reading."""
    before: float
    """AP50 as the predictions were read."""
    after: float
    """AP50 under the better reading."""
    is_strong: bool
    """Whether the evidence is strong enough to refuse the input. If not, it is only a guess."""

    def __str__(self) -> str:
        change = f"from {100 * self.before:.0f} to {100 * self.after:.0f}"
        return f"{self.text} The other reading takes AP50 {change}."


def better_reading(
    as_given: Predictions, others: Iterable[tuple[str, Predictions]], suspect_below: float = 1.0
) -> Misreading | None:
    """Return the best of the other readings, if it raises AP50 by 10 points and beyond chance.

    The evidence is strong if the gain is 50 points, or if AP50 doubles and even the lower bound of
    the gain's 95% interval is 10 points. Of readings that tie, the first wins.

    Args:
        as_given: The predictions as they were read.
        others: Each other reading of them on the same images, with a sentence that describes it.
        suspect_below: The others are tried only if AP50 is below this.
    """
    if as_given.dataset.objects.required.sum() < FEWEST_OBJECTS:
        return None
    given = _scored(as_given)
    before = given.metrics["AP50"] or 0.0
    if before >= suspect_below:
        return None
    text = ""
    best = given
    for other_text, other in others:
        scored = _scored(other)
        if (scored.metrics["AP"] or 0.0) > (best.metrics["AP"] or 0.0) + TIE_AP:
            text = other_text
            best = scored
    after = best.metrics["AP50"] or 0.0
    if after - before < LEAST_GAIN_AP50 or _is_one_confused_class(given, best):
        return None
    if after - before >= OBVIOUS_GAIN_AP50:
        return Misreading(text, before, after, is_strong=True)
    least_gain = (best.resampled("AP50") - given.resampled("AP50")).interval().low
    is_strong = least_gain > LEAST_GAIN_AP50 and after >= TIMES_BETTER * before
    return Misreading(text, before, after, is_strong) if least_gain > 0 else None


def _scored(predictions: Predictions) -> Evaluation:
    """Evaluate with every image as its own group, which spares the search for similar images."""
    dataset = predictions.dataset
    dataset = replace(dataset, grouping=Grouping.independent(len(dataset)))
    return evaluate(dataset, predictions, iou_thresholds=IOU_THRESHOLDS)


def _is_one_confused_class(given: Evaluation, other: Evaluation) -> bool:
    """Return whether other class numbers help only one of several predicted classes.

    A wrong numbering costs every class. A weak detector may well mistake one class for the next.
    """
    labels = other.predictions.label
    if np.array_equal(labels, given.predictions.label):
        return False
    gains = (other.by_class["AP50"] - given.by_class["AP50"])[np.unique(labels)]
    gains = gains[~np.isnan(gains)]
    return len(gains) > 1 and int((gains >= LEAST_GAIN_AP50).sum()) < 2


def require_right_reading(predictions: Predictions, advice: str = "") -> None:
    """Raise if there is strong evidence for one of the predictions' `other_interpretations`."""
    if predictions.other_interpretations is None or not len(predictions):
        return
    order = predictions.dataset.seeded_order()
    sample = predictions.dataset.select(order[np.isin(order, predictions.image)][:SAMPLE_IMAGES])
    others = predictions.other_interpretations(sample)
    better = better_reading(predictions.within(sample), others, suspect_below=SUSPECT_BELOW_AP50)
    if better and better.is_strong:
        raise DetbenchError(f"{better} {advice}".strip())


def detector_readings(
    found: Predictions, class_names: Sequence[str], sample: Dataset
) -> Iterator[tuple[str, Predictions]]:
    """Yield what else a detector's output could mean. `found` has the detector's own labels."""
    found = found.within(sample)
    shifts = {
        "Its labels seem off by one, too high.": ["", *class_names[:-1]],
        "Its labels seem off by one, too low.": [*class_names[1:], ""],
    }
    for text, names in shifts.items():
        yield text, found.renumbered(labels=match_classes(names, sample))
    found = found.renumbered(labels=match_classes(class_names, sample))
    raw = xywh_to_xyxy(found.xywh)
    sizes = image_sizes(sample, found.image)
    for text, read in box_readings(raw):
        yield text, replace(found, xywh=read(raw, sizes))


def box_readings(raw: Floats) -> Iterator[tuple[str, BoxReading]]:
    """Yield each box format that a detector's numbers could have, with a sentence that names it."""
    units = {"": False}
    if np.abs(raw).max(initial=0) <= LARGEST_FRACTION:
        units[", normalised to 0..1"] = True
    for (unit, is_normalised), (layout, meaning) in product(units.items(), LAYOUTS.items()):
        text = f"Its boxes seem to be {layout} ({meaning}){unit}, not x1, y1, x2, y2 in pixels."
        yield text, partial(_from_layout, layout, is_normalised)


def resize_readings() -> Iterator[tuple[str, BoxReading]]:
    """Yield the ways in which a detector may fail to undo its own resizing."""
    yield "Its boxes seem to be scaled with width and height swapped.", _from_swapped_sides
    for side, fit in product(INPUT_SIDES_PX, ("stretch", "longer", "letterbox", "shorter")):
        text = f"Its boxes seem to be left in the resized image (about {side} px, {fit} fit)."
        yield text, partial(_from_input, side, fit)


def _from_layout(layout: str, is_normalised: bool, raw: Floats, sizes: Ints) -> Floats:
    xywh: Floats = to_xywh(raw, layout)
    return xywh * np.tile(sizes, 2) if is_normalised else xywh


def _from_swapped_sides(raw: Floats, sizes: Ints) -> Floats:
    xywh: Floats = xyxy_to_xywh(raw * np.tile(sizes / sizes[:, ::-1], 2))
    return xywh


def _from_input(side: int, fit: str, raw: Floats, sizes: Ints) -> Floats:
    """Map xyxy boxes from a resized input back to xywh in the image.

    `fit` says what was resized to `side`: both sides, the shorter side, or the longer side, which
    `letterbox` also pads evenly to a square.
    """
    fitted = {"stretch": sizes, "shorter": sizes.min(1, keepdims=True)}
    scale = np.broadcast_to(side / fitted.get(fit, sizes.max(1, keepdims=True)), sizes.shape)
    padding = (side - sizes * scale) / 2 if fit == "letterbox" else np.zeros(sizes.shape)
    xywh: Floats = xyxy_to_xywh((raw - np.tile(padding, 2)) / np.tile(scale, 2))
    return xywh
