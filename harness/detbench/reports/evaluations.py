"""Format the results of `evaluate` and `inspect`, as text and as JSON."""

from collections.abc import Sequence
from typing import Any

import msgspec

from detbench.core.errors import counted, some_of
from detbench.data.built_in import SAMPLE_DATASET_NOTE
from detbench.metrics.cross_check import CrossCheck
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.inspection import Inspection
from detbench.metrics.protocols import COCO_CAP
from detbench.metrics.suspect_labels import Suspect
from detbench.reports.blocks import Block, Table
from detbench.reports.figures import in_groups, points, too_few_groups, with_bounds

MAX_COPIES_SHOWN = 50  # set by judgement
MAX_SUSPECTS_SHOWN = 12  # set by judgement


def evaluation_blocks(result: Evaluation, per_class: bool, check: CrossCheck | None) -> list[Block]:
    """Lay out an evaluation as a title, a table of metrics and notes.

    `check` is the result of scoring the same predictions with pycocotools, if that was done.
    """
    dataset = result.dataset
    objects = result.matches.objects[:, 0]  # The count for each class, over all sizes.
    name = f"{dataset.name} {dataset.split}".rstrip()
    title = (
        f"{name}: {counted(len(dataset), 'image')}, {counted(len(dataset.objects), 'object')}, "
        f"{counted(len(result.predictions), 'prediction')}; "
        f"{result.protocol.name} {'masks' if result.masks else 'boxes'}"
    )
    lines = [["all", objects.sum(), *map(points, result.metrics.values())]]
    for label in objects.nonzero()[0] if per_class else ():
        figures = (points(values[label]) for values in result.by_class.values())
        lines.append([dataset.class_names[label], objects[label], *figures])
    notes = _notes(result)
    if (interval := result.resampled().ap_interval()).has_bounds:
        notes.insert(0, f"{result.headline} with its 95% interval: {with_bounds(interval)}.")
    if box_format := result.predictions.reading:
        notes.append(f"Read the labels as {dataset.format}, and the predictions as {box_format}.")
    if check:
        notes.append(f"Gap to pycocotools: {check.gap:.1e}")
    return [title, Table(["class", "objects", *result.metrics], lines), notes]


def evaluation_json(result: Evaluation, check: CrossCheck | None) -> dict[str, Any]:
    """Return what `evaluate --json` prints. Metrics are fractions from 0 to 1."""
    dataset = result.dataset
    interval = result.resampled().ap_interval()
    per_class = [
        {"class": name, "objects": int(result.matches.objects[label, 0])}
        | {metric: float(values[label]) for metric, values in result.by_class.items()}
        for label, name in enumerate(dataset.class_names)
    ]
    return {
        "dataset": dataset.name,
        "split": dataset.split,
        "format": dataset.format,
        "reading": result.predictions.reading,
        "images": len(dataset),
        "groups": result.grouping.size,
        "max_detections": None if result.protocol.devkit else result.protocol.max_detections,
        "protocol": result.protocol.name,
        "metrics": result.metrics,
        f"{result.headline}_low": interval.low,
        f"{result.headline}_high": interval.high,
        "per_class": per_class,
        "cross_check_gap": check.gap if check else None,
        "notes": _notes(result),
    }


def _notes(result: Evaluation) -> list[str]:
    """Return the evaluation's notes, and any on its grouping and its maximum detections."""
    notes = result.notes
    grouping = result.grouping
    protocol = result.protocol
    if grouping.size < len(result.dataset):
        notes.append(f"The images are {in_groups(grouping.size, grouping.sources)}.")
        if not result.resampled(resamples=1).all_groups:
            notes.append(too_few_groups(grouping.size))
    if not protocol.devkit and protocol.max_detections != COCO_CAP:
        notes.append(f"AP counts up to {protocol.max_detections:,} boxes per image and class.")
    if result.dataset.name == "sample":
        notes.append(SAMPLE_DATASET_NOTE)
    return notes


def inspection_blocks(inspection: Inspection) -> list[Block]:
    """Lay out what `inspect` found: class counts, problems, leaked images and suspect labels."""
    counts = counted(inspection.images, "image"), counted(inspection.objects, "object")
    title = f"{inspection.name} {inspection.split}".rstrip()
    headers = ["class", "objects", "images", "small", "medium", "large", "crowd or difficult"]
    classes = sorted(inspection.classes, key=lambda counts: -counts.objects)
    findings = list(inspection.notes)
    if inspection.groups < inspection.images:
        findings.append(f"The images are {in_groups(inspection.groups, inspection.group_sources)}.")
    for kind, cases in inspection.findings.items():
        examples = f" ({some_of(list(dict.fromkeys(cases)), 2)})" if cases else ""
        findings.append(f"{kind.capitalize()}: {len(cases)}{examples}")
    if inspection.anchors:
        anchors = ", ".join(f"{width:.0f}x{height:.0f}" for width, height in inspection.anchors)
        findings.append(f"Anchors (mean shape IoU {inspection.anchor_fit:.2f}): {anchors}")
    return [
        f"{title} ({inspection.format}): {', '.join(counts)}, {len(inspection.classes)} classes",
        Table(headers, [msgspec.structs.astuple(counts) for counts in classes]),
        findings,
        *_leak_blocks(inspection),
        *(() if inspection.suspect_labels is None else _suspect_blocks(inspection.suspect_labels)),
    ]


def _leak_blocks(inspection: Inspection) -> list[Block]:
    """List the images that have a copy in a training split."""
    if not inspection.copies:
        return []
    heading = f"Also in a split that training uses: {counted(len(inspection.copies), 'image')}."
    if len(inspection.copies) > MAX_COPIES_SHOWN:
        heading += f" These are the first {MAX_COPIES_SHOWN}; --json has all."
    shown = inspection.copies[:MAX_COPIES_SHOWN]
    return [heading, [f"{leak.image}: {leak.split}, {leak.copy}" for leak in shown]]


def _suspect_blocks(suspects: Sequence[Suspect]) -> list[Block]:
    """Tabulate the labels that a run's detectors disagree with, the likeliest errors first."""
    if not suspects:
        return ["The run's detectors doubt none of these labels."]
    lines = [
        [
            suspect.image,
            suspect.kind,
            suspect.label or "-",
            suspect.seen_as,
            ", ".join(f"{value:.0f}" for value in suspect.bbox),
            suspect.detectors,
            f"{suspect.score:.2f}",
        ]
        for suspect in suspects[:MAX_SUSPECTS_SHOWN]
    ]
    headers = ["image", "kind", "label", "seen as", "x, y, width, height", "detectors", "score"]
    return [
        f"The likeliest of {counted(len(suspects), 'suspect label')}. --json has all, and the "
        "run's report has crops. No label was changed.",
        Table(headers, lines, left=5),
    ]
