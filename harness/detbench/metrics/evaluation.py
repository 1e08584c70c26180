"""Score predictions against a dataset: `evaluate`, and the `Evaluation` that it returns.

The *cap* is the maximum number of detections that are scored for each image and class. A *hit* is a
true positive, and a *false alarm* is a false positive.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.dataset import Dataset, Grouping, Predictions
from detbench.core.errors import DetbenchError
from detbench.core.interval import Interval
from detbench.core.tables import Tabular
from detbench.core.threads import in_threads, usable_cores
from detbench.data.similarity.groups import grouping_of
from detbench.metrics.bootstrap import RESAMPLES, Resampled, resample
from detbench.metrics.curves import RECALL_DETECTIONS, Curves, score_classes
from detbench.metrics.matching import NO_MASK_OVERLAPS, Matches, prepare_matching
from detbench.metrics.protocols import (
    COCO_CAP,
    PROTOCOLS,
    SIZE_SUFFIXES,
    Protocol,
    cap_for,
    choose_protocol,
)

if TYPE_CHECKING:
    import pandas as pd

# What `Evaluation.partners` holds for a prediction that hit no object.
FALSE_ALARM = -1
IGNORED = -2

# Set by judgement: less work than this is not worth a thread.
PREDICTIONS_PER_BATCH = 10_000
# Set by judgement: even a class without predictions has curves to fill.
CLASS_OVERHEAD_PREDICTIONS = 200


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Tabular):
    """The metrics of some predictions, and the matches that further analysis reads.

    All metrics are fractions from 0 to 1.

    Example:
        >>> result = detbench.evaluate("labels.json", "found.json")
        >>> result.metrics["AP"], result.intervals["AP"].low, result.per_class
    """

    predictions: Predictions
    protocol: Protocol
    masks: bool
    """Whether segmentation masks were scored in place of boxes."""
    matches: Matches
    curves: Curves

    def __repr__(self) -> str:
        return f"<Evaluation {self.metrics}>"

    @property
    def dataset(self) -> Dataset:
        """The labels that the predictions were scored against."""
        return self.predictions.dataset

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """Each metric's mean over the classes that have objects, or `None` if no class has."""
        known = {name: values[~np.isnan(values)] for name, values in self.by_class.items()}
        return {
            name: float(values.mean()) if len(values) else None for name, values in known.items()
        }

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """Each AP metric with its 95% bootstrap interval."""
        return {metric: self.resampled(metric).ap_interval() for metric in self._ap_metrics}

    @property
    def grouping(self) -> Grouping:
        """The groups of related images, such as one video's frames, that are resampled together."""
        return grouping_of(self.dataset)

    @property
    def headline(self) -> str:
        """The name of the protocol's main metric: `AP`, or `AP50` for VOC."""
        return next(iter(self.by_class))

    def resampled(self, metric: str = "", resamples: int = RESAMPLES) -> Resampled:
        """Bootstrap an AP metric, which by default is the headline.

        Subtracting the results of two evaluations on the same images gives a paired difference.
        """
        metric = metric or self.headline
        if metric not in self._ap_metrics:
            raise DetbenchError(
                f"{metric} has no interval. Choose from {', '.join(self._ap_metrics)}."
            )
        size, thresholds = self._ap_metrics[metric]
        ap = self.by_class[metric]
        groups = self.grouping.groups
        return resample(self.predictions, self.matches, groups, ap, size, thresholds, resamples)

    @cached_property
    def _ap_metrics(self) -> dict[str, tuple[int, range]]:
        """For each AP metric, its size range and the positions of its IoU thresholds."""
        ious = self.protocol.thresholds
        every = range(len(ious))
        at_one_iou = {f"AP{100 * ious[i]:.4g}": (0, range(i, i + 1)) for i in every}
        if self.protocol.devkit:
            return at_one_iou if len(at_one_iou) == 1 else {"AP": (0, every), **at_one_iou}
        if ious == PROTOCOLS["coco"].thresholds:
            at_one_iou = {name: at_one_iou[name] for name in ("AP50", "AP75")}
        by_size = {f"AP{SIZE_SUFFIXES[size]}": (size, every) for size in (1, 2, 3)}
        return {"AP": (0, every), **at_one_iou, **by_size}

    @cached_property
    def by_class(self) -> dict[str, Floats]:
        """Each metric as an array with one value per class, which is NaN where it is undefined."""
        ap = self.curves.ap
        columns = {
            metric: ap[:, size, thresholds.start : thresholds.stop].mean(1)
            for metric, (size, thresholds) in self._ap_metrics.items()
        }
        if self.protocol.devkit:
            return columns

        # COCO's usual names are always present, even if the user's thresholds or cap omit them.
        undefined = np.full(len(ap), np.nan)
        columns = dict.fromkeys(("AP", "AP50", "AP75"), undefined) | columns
        recall = self.curves.recall.mean(2)
        cap = self.protocol.max_detections
        for i, detections in enumerate(RECALL_DETECTIONS):
            columns[f"AR{detections}"] = recall[:, 0, i] if detections <= cap else undefined
        columns[f"AR{cap}"] = recall[:, 0, -1]
        return columns | {f"AR{SIZE_SUFFIXES[size]}": recall[:, size, -1] for size in (1, 2, 3)}

    @property
    def per_class(self) -> pd.DataFrame:
        """A table with a row for each class, which has its number of objects and every metric."""
        import pandas as pd

        counts = {"class": self.dataset.class_names, "objects": self.matches.objects[:, 0]}
        return pd.DataFrame({**counts, **self.by_class})

    @property
    def table(self) -> pd.DataFrame:
        """A table with a row for all classes together, then one for each class that has objects."""
        import pandas as pd

        classes = self.per_class.query("objects > 0")
        together = {"class": "all", "objects": classes["objects"].sum(), **self.metrics}
        table = pd.DataFrame([together, *classes.to_dict("records")])
        _, low, high = self.resampled().ap_interval()
        table.loc[0, [f"{self.headline}_low", f"{self.headline}_high"]] = low, high
        return table

    @property
    def precision(self) -> Floats:
        """pycocotools' precision at the cap, shaped (thresholds, recall points, classes, sizes)."""
        return self.curves.precision.transpose(2, 3, 0, 1)

    @property
    def recall(self) -> Floats:
        """The recall at 1, 10 and the cap's detections, shaped (thresholds, classes, sizes, 3)."""
        return self.curves.recall.transpose(2, 0, 1, 3)

    @property
    def notes(self) -> list[str]:
        """Warnings about the labels, the predictions and the cap, to be shown with the metrics."""
        notes = [*self.dataset.notes, *self.predictions.notes]
        cap = self.protocol.max_detections
        if cut_off := len(self.predictions) - int(self.matches.ranked_count.sum()):
            note = f"The cap of {cap} per image and class cut off {cut_off:,} predictions."
            if (most := _most_objects_of_a_class(self.dataset)) > cap:
                note += f" One image has {most} objects of a class: raise --max-detections."
            notes.append(note)
        return notes

    @cached_property
    def partners(self) -> Ints:
        """For each prediction, the row of the object that it hit at the lowest IoU threshold.

        A prediction that hit none has `FALSE_ALARM`. It has `IGNORED` instead if it is beyond the
        cap, or matched a crowd or a difficult object.
        """
        matches = self.matches
        partners = np.full(len(self.predictions), IGNORED, np.int32)
        for start, ranked_count, matched_count in zip(
            matches.class_start, matches.ranked_count, matches.matched_count, strict=False
        ):
            partners[matches.ranked[start : start + ranked_count]] = FALSE_ALARM
            matched = slice(start, start + matched_count)
            rows = matches.ranked[start + matches.rank[matched]]
            # Bit 0 of a mask stands for all sizes at the lowest threshold.
            is_hit = matches.hit[matched] & 1 != 0
            partners[rows[is_hit]] = matches.hit_object[matched][is_hit]
            partners[rows[matches.excused[matched] & 1 != 0]] = IGNORED
        return partners


