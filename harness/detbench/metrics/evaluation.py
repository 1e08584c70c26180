"""Score predictions against a dataset."""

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
from detbench.metrics.curves import RECALL_DEPTHS, Curves, score_classes
from detbench.metrics.matching import BOX_OVERLAPS, Matches, prepare
from detbench.metrics.protocols import (
    COCO_CAP,
    PROTOCOLS,
    SIZE_NAMES,
    Protocol,
    cap_for,
    choose_protocol,
)

if TYPE_CHECKING:
    import pandas as pd

FALSE_ALARM, IGNORED = -1, -2
WORTH_A_THREAD = 10_000  # predictions


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Tabular):
    """The metrics of some predictions, and the matches that further analysis reads.

    All figures are fractions from 0 to 1.

    Example:
        >>> result = detbench.evaluate("labels.json", "found.json")
        >>> result.metrics["AP"], result.intervals["AP"].low, result.per_class
    """

    predictions: Predictions
    protocol: Protocol
    masks: bool
    matches: Matches
    curves: Curves

    def __repr__(self) -> str:
        return f"<Evaluation {self.metrics}>"

    @property
    def dataset(self) -> Dataset:
        return self.predictions.dataset

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """Fractions, averaged over the classes that have objects; `None` where undefined."""
        known = {name: values[~np.isnan(values)] for name, values in self.by_class.items()}
        return {
            name: float(values.mean()) if len(values) else None for name, values in known.items()
        }

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """Each AP metric with its 95% interval over groups of images."""
        return {metric: self.resampled(metric).ap_interval() for metric in self._ap_metrics}

    @property
    def grouping(self) -> Grouping:
        """The groups of images that the intervals resample."""
        return grouping_of(self.dataset)

    @property
    def headline(self) -> str:
        """The protocol's main metric: `AP`, or `AP50` for VOC."""
        return next(iter(self.by_class))

    def resampled(self, metric: str = "", resamples: int = RESAMPLES) -> Resampled:
        """An AP metric, by default the headline, in each resample. Subtract two to pair them."""
        metric = metric or self.headline
        if metric not in self._ap_metrics:
            raise DetbenchError(f"{metric} has no interval; {', '.join(self._ap_metrics)} have")
        size, thresholds = self._ap_metrics[metric]
        ap = self.by_class[metric]
        groups = self.grouping.groups
        return resample(self.predictions, self.matches, groups, ap, size, thresholds, resamples)

    @cached_property
    def _ap_metrics(self) -> dict[str, tuple[int, range]]:
        """The size range and the IoU thresholds that each AP metric averages over."""
        protocol = self.protocol
        every = range(len(protocol.thresholds))
        single = {f"AP{100 * protocol.thresholds[i]:.4g}": (0, range(i, i + 1)) for i in every}
        if protocol.devkit:
            return single if len(single) == 1 else {"AP": (0, every), **single}
        if protocol.thresholds == PROTOCOLS["coco"].thresholds:
            single = {name: single[name] for name in ("AP50", "AP75")}
        by_size = {f"AP{SIZE_NAMES[size]}": (size, every) for size in (1, 2, 3)}
        return {"AP": (0, every), **single, **by_size}

    @cached_property
    def by_class(self) -> dict[str, Floats]:
        """Each metric with one value per class; NaN where undefined."""
        protocol, ap, recall = self.protocol, self.curves.ap, self.curves.recall.mean(2)
        undefined = np.full(len(ap), np.nan)
        columns = {
            metric: ap[:, size, thresholds.start : thresholds.stop].mean(1)
            for metric, (size, thresholds) in self._ap_metrics.items()
        }
        if protocol.devkit:
            return columns
        columns = {"AP": undefined, "AP50": undefined, "AP75": undefined} | columns
        for i, depth in enumerate(RECALL_DEPTHS):
            columns[f"AR{depth}"] = (
                recall[:, 0, i] if depth <= protocol.max_detections else undefined
            )
        columns[f"AR{protocol.max_detections}"] = recall[:, 0, -1]
        return columns | {f"AR{SIZE_NAMES[size]}": recall[:, size, -1] for size in (1, 2, 3)}

    @property
    def per_class(self) -> pd.DataFrame:
        """One row per class, with its number of objects and every metric."""
        import pandas as pd

        counts = {"class": self.dataset.class_names, "objects": self.matches.objects[:, 0]}
        return pd.DataFrame({**counts, **self.by_class})

    @property
    def table(self) -> pd.DataFrame:
        """A line for all classes together, and one for each class that has objects."""
        import pandas as pd

        classes = self.per_class.query("objects > 0")
        together = {"class": "all", "objects": classes["objects"].sum(), **self.metrics}
        table = pd.DataFrame([together, *classes.to_dict("records")])
        _, low, high = self.resampled().ap_interval()
        table.loc[0, [f"{self.headline}_low", f"{self.headline}_high"]] = low, high
        return table

    @property
    def precision(self) -> Floats:
        """(thresholds, recall points, classes, sizes) at the cap, in pycocotools' axis order."""
        return self.curves.precision.transpose(2, 3, 0, 1)

    @property
    def recall(self) -> Floats:
        """(thresholds, classes, sizes, 3): with 1, 10 and the cap's number of detections."""
        return self.curves.recall.transpose(2, 0, 1, 3)

    @property
    def notes(self) -> list[str]:
        """What a reader of these metrics should know."""
        notes = [*self.dataset.notes, *self.predictions.notes]
        cap = self.protocol.max_detections
        if cut := len(self.predictions) - int(self.matches.ranked_count.sum()):
            note = f"The cap of {cap} per image and class cut off {cut:,} predictions."
            if (densest := int(self.dataset.class_counts()[2].max(initial=0))) > cap:
                note += f" One image has {densest} objects of a class: raise --max-detections."
            notes.append(note)
        return notes

    @cached_property
    def partners(self) -> Ints:
        """Per prediction, at the lowest IoU: the object it hit, `FALSE_ALARM` or `IGNORED`."""
        matches = self.matches
        partner = np.full(len(self.predictions), IGNORED, np.int32)
        for start, ranked, matched in zip(
            matches.class_start, matches.ranked_count, matches.matched_count, strict=False
        ):
            partner[matches.ranked[start : start + ranked]] = FALSE_ALARM
            span = slice(start, start + matched)
            rows, hit = matches.ranked[start + matches.rank[span]], matches.hit[span] & 1 != 0
            partner[rows[hit]] = matches.partner[span][hit]
            partner[rows[matches.excused[span] & 1 != 0]] = IGNORED
        return partner


