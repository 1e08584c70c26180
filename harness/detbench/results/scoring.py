"""From a row's stored boxes to its accuracy."""

import math
from dataclasses import replace

import numpy as np

from detbench.analysis.replay import Packed
from detbench.core.dataset import Predictions
from detbench.datasets.classes import require_common_class, unpredictable_note
from detbench.metrics.cross_check import SAMPLE_IMAGES, cross_check
from detbench.metrics.evaluation import evaluate
from detbench.metrics.masks import has_masks
from detbench.store.outcome import Accuracy, Caveat, Outcome
from detbench.store.stored_row import StoredRow


def measured_predictions(row: StoredRow) -> Predictions:
    """A row's chunks as predictions, in the dataset's order."""
    dataset, class_names = row.run.dataset, row.description().class_names
    lookup = require_common_class(class_names, dataset, row.plan.setting.detector)
    chunks = list(row.measurement.boxes())
    found = Packed.join([chunk.packed() for chunk in chunks])
    images = np.concatenate([chunk.images for chunk in chunks])
    masks = [mask for chunk in chunks for mask in chunk.masks]
    mask_column = np.array(masks, object) if masks and len(masks) == len(found.scores) else None
    predictions = found.predictions(dataset, lookup, images, mask_column)
    predictions = predictions.take(np.argsort(predictions.image, kind="stable"))
    note = unpredictable_note(class_names, lookup, dataset)
    return replace(predictions, notes=(note,) if note else ())


def score(row: StoredRow, predictions: Predictions) -> Outcome:
    """Store a row's predictions, score them, and check the scores against pycocotools."""
    row.save_predictions(predictions)
    dataset = predictions.dataset
    boxes = evaluate(dataset, predictions)
    has_both = predictions.masks is not None and has_masks(dataset)
    masks = evaluate(dataset, predictions, masks=True) if has_both else None
    sample = None if row.run.manifest.config.cross_check_all else SAMPLE_IMAGES
    check = max(cross_check(evaluation, sample) for evaluation in (boxes, masks) if evaluation)

    caveats = [Caveat("accuracy", note) for note in predictions.notes]
    densest, cap = dataset.class_counts()[2].max(), boxes.protocol.max_detections
    if densest > cap:
        text = (
            f"An image has {densest} objects of one class, and COCO's AP counts {cap} boxes. "
            "Score the row's predictions with `detbench evaluate --max-detections`."
        )
        caveats.append(Caveat("accuracy", text))
    if check.images < len(dataset):
        text = f"Cross-checked on a seeded sample of {check.images} images."
        caveats.append(Caveat("cross-check", text))
    if not check.agrees:
        caveats.insert(0, Caveat("status", f"Differs from pycocotools by {check.gap:.1e}."))
    return Outcome(
        key=row.plan.fingerprint.key,
        status="ok" if check.agrees else "failed",
        images=len(dataset),
        accuracy=Accuracy(
            ap=boxes.resampled().ap_interval()._replace(value=_or_nan(boxes.metrics["AP"])),
            metrics={name: _or_nan(value) for name, value in boxes.metrics.items()},
            mask_ap=_or_nan(masks.metrics["AP"]) if masks else math.nan,
            cross_check_gap=check.gap,
            cross_check_images=check.images,
        ),
        caveats=tuple(caveats),
    )


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
