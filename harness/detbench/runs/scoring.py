"""Compute a row's accuracy from its stored boxes.

A row is one detector under one setting. Its boxes are stored in chunks of a few images each.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import counted
from detbench.core.interval import Interval
from detbench.data.classes import match_classes, require_common_class, unpredictable_classes_note
from detbench.metrics.cross_check import cross_check_within
from detbench.metrics.evaluation import Evaluation, defined, evaluate
from detbench.metrics.masks import has_masks
from detbench.metrics.misreading import detector_readings, require_right_reading
from detbench.runs.store.chunks import BoxChunk
from detbench.runs.store.outcome import Accuracy, Caveat, Outcome
from detbench.runs.store.stored_row import StoredRow
from detbench.suppression.replay import Packed

# The check of one network pass against pycocotools gets this long. Set by judgement.
PASS_CHECK_S = 1.0
# Each row of the pass gets at least this much of that time. Set by judgement.
MIN_ROW_CHECK_S = 0.1
# Fewer boxes than this suggest a weak detector rather than a limit on its boxes. Set by judgement.
MIN_BOX_LIMIT = 10


def predictions_in(row: StoredRow, chunks: Sequence[BoxChunk]) -> Predictions:
    """Convert some of a row's chunks to predictions, in the dataset's classes and image order."""
    dataset = row.run.dataset
    lookup = require_common_class(row.description().class_names, dataset, row.plan.setting.detector)
    found, images = _joined(chunks)
    masks = [mask for chunk in chunks for mask in chunk.masks]
    mask_column = np.array(masks, object) if masks and len(masks) == len(found.scores) else None
    predictions = found.predictions(dataset, lookup, images, mask_column)
    return predictions.take(np.argsort(predictions.image, kind="stable"))


def _joined(chunks: Sequence[BoxChunk]) -> tuple[Packed, Ints]:
    """Concatenate chunks, and return their boxes and the dataset positions of their images."""
    images = np.concatenate([chunk.images for chunk in chunks])
    return Packed.join([chunk.packed() for chunk in chunks]), images


def measured_predictions(row: StoredRow) -> Predictions:
    """Return all of a row's predictions, with notes on anything suspicious.

    Raise if they would score far better in another box format or with other class indices.
    """
    dataset = row.run.dataset
    class_names = row.description().class_names
    chunks = list(row.measurement.boxes())
    predictions = predictions_in(row, chunks)
    found, images = _joined(chunks)
    lookup = match_classes(class_names, dataset)
    with_own_labels = found.predictions(dataset, np.arange(len(class_names)), images)
    require_right_reading(
        replace(
            predictions,
            other_interpretations=partial(detector_readings, with_own_labels, class_names),
        ),
        advice="Check its class names, and try `detbench plugin check`",
    )
    notes = (
        "" if len(predictions) else _no_boxes_note(row, len(with_own_labels)),
        unpredictable_classes_note(class_names, lookup, dataset),
        _box_limit_note(found, images, dataset),
    )
    return replace(predictions, notes=tuple(filter(None, notes)))


def _no_boxes_note(row: StoredRow, boxes_of_other_classes: int) -> str:
    """Say that a row has no boxes to score, and what the likely cause is."""
    if boxes_of_other_classes:
        return (
            "It gave no boxes of the dataset's classes, only of others. Check the order of its "
            "class names, or match them to the dataset's with --map."
        )
    if row.plan.setting.precision == "int8":
        cause = (
            "an int8 graph whose boxes and scores share one quantisation scale, which rounds every "
            "score to 0. Quantise it again with the last layers of its head left in float"
        )
    else:
        cause = (
            "that every score is below its score threshold. Check that threshold, its weights and "
            "how its input is scaled"
        )
    return f"It gave no boxes on any image. The likely cause is {cause}."


def _box_limit_note(found: Packed, images: Ints, dataset: Dataset) -> str:
    """Return a note if the detector's limit on boxes is below some images' number of objects.

    A limit is assumed if every such image has exactly the largest number of boxes seen.
    """
    objects = np.bincount(dataset.objects.image[dataset.objects.required], minlength=len(dataset))
    most = int(found.counts.max())
    crowded = objects[images] > most
    if most < MIN_BOX_LIMIT or not crowded.any() or (found.counts[crowded] < most).any():
        return ""
    return (
        f"It gives at most {most} boxes an image, which is fewer than the objects in "
        f"{counted(int(crowded.sum()), 'image')}."
    )


def score(row: StoredRow, predictions: Predictions) -> Outcome:
    """Store a row's predictions, score them, and check the scores against pycocotools."""
    row.save_predictions(predictions)
    dataset = predictions.dataset
    manifest = row.run.manifest
    evaluate_on = partial(
        evaluate, predictions=predictions, max_detections=manifest.data.max_detections
    )
    boxes = evaluate_on(dataset)
    can_score_masks = predictions.masks is not None and has_masks(dataset)
    masks = evaluate_on(dataset, masks=True) if can_score_masks else None
    rows_in_pass = sum(plan.network_pass == row.plan.network_pass for plan in manifest.rows)
    seconds = (
        None
        if manifest.config.cross_check_all
        else max(MIN_ROW_CHECK_S, PASS_CHECK_S / rows_in_pass)
    )
    check = max(cross_check_within(scored, seconds) for scored in (boxes, masks) if scored)

    caveats = [Caveat("accuracy", note) for note in predictions.notes]
    most_objects = dataset.class_counts()[2].max()
    max_detections = boxes.protocol.max_detections
    if most_objects > max_detections:
        text = (
            f"An image has {most_objects} objects of one class, and this run's AP counts "
            f"{max_detections} boxes."
        )
        caveats.append(Caveat("accuracy", text))
    if not check.agrees:
        caveats.insert(0, Caveat("status", f"Differs from pycocotools by {check.gap:.1e}."))
    judged = row.run.judged_dataset
    has_copies = len(judged) < len(dataset)
    return Outcome(
        key=row.plan.fingerprint.key,
        status="ok" if check.agrees else "failed",
        images=len(dataset),
        accuracy=Accuracy(
            ap=_ap_interval(boxes),
            metrics=defined(boxes.metrics),
            ap_without_copies=_ap_interval(evaluate_on(judged)) if has_copies else Interval(),
            mask_ap=defined(masks.metrics)["AP"] if masks else math.nan,
            cross_check_gap=check.gap,
            cross_check_images=check.images,
        ),
        caveats=tuple(caveats),
    )


def _ap_interval(evaluation: Evaluation) -> Interval:
    """Return the AP with its bootstrap confidence interval."""
    return evaluation.resampled().ap_interval()._replace(value=defined(evaluation.metrics)["AP"])
