"""`detbench evaluate`: score a file of predictions against a dataset's labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import detbench
from detbench.commands import flags
from detbench.commands.arguments import ClassRules, PathLike, Texts, numbers, texts
from detbench.commands.exit_codes import FAILED
from detbench.commands.functions.load_dataset import load_dataset
from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.data.predictions.sources import load_predictions
from detbench.data.similarity.groups import grouped
from detbench.data.slicing import sliced
from detbench.metrics import evaluation
from detbench.metrics.misreading import SUSPECT_BELOW_AP50, require_right_reading
from detbench.reports.evaluations import evaluation_blocks, evaluation_json
from detbench.reports.terminal import show_blocks, show_json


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
        split: As in `run`. Like `images`, `classes` and `map`, it needs `dataset` to be a path.
        images: The folder of images, if it is not found.
        classes: Score only these classes.
        map: Lets one class stand for several.
        group: Which images the intervals resample together, as in `run`.
        read_as: Words that settle what the predictions' numbers mean, such as `from-1`.
        subset: Leave out the predictions on images that the labels lack.
        by: Fields to slice by, as in `run`. Pass the result to `slices` to score them.
        metadata: A CSV file with a line per image.
        plugin: `.py` files that bring label formats.

    Returns:
        An `Evaluation`, with `metrics` as fractions, `intervals` and `per_class`.

    Raises:
        DetbenchError: For bad input. That includes predictions whose AP is very low, but far
            higher under another common box format or class numbering.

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
    if (result.metrics.get("AP50") or 0) < SUSPECT_BELOW_AP50:
        require_right_reading(result.predictions)
    return result


def evaluate_command(
    data: flags.Data,
    predictions: Annotated[
        Path, Argument(help="COCO results JSON, a folder of txt files, CSV or Parquet.")
    ],
    protocol: Annotated[str, Option(help="coco, voc07 or voc12.")] = "coco",
    max_detections: flags.MaxDetections = None,
    iou: Annotated[flags.Strings, flags.comma_list("T", "IoU thresholds.")] = None,
    masks: Annotated[bool, Option("--masks", help="Score masks in place of boxes.")] = False,
    split: flags.Split = None,
    images: flags.Images = None,
    classes: flags.Classes = None,
    map: flags.ClassMap = None,
    group: flags.Group = None,
    read_as: flags.ReadAs = None,
    subset: flags.Subset = False,
    by: flags.By = None,
    metadata: flags.Metadata = None,
    plugin: flags.Plugins = None,
    per_class: Annotated[bool, Option("--per-class", help="Also show each class.")] = False,
    cross_check: Annotated[
        bool, Option("--cross-check", help="Score with pycocotools too; exit 1 on a gap.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Score a predictions file against a dataset."""
    keywords = locals() | {"iou_thresholds": numbers(iou, float, "iou") or None}
    result = flags.forward(evaluate, keywords, data, predictions)
    # The package imports these two on first use. Both are slow to import, and seldom needed.
    check = detbench.cross_check(result) if cross_check else None
    slices = detbench.slices(result) if result.dataset.slices else None
    if as_json:
        summary = evaluation_json(result, check)
        if slices:
            summary["slices"] = slices.table.drop(columns="row").to_dict("records")
        show_json(summary)
    else:
        blocks = evaluation_blocks(result, per_class, check)
        if slices:
            from detbench.reports.slices import slice_blocks

            blocks += slice_blocks(slices)
        show_blocks(blocks)
    if check and not check.agrees:
        raise Exit(FAILED)
