"""`detbench evaluate`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from detbench.cli import options
from detbench.cli.console import show, show_json, show_table
from detbench.report.formats import points


def evaluate(
    data: options.Data,
    predictions: Annotated[
        Path, Argument(help="COCO results JSON, a folder of YOLO txt files, CSV or Parquet.")
    ],
    protocol: Annotated[str, Option(help="coco, voc07 or voc12.")] = "coco",
    max_detections: Annotated[
        int | None, Option(help="Per photo and class. Default: 100 for coco, no cap for VOC.")
    ] = None,
    iou: Annotated[list[str] | None, Option(metavar="T,...", help="IoU thresholds.")] = None,
    masks: Annotated[bool, Option("--masks", help="Score masks in place of boxes.")] = False,
    split: options.Split = None,
    images: options.Images = None,
    classes: options.Classes = None,
    class_rules: options.ClassRules = None,
    per_class: Annotated[bool, Option("--per-class", help="Also show each class.")] = False,
    cross_check: Annotated[
        bool, Option("--cross-check", help="Score with pycocotools too; exit 1 on a gap.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Score a predictions file against a dataset."""
    import detbench
    from detbench.datasets.built_in import SMOKE_TEST
    from detbench.datasets.classes import parse_class_map

    dataset = detbench.load_dataset(
        data,
        split=split,
        images=images,
        classes=options.listed(classes, str, "--classes"),
        class_map=parse_class_map(class_rules or []),
        photos=False,
    )
    result = detbench.evaluate(
        dataset,
        detbench.load_predictions(predictions, dataset),
        protocol=protocol,
        iou_thresholds=options.listed(iou, float, "--iou") or None,
        max_detections=max_detections,
        masks=masks,
    )
    check = detbench.cross_check(result) if cross_check else None
    notes = result.notes + [SMOKE_TEST] * (data == "sample")
    by_class: list[dict[str, Any]] = [
        {"class": name, "objects": int(result.matches.objects[label, 0])}
        | {metric: float(values[label]) for metric, values in result.by_class.items()}
        for label, name in enumerate(dataset.class_names)
    ]
    if as_json:
        facts = {"dataset": dataset.name, "split": dataset.split, "images": len(dataset)}
        scores = {"protocol": protocol, "metrics": result.metrics, "per_class": by_class}
        show_json(facts | scores | {"cross_check_gap": check and check.gap, "notes": notes})
    else:
        show(
            f"{dataset.name} {dataset.split}".rstrip()
            + f": {len(dataset):,} photos, {len(dataset.objects):,} objects, "
            f"{len(result.predictions):,} predictions; {protocol} {'masks' if masks else 'boxes'}\n"
        )
        rows = [{"class": "all", "objects": result.matches.objects[:, 0].sum(), **result.metrics}]
        rows += [row for row in by_class if per_class and row["objects"]]
        show_table(
            ["class", "objects", *result.metrics],
            [[r["class"], r["objects"], *(points(r[m]) for m in result.metrics)] for r in rows],
        )
        for note in notes + ([f"Gap to pycocotools: {check.gap:.1e}"] if check else []):
            show(note)
    if check and not check.agrees:
        raise Exit(1)
