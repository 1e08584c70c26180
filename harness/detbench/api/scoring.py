"""`evaluate` and `inspect`"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from detbench.api.arguments import ClassRules, PathLike, Texts, class_map, texts
from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.datasets.loading import load_dataset
from detbench.datasets.predictions import load_predictions
from detbench.metrics import evaluation
from detbench.similarity.groups import grouped

if TYPE_CHECKING:
    from detbench.analysis.inspection import Inspection


def evaluate(
    dataset: Dataset | PathLike,
    predictions: Predictions | Any,
    *,
    protocol: str = "coco",
    iou_thresholds: Sequence[float] | None = None,
    max_detections: int | None = None,
    masks: bool = False,
    split: str | None = None,
    images: PathLike | None = None,
    classes: Texts = None,
    map: ClassRules = None,
    group: str | None = None,
) -> evaluation.Evaluation:
    """Score predictions against labels. Equal scores rank by image id, then by their order.

    Args:
        dataset: A `Dataset`, or what `load_dataset` takes.
        predictions: `Predictions`, or what `load_predictions` takes.
        protocol: `coco`, `voc07` or `voc12`.
        iou_thresholds: Up to 16, in place of the protocol's.
        max_detections: The cap per image and class. Default: for COCO 100, or more if the labels
            have more objects than that; for VOC none.
        masks: Score masks in place of boxes.
        split: Like `images`, `classes` and `map`, as in `run`; for a `dataset` that is a path.
        images: The folder of images, if it is not found.
        classes: Score only these.
        map: Lets one class stand for several.
        group: Which images the intervals resample together, as in `run`.

    Returns:
        An `Evaluation`, with `metrics` as fractions, `intervals` and `per_class`.

    Example:
        >>> result = detbench.evaluate("labels.json", "found.json")
        >>> result.metrics["AP"], result.intervals["AP"].low, result.intervals["AP"].high
    """
    if not isinstance(dataset, Dataset):
        dataset = load_dataset(
            dataset,
            split=split,
            images=images,
            classes=texts(classes),
            class_map=class_map(map),
            photos=False,
        )
    elif split or images or classes or map:
        raise DetbenchError("This dataset is loaded already: give its settings to load_dataset")
    if group:
        dataset = grouped(dataset, group)
    if not isinstance(predictions, Predictions):
        predictions = load_predictions(predictions, dataset)
    return evaluation.evaluate(
        dataset,
        predictions,
        protocol=protocol,
        iou_thresholds=iou_thresholds,
        max_detections=max_detections,
        masks=masks,
    )


def inspect(
    dataset: Dataset | PathLike,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    max_detections: int = 100,
    group: str | None = None,
) -> Inspection:
    """Count a dataset's objects, and list what looks wrong; given a path, copies in training too.

    Args:
        dataset: A `Dataset`, or what `load_dataset` takes.
        split: Default: `val`, else `test`, else the only one.
        images: The folder of images, if it is not found.
        max_detections: Images with more objects of one class than this are listed.
        group: Which images belong together, as in `run`.

    Example:
        >>> detbench.inspect("data.yaml").findings["duplicate boxes"]
    """
    from detbench.analysis.inspection import inspect_dataset
    from detbench.render.terminal import log
    from detbench.similarity.leaks import find_leaks

    if isinstance(dataset, Dataset):
        return inspect_dataset(grouped(dataset, group), max_detections, {})
    loaded = load_dataset(dataset, split=split, images=images)
    return inspect_dataset(grouped(loaded, group), max_detections, find_leaks(dataset, loaded, log))