def evaluate(
    dataset: Dataset,
    predictions: Predictions,
    *,
    protocol: str = "coco",
    iou_thresholds: Sequence[float] | None = None,
    max_detections: int | None = None,
    masks: bool = False,
) -> Evaluation:
    """Match predictions to a dataset's objects, and compute the precision-recall curves.

    Equal scores rank by ascending image id, and then by their order in the predictions.

    Args:
        dataset: The labels. Predictions on other images are left out.
        predictions: The detections to score.
        protocol: `coco`, `voc07` or `voc12`.
        iou_thresholds: Replaces the protocol's own thresholds.
        max_detections: The cap. By default it is `default_max_detections` for COCO, and VOC has
            none.
        masks: Whether to score segmentation masks in place of boxes.
    """
    if max_detections is None and protocol == "coco":
        max_detections = default_max_detections(dataset)
    chosen = choose_protocol(protocol, iou_thresholds, max_detections)
    if chosen.devkit and (difficult := dataset.objects.difficult_in_voc) is not None:
        dataset = replace(dataset, objects=replace(dataset.objects, difficult=difficult))
    predictions = predictions.within(dataset)
    if dataset.federated:  # as in LVIS, a class is scored only on the images checked for it
        predictions = predictions.take(dataset.checks(predictions))

    truth, predicted, rules, matches = prepare_matching(dataset, predictions, chosen)
    overlaps = NO_MASK_OVERLAPS
    if masks:
        from detbench.metrics.masks import mask_overlaps  # imports pycocotools

        overlaps = mask_overlaps(predictions, truth, predicted)
    grid = np.array(chosen.recall_grid)
    shape = (*matches.objects.shape, len(chosen.thresholds))
    curves = Curves(np.empty((*shape, len(grid))), np.empty(shape), np.empty((*shape, 3)))

    def score(labels: Ints) -> None:
        score_classes(
            labels, truth, predicted, overlaps, rules, matches, grid, chosen.all_points, curves
        )

    in_threads(score, _class_batches(np.diff(predicted.class_start)))
    return Evaluation(predictions, chosen, masks, matches, curves)


def defined(metrics: Mapping[str, float | None]) -> dict[str, float]:
    """Return the metrics with NaN in place of `None`."""
    return {name: np.nan if value is None else value for name, value in metrics.items()}


def default_max_detections(dataset: Dataset) -> int:
    """Return the default cap: COCO's 100, or more if an image has more objects of one class."""
    # Counting by image alone is quicker, and settles the question for most datasets.
    if np.bincount(dataset.objects.image).max(initial=0) <= COCO_CAP:
        return COCO_CAP
    return cap_for(_most_objects_of_a_class(dataset))


def _most_objects_of_a_class(dataset: Dataset) -> int:
    """Return the largest number of objects of one class in one image."""
    return int(dataset.class_counts()[2].max(initial=0))


def _class_batches(prediction_counts: Ints) -> list[Ints]:
    """Split the labels into batches of similar work for the threads, the largest classes first."""
    labels = np.argsort(-prediction_counts, kind="stable")
    batches = int(min(4 * usable_cores(), prediction_counts.sum() // PREDICTIONS_PER_BATCH))
    if batches < 2:
        return [labels]
    work = np.cumsum(prediction_counts[labels] + CLASS_OVERHEAD_PREDICTIONS)
    cuts = np.searchsorted(work, work[-1] * np.arange(1, batches) / batches) + 1
    return [batch for batch in np.split(labels, cuts) if len(batch)]
