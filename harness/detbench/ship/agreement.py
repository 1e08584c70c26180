"""Check that an exported bundle gives the same boxes as the row that it was made from.

A row is one detector measured with one set of settings, and its predictions are stored in the run.
A bundle is the self-contained model folder that `detbench export` writes.
"""

import math
from itertools import permutations

import numpy as np

from detbench.core.arrays import Bools
from detbench.core.boxes import xywh_to_xyxy
from detbench.core.dataset import LEFT_OUT
from detbench.core.detections import Detections
from detbench.core.errors import Shortfall
from detbench.core.images import read_image
from detbench.data.classes import match_classes
from detbench.models.bundle_record import Check
from detbench.models.detector import Detector
from detbench.runs.row import Row

CHECKED_IMAGES = 8  # set by judgement
CHECKED_BOXES_PER_IMAGE = 20  # set by judgement
# Each holds the tolerance of a score, the tolerance of a coordinate as a share of the image's
# longer side, and the share of the boxes that must match.
FP32_LIMITS = (0.002, 0.002, 0.98)  # set by judgement
LOW_PRECISION_LIMITS = (0.05, 0.01, 0.9)  # set by judgement


def require_agreement(detector: Detector, row: Row) -> Check:
    """Compare the bundle's `detector` with the row's stored boxes on a few of the row's images.

    The best boxes of each side must have a match on the other, so that both extra and missing
    boxes count. Return the record of the check, or raise `Shortfall` if too few match.
    """
    limits = FP32_LIMITS if row.setting.precision == "fp32" else LOW_PRECISION_LIMITS
    score_tolerance, box_tolerance, required_share = limits
    dataset = row.dataset
    stored = row.stored.predictions()
    batch_size = row.setting.batch
    dataset_label = match_classes(detector.class_names, dataset)
    # Take whole batches, so that each image is batched with the same images as in the run.
    positions = dataset.seeded_order()[: math.ceil(CHECKED_IMAGES / batch_size) * batch_size]
    is_matched: list[bool] = []
    for start in range(0, len(positions), batch_size):
        batch = positions[start : start + batch_size]
        images = [read_image(dataset.path_of(position)) for position in batch]
        for position, image, actual in zip(batch, images, detector.predict(images), strict=True):
            actual.labels = dataset_label[actual.labels]
            boxes = stored.take(stored.image == position)
            expected = Detections(xywh_to_xyxy(boxes.xywh), boxes.scores, boxes.label)
            pixel_tolerance = box_tolerance * max(image.shape)
            # Check both directions. `LEFT_OUT` marks a class that the dataset does not have.
            for one, other in permutations([actual[actual.labels != LEFT_OUT], expected]):
                is_matched.extend(_has_match(one, other, pixel_tolerance, score_tolerance))
    matched_share = float(np.mean(is_matched)) if is_matched else 1.0
    if matched_share < required_share:
        raise Shortfall(
            f"The bundle does not give row {row.number}'s boxes. Only {matched_share:.0%} of the "
            f"best boxes match within {score_tolerance:g} in score and {box_tolerance:.1%} of the "
            f"image size, and {required_share:.0%} must. Nothing was written. Measure the row "
            "again on this machine."
        )
    return Check(
        images=len(positions),
        matched=matched_share,
        score_tolerance=score_tolerance,
        box_tolerance=box_tolerance,
    )


def _has_match(
    boxes: Detections, others: Detections, pixel_tolerance: float, score_tolerance: float
) -> Bools:
    """Return, for each of the best `boxes`, whether `others` has a close box of the same class."""
    best = boxes[np.argsort(-boxes.scores, kind="stable")[:CHECKED_BOXES_PER_IMAGE]]
    # The matches have shape (best boxes, other boxes).
    matches = (
        (np.abs(best.xyxy[:, None] - others.xyxy).max(2, initial=0) <= pixel_tolerance)
        & (np.abs(best.scores[:, None] - others.scores) <= score_tolerance)
        & (best.labels[:, None] == others.labels)
    )
    return np.asarray(matches.any(1))
