"""Whether a bundle gives the boxes that its row was scored on."""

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

IMAGES, BEST_BOXES = 8, 20
# The tolerance of a score, that of a corner as a share of the image, and the share that must pass.
EXACT, REDUCED = (0.002, 0.002, 0.98), (0.05, 0.01, 0.9)


def require_agreement(detector: Detector, row: Row) -> Check:
    score_tolerance, box_tolerance, needed = EXACT if row.setting.precision == "fp32" else REDUCED
    dataset, stored, batch = row.dataset, row.stored.predictions(), row.setting.batch
    lookup = match_classes(detector.class_names, dataset)
    positions = dataset.seeded_order()[: -(-IMAGES // batch) * batch]  # with the same neighbours
    twinned = [np.zeros(0, bool)]
    for start in range(0, len(positions), batch):
        some = positions[start : start + batch]
        images = [read_image(dataset.path_of(position)) for position in some]
        for position, image, found in zip(some, images, detector.predict(images), strict=True):
            found.labels = lookup[found.labels]
            rows = stored.take(stored.image == position)
            sides = (
                found[found.labels != LEFT_OUT],
                Detections(xywh_to_xyxy(rows.xywh), rows.scores, rows.label),
            )
            reach = box_tolerance * max(image.shape)
            twinned += [_have_twins(*pair, reach, score_tolerance) for pair in (sides, sides[::-1])]
    boxes = np.concatenate(twinned)
    matched = float(boxes.mean()) if len(boxes) else 1.0
    if matched < needed:
        raise Shortfall(
            f"The bundle does not give row {row.number}'s boxes: {matched:.0%} of the best have a "
            f"twin within {score_tolerance:g} in score and {box_tolerance:.1%} of the image, where "
            f"{needed:.0%} must. Nothing was written. Measure the row again on this machine."
        )
    return Check(
        images=len(positions),
        matched=matched,
        score_tolerance=score_tolerance,
        box_tolerance=box_tolerance,
    )


def _have_twins(some: Detections, others: Detections, pixels: float, score: float) -> Bools:
    best = some[np.argsort(-some.scores, kind="stable")[:BEST_BOXES]]
    twins = (
        (np.abs(best.xyxy[:, None] - others.xyxy).max(2, initial=0) <= pixels)
        & (np.abs(best.scores[:, None] - others.scores) <= score)
        & (best.labels[:, None] == others.labels)
    )
    return np.asarray(twins.any(1))
