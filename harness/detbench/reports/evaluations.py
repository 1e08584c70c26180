"""The outcome of `evaluate` and of `inspect`, in words and as JSON."""

from typing import Any

import msgspec

from detbench.core.errors import counted, some_of
from detbench.data.built_in import SMOKE_TEST
from detbench.metrics.cross_check import CrossCheck
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.inspection import Inspection
from detbench.metrics.protocols import COCO_CAP
from detbench.reports.blocks import Block, Table
from detbench.reports.figures import in_groups, points, too_few_groups, with_bounds
from detbench.reports.suspects import suspect_blocks

COPIES_SHOWN = 50


def evaluation_blocks(result: Evaluation, per_class: bool, check: CrossCheck | None) -> list[Block]:
    dataset, objects = result.dataset, result.matches.objects[:, 0]
    amounts = {
        "image": len(dataset),
        "object": len(dataset.objects),
        "prediction": len(result.predictions),
    }
    title = "{}: {}; {} {}".format(
        f"{dataset.name} {dataset.split}".rstrip(),
        ", ".join(counted(count, noun) for noun, count in amounts.items()),
        result.protocol.name,
        "masks" if result.masks else "boxes",
    )
    lines = [["all", objects.sum(), *map(points, result.metrics.values())]]
    for label in objects.nonzero()[0] if per_class else ():
        figures = (points(values[label]) for values in result.by_class.values())
        lines.append([dataset.class_names[label], objects[label], *figures])
    notes = _notes(result)
    if (interval := result.resampled().ap_interval()).has_bounds:
        notes.insert(0, f"{result.headline} with its 95% interval: {with_bounds(interval)}.")
    if result.predictions.reading:
        reading = result.predictions.reading
        notes.append(f"Read the labels as {dataset.format}, and the predictions as {reading}.")
    if check:
        notes.append(f"Gap to pycocotools: {check.gap:.1e}")
    return [title, Table(["class", "objects", *result.metrics], lines), notes]


def evaluation_json(result: Evaluation, check: CrossCheck | None) -> dict[str, Any]:
    dataset, headline = result.dataset, result.headline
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
        f"{headline}_low": interval.low,
        f"{headline}_high": interval.high,
        "per_class": per_class,
        "cross_check_gap": check.gap if check else None,
        "notes": _notes(result),
    }


def _notes(result: Evaluation) -> list[str]:
    notes, grouping, protocol = result.notes, result.grouping, result.protocol
    if grouping.size < len(result.dataset):
        notes.append(f"The images are {in_groups(grouping.size, grouping.sources)}.")
        if not result.resampled(resamples=1).all_groups:
            notes.append(too_few_groups(grouping.size))
    if not protocol.devkit and protocol.max_detections != COCO_CAP:
        notes.append(f"AP counts up to {protocol.max_detections:,} boxes per image and class.")
    if result.dataset.name == "sample":
        notes.append(SMOKE_TEST)
    return notes


def inspection_blocks(found: Inspection) -> list[Block]:
    counts = counted(found.images, "image"), counted(found.objects, "object")
    title = f"{found.name} {found.split}".rstrip()
    headers = ["class", "objects", "images", "small", "medium", "large", "crowd or difficult"]
    classes = sorted(found.classes, key=lambda counts: -counts.objects)
    findings = list(found.notes)
    if found.groups < found.images:
        findings.append(f"The images are {in_groups(found.groups, found.group_sources)}.")
    for kind, cases in found.findings.items():
        examples = f" ({some_of(list(dict.fromkeys(cases)), 2)})" if cases else ""
        findings.append(f"{kind.capitalize()}: {len(cases)}{examples}")
    if found.anchors:
        anchors = ", ".join(f"{width:.0f}x{height:.0f}" for width, height in found.anchors)
        findings.append(f"Anchors (mean shape IoU {found.anchor_fit:.2f}): {anchors}")
    return [
        f"{title} ({found.format}): {', '.join(counts)}, {len(found.classes)} classes",
        Table(headers, [msgspec.structs.astuple(counts) for counts in classes]),
        findings,
        *_copies(found),
        *(() if found.suspect_labels is None else suspect_blocks(found.suspect_labels)),
    ]


def _copies(found: Inspection) -> list[Block]:
    if not found.copies:
        return []
    heading = f"Also in a split that training uses: {counted(len(found.copies), 'image')}."
    if len(found.copies) > COPIES_SHOWN:
        heading += f" These are the first {COPIES_SHOWN}; --json has all."
    return [heading, [f"{c.image}: {c.split}, {c.copy}" for c in found.copies[:COPIES_SHOWN]]]