def evaluate(
    dataset: Dataset,
    predictions: Predictions,
    *,
    protocol: str = "coco",
    iou_thresholds: Sequence[float] | None = None,
    max_detections: int | None = None,
    masks: bool = False,
) -> Evaluation:
    """Score predictions under `coco`, `voc07` or `voc12`.

    `max_detections` caps each image and class: by default, `usual_cap` for COCO and none for VOC.
    Equal scores rank by ascending image id and then by their order in the predictions.
    """
    if max_detections is None and protocol == "coco":
        max_detections = usual_cap(dataset)
    chosen = choose_protocol(protocol, iou_thresholds, max_detections)
    if chosen.devkit and (marked := dataset.objects.difficult_in_voc) is not None:
        dataset = replace(dataset, objects=replace(dataset.objects, difficult=marked))
    predictions = predictions.within(dataset)
    if dataset.federated:
        predictions = predictions.take(dataset.checks(predictions))
    truth, found, rules, matches = prepare(dataset, predictions, chosen)
    overlaps = BOX_OVERLAPS
    if masks:
        from detbench.metrics.masks import mask_overlaps

        overlaps = mask_overlaps(predictions, truth, found)
    grid = np.array(chosen.recall_grid)
    shape = (len(dataset.class_names), len(SIZE_NAMES), len(chosen.thresholds))
    curves = Curves(np.empty((*shape, len(grid))), np.empty(shape), np.empty((*shape, 3)))

    def score(labels: Ints) -> None:
        score_classes(
            labels, truth, found, overlaps, rules, matches, grid, chosen.all_points, curves
        )

    in_threads(score, share_classes(np.diff(found.class_start)))
    return Evaluation(predictions, chosen, masks, matches, curves)


def defined(metrics: Mapping[str, float | None]) -> dict[str, float]:
    """Metrics with NaN for those that are undefined."""
    return {name: np.nan if value is None else value for name, value in metrics.items()}


def usual_cap(dataset: Dataset) -> int:
    """The cap per image and class that these labels need: COCO's, unless they are dense."""
    if np.bincount(dataset.objects.image).max(initial=0) <= COCO_CAP:
        return COCO_CAP
    return cap_for(int(dataset.class_counts()[2].max()))


def share_classes(work: Ints) -> list[Ints]:
    """Split the classes into batches of similar work, the heaviest first."""
    labels = np.argsort(-work, kind="stable")
    batches = int(min(4 * usable_cores(), work.sum() // WORTH_A_THREAD))
    if batches < 2:
        return [labels]
    load = np.cumsum(work[labels] + 200)  # even an empty class has curves to fill
    cuts = np.searchsorted(load, load[-1] * np.arange(1, batches) / batches) + 1
    return [batch for batch in np.split(labels, cuts) if len(batch)]
