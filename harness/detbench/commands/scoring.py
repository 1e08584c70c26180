"""`load_dataset`, `evaluate` and `inspect`"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from detbench.commands import arguments
from detbench.commands.arguments import ClassRules, PathLike, Texts, paths, texts
from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.data.loading import Source
from detbench.data.predictions.sources import load_predictions
from detbench.data.similarity.groups import grouped
from detbench.data.slicing import sliced
from detbench.metrics import evaluation
from detbench.metrics.misreading import VERY_LOW, require_right_reading

if TYPE_CHECKING:
    from detbench.data.labels import LabelFormat
    from detbench.metrics.inspection import Inspection
    from detbench.runs.run import Rows


def load_dataset(
    source: PathLike,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    limit: int | None = None,
    classes: Texts = None,
    class_map: ClassRules = None,
    photos: bool = True,
    plugins: Texts = None,
) -> Dataset:
    """Read labels in any known format. The result's `format` and `notes` say what was read.

    Args:
        source: A file of labels, a folder that holds them, `coco-val2017` or `sample`.
        split: Default: `val`, else `test`, else the only one.
        images: The folder of images, if it is not found.
        limit: Keep a seeded sample of this many images.
        classes: Score only these.
        class_map: Lets one class stand for several. It applies before `classes`.
        photos: Whether to download a built-in set's images.
        plugins: `.py` files that bring formats.

    Example:
        >>> dataset = detbench.load_dataset("data.yaml", split="test")
        >>> len(dataset), dataset.class_names, dataset.objects.xywh
    """
    return _source(source, plugins).load(
        split=split,
        images=images,
        limit=limit,
        classes=texts(classes),
        class_map=arguments.class_map(class_map),
        download=photos,
    )


def _source(place: PathLike, plugins: Texts) -> Source:
    def formats() -> list[LabelFormat]:
        from detbench.models.registry import Registry

        return Registry(paths(plugins)).label_formats()

    return Source(place, formats)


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
    read_as: Texts = None,
    subset: bool = False,
    by: Texts = None,
    metadata: PathLike | None = None,
    plugin: Texts = None,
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
        read_as: Words that settle what the predictions' numbers mean, such as `from-1`.
        subset: Leave out the predictions on images that the labels lack.
        by: Like `metadata`, as in `run`: what `slices` gives for the result.
        metadata: A CSV file with a line per image.
        plugin: `.py` files that bring label formats.

    Returns:
        An `Evaluation`, with `metrics` as fractions, `intervals` and `per_class`.

    Raises:
        DetbenchError: Also if AP is very low and another ordinary reading scores far better.

    Example:
        >>> result = detbench.evaluate("labels.json", "found.json")
        >>> result.metrics["AP"], result.intervals["AP"].low, result.intervals["AP"].high
    """
    if not isinstance(dataset, Dataset):
        dataset = load_dataset(
            dataset,
            split=split,
            images=images,
            classes=classes,
            class_map=map,
            photos=False,
            plugins=plugin,
        )
    elif split or images or classes or map:
        raise DetbenchError("This dataset is loaded already: give its settings to load_dataset")
    dataset = sliced(dataset, texts(by), metadata)
    if group:
        dataset = grouped(dataset, group)
    if not isinstance(predictions, Predictions):
        predictions = load_predictions(predictions, dataset, read_as=texts(read_as), subset=subset)
    result = evaluation.evaluate(
        dataset,
        predictions,
        protocol=protocol,
        iou_thresholds=iou_thresholds,
        max_detections=max_detections,
        masks=masks,
    )
    if (result.metrics.get("AP50") or 0) < VERY_LOW:
        require_right_reading(result.predictions)
    return result


def inspect(
    dataset: Dataset | PathLike,
    *,
    run: Rows | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    max_detections: int = 100,
    group: str | None = None,
    plugin: Texts = None,
) -> Inspection:
    """Count a dataset's objects, and list what looks wrong; given a path, copies in training too.

    Args:
        dataset: A `Dataset`, or what `load_dataset` takes.
        run: A run on these images. Its detectors then rank `suspect_labels`.
        split: Default: the run's; else `val`, else `test`, else the only one.
        images: The folder of images, if it is not found.
        max_detections: Images with more objects of one class than this are listed.
        group: Which images belong together, as in `run`.
        plugin: `.py` files that bring label formats.

    Example:
        >>> detbench.inspect("data.yaml").findings["duplicate boxes"]
    """
    from detbench.data.similarity.leaks import find_leaks
    from detbench.metrics.inspection import inspect_dataset
    from detbench.reports.terminal import log

    rows = []
    if run is not None:  # which needs pandas, unlike the rest
        from detbench.decide.label_review import suspects_in
        from detbench.runs.run import select_rows

        rows = select_rows(run)
    if isinstance(dataset, Dataset):
        loaded, leaks = dataset, {}
    else:
        source = _source(dataset, plugin)
        loaded = source.load(
            split=split or (rows[0].manifest.config.split if rows else None), images=images
        )
        leaks = find_leaks(source, loaded, log)
    suspects = suspects_in(loaded, rows) if rows else None
    return inspect_dataset(grouped(loaded, group), max_detections, leaks, suspects)
