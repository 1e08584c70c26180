"""Tell predictions that are misread from those that are merely poor."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from detbench.core.boxes import LAYOUTS, to_xywh, xywh_to_xyxy
from detbench.core.dataset import Dataset, Grouping, Predictions
from detbench.core.errors import DetbenchError
from detbench.datasets.classes import match_classes
from detbench.datasets.image_files import image_sizes
from detbench.metrics.evaluation import evaluate

VERY_LOW = 0.25  # AP50
TIMES_BETTER, LEAST_GAIN, OBVIOUS_GAIN = 3.0, 0.05, 0.5
SAMPLE_IMAGES, FEWEST_OBJECTS = 150, 5


class Better(NamedTuple):
    """A reading that scores far better than the one that was used."""

    text: str
    before: float
    after: float

    def __str__(self) -> str:
        change = f"from {100 * self.before:.0f} to {100 * self.after:.0f}"
        return f"{self.text} The other reading takes AP50 {change}."


def better_reading(
    as_given: Predictions, others: Iterable[tuple[str, Predictions]], times: float = TIMES_BETTER
) -> Better | None:
    """The best of the others, if it scores `times` as well, and by more than chance."""
    dataset = replace(as_given.dataset, grouping=Grouping.independent(len(as_given.dataset)))
    if dataset.objects.required.sum() < FEWEST_OBJECTS:
        return None
    given = evaluate(dataset, as_given, iou_thresholds=[0.5])
    text, best = "", given
    before = after = given.metrics["AP"] or 0.0
    if times * before > 1:
        return None
    for other_text, other in others:
        scored = evaluate(dataset, other, iou_thresholds=[0.5])
        if (ap := scored.metrics["AP"] or 0.0) > after + LEAST_GAIN / 5:  # a tie goes to the first
            text, best, after = other_text, scored, ap
    if after < max(times * before, before + LEAST_GAIN):
        return None
    least_gain = (best.resampled() - given.resampled()).interval().low
    if after - before < OBVIOUS_GAIN and not least_gain > (times - 1) * before:
        return None
    return Better(text, before, after)


def require_right_reading(predictions: Predictions) -> None:
    """Stop if the predictions' numbers clearly mean something else than they were taken to."""
    if predictions.other_readings is None or not len(predictions):
        return
    sample = sample_for(predictions)
    if better := better_reading(predictions.within(sample), predictions.other_readings(sample)):
        raise DetbenchError(str(better))


def sample_for(predictions: Predictions) -> Dataset:
    """Enough of the images that have predictions to tell readings apart."""
    order = predictions.dataset.seeded_order()
    return predictions.dataset.select(order[np.isin(order, predictions.image)][:SAMPLE_IMAGES])


def detector_readings(
    found: Predictions, class_names: Sequence[str], sample: Dataset
) -> Iterator[tuple[str, Predictions]]:
    """What else a detector's boxes could mean. The labels of `found` are the detector's own."""
    found = found.within(sample)
    shifts = {
        "Its labels seem off by one, too high.": ["", *class_names[:-1]],
        "Its labels seem off by one, too low.": [*class_names[1:], ""],
    }
    for text, names in shifts.items():
        yield text, found.renumbered(labels=match_classes(names, sample))
    found = found.renumbered(labels=match_classes(class_names, sample))
    raw = xywh_to_xyxy(found.xywh)
    units: dict[str, Any] = {"": 1}
    if np.abs(raw).max(initial=0) < 2:
        units[", in fractions of the image"] = np.tile(image_sizes(sample, found.image), 2)
    for (layout, meaning), (unit, scale) in product(LAYOUTS.items(), units.items()):
        xywh = to_xywh(raw, layout) * scale
        yield f"Its boxes seem to be {meaning}{unit}.", replace(found, xywh=xywh)
