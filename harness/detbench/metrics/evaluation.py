"""Score predictions against a dataset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import in_threads, usable_cores
from detbench.core.dataset import Dataset, Predictions
from detbench.metrics.curves import RECALL_DEPTHS, Curves, score_classes
from detbench.metrics.matching import BOX_OVERLAPS, Matches, prepare
from detbench.metrics.protocols import PROTOCOLS, SIZE_NAMES, Protocol, choose_protocol

if TYPE_CHECKING:
    import pandas as pd

FALSE_ALARM, IGNORED = -1, -2
WORTH_A_THREAD = 10_000  # predictions


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The metrics, and the matches that further analysis reads."""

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
        defined = {name: values[~np.isnan(values)] for name, values in self.by_class.items()}
        return {name: float(each.mean()) if len(each) else None for name, each in defined.items()}

    @cached_property
    def by_class(self) -> dict[str, Floats]:
        """Each metric with one value per class; NaN where undefined."""
        protocol, ap, recall = self.protocol, self.curves.ap, self.curves.recall.mean(2)
        undefined = np.full(len(ap), np.nan)
        at = {f"AP{100 * iou:.4g}": ap[:, 0, i] for i, iou in enumerate(protocol.thresholds)}
        if protocol.devkit:
            return at if len(at) == 1 else {"AP": ap[:, 0].mean(1), **at}
        if protocol.thresholds == PROTOCOLS["coco"].thresholds:
            at = {name: at[name] for name in ("AP50", "AP75")}
        columns = {"AP": ap[:, 0].mean(1), "AP50": undefined, "AP75": undefined, **at}
        columns |= {f"AP{SIZE_NAMES[size]}": ap[:, size].mean(1) for size in (1, 2, 3)}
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
        notes = list(self.predictions.notes)
        cap = self.protocol.max_detections
        if cut := len(self.predictions) - int(self.matches.ranked_count.sum()):
            note = f"The cap of {cap} per photo and class cut off {cut:,} predictions."
            if (densest := int(self.dataset.objects_per_cell()[2].max(initial=0))) > cap:
                note += f" One photo has {densest} objects of a class: raise --max-detections."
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
            own = slice(start, start + matched)
            rows, hit = matches.ranked[start + matches.rank[own]], matches.hit[own] & 1 != 0
            partner[rows[hit]] = matches.partner[own][hit]
            partner[rows[matches.excused[own] & 1 != 0]] = IGNORED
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

    `max_detections` caps each photo and class: 100 for COCO and no cap for VOC by default. Equal
    scores rank by ascending image id and then by their order in the predictions.
    """
    chosen = choose_protocol(protocol, iou_thresholds, max_detections)
    predictions = predictions.within(dataset)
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


def share_classes(work: Ints) -> list[Ints]:
    """Split the classes into batches of similar work, the heaviest first."""
    labels = np.argsort(-work, kind="stable")
    batches = int(min(4 * usable_cores(), work.sum() // WORTH_A_THREAD))
    if batches < 2:
        return [labels]
    load = np.cumsum(work[labels] + 200)  # even an empty class has curves to fill
    cuts = np.searchsorted(load, load[-1] * np.arange(1, batches) / batches) + 1
    return [batch for batch in np.split(labels, cuts) if len(batch)]
