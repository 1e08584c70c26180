"""`detbench evaluate` and `detbench inspect`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import detbench
from detbench.commands import options
from detbench.commands.arguments import numbers
from detbench.commands.options import joined
from detbench.reports.terminal import show_blocks, show_json


def evaluate(
    data: options.Data,
    predictions: Annotated[
        Path, Argument(help="COCO results JSON, a folder of txt files, CSV or Parquet.")
    ],
    protocol: Annotated[str, Option(help="coco, voc07 or voc12.")] = "coco",
    max_detections: options.MaxDetections = None,
    iou: Annotated[list[str] | None, Option(metavar="T,...", help="IoU thresholds.")] = None,
    masks: Annotated[bool, Option("--masks", help="Score masks in place of boxes.")] = False,
    split: options.Split = None,
    images: options.Images = None,
    classes: options.Classes = None,
    class_rules: options.ClassRules = None,
    group: options.Group = None,
    read_as: options.ReadAs = None,
    subset: options.Subset = False,
    by: options.By = None,
    metadata: options.Metadata = None,
    plugins: options.Plugins = None,
    per_class: Annotated[bool, Option("--per-class", help="Also show each class.")] = False,
    cross_check: Annotated[
        bool, Option("--cross-check", help="Score with pycocotools too; exit 1 on a gap.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Score a predictions file against a dataset."""
    from detbench.reports.evaluations import evaluation_blocks, evaluation_json

    result = detbench.evaluate(
        data,
        predictions,
        protocol=protocol,
        iou_thresholds=numbers(joined(iou), float, "iou") or None,
        max_detections=max_detections,
        masks=masks,
        split=split,
        images=images,
        classes=joined(classes),
        map=class_rules,
        group=group,
        read_as=joined(read_as),
        subset=subset,
        by=joined(by),
        metadata=metadata,
        plugin=plugins,
    )
    check = detbench.cross_check(result) if cross_check else None
    slices = detbench.slices(result) if result.dataset.slices else None
    if as_json:
        more = {"slices": slices.table.drop(columns="row").to_dict("records")} if slices else {}
        show_json(evaluation_json(result, check) | more)
    else:
        blocks = evaluation_blocks(result, per_class, check)
        if slices:
            from detbench.reports.slices import slice_blocks

            blocks += slice_blocks(slices)
        show_blocks(blocks)
    if check and not check.agrees:
        raise Exit(1)


def inspect(
    data: options.Data,
    run: Annotated[
        str | None, Option("--run", metavar="RUN", help="Rank the labels that its detectors doubt.")
    ] = None,
    split: options.Split = None,
    images: options.Images = None,
    max_detections: Annotated[int, Option(min=1, help="The cap per image and class.")] = 100,
    group: options.Group = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Count a dataset's objects and list what looks wrong."""
    from detbench.reports.evaluations import inspection_blocks

    found = detbench.inspect(
        data,
        run=run,
        split=split,
        images=images,
        max_detections=max_detections,
        group=group,
        plugin=plugins,
    )
    if as_json:
        show_json(found)
    else:
        show_blocks(inspection_blocks(found))
