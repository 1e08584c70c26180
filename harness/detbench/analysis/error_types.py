"""What is wrong with each false alarm: the error types of TIDE (Bolya et al. 2020)."""

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.sorting import group_by
from detbench.metrics.evaluation import FALSE_ALARM, Evaluation

ERROR_TYPES = ("class", "location", "both", "duplicate", "background")
CLASS, LOCATION, BOTH, DUPLICATE, BACKGROUND, NO_ERROR = range(6)
NEAR = 0.1  # a box that overlaps nothing more than this is on the background


def classify(evaluation: Evaluation) -> tuple[Ints, Ints]:
    """Per prediction: its type, and the object that it hit or, if misnamed or misplaced, meant."""
    found, objects = evaluation.predictions, evaluation.dataset.objects
    required = np.flatnonzero(objects.required)
    order, starts = group_by(
        objects.image[required], len(evaluation.dataset), np.arange(len(required), dtype=np.int32)
    )
    rows = required[order]
    return _classify(
        found.image, found.label, found.xywh, evaluation.partners, starts, rows,
        objects.label[rows], objects.xywh[rows], evaluation.protocol.thresholds[0],
    )  # fmt: skip


@kernel
def _classify(
    image: Ints, label: Ints, xywh: Floats, partners: Ints, starts: Ints, rows: Ints,
    object_label: Ints, object_xywh: Floats, threshold: float,
) -> tuple[Ints, Ints]:  # fmt: skip
    kind, target = np.full(len(image), NO_ERROR, np.int8), partners.copy()
    for row in range(len(image)):
        if partners[row] != FALSE_ALARM:
            continue
        x, y, width, height = xywh[row, 0], xywh[row, 1], xywh[row, 2], xywh[row, 3]
        same = other = 0.0
        same_at = other_at = 0
        for at in range(starts[image[row]], starts[image[row] + 1]):
            left, top = object_xywh[at, 0], object_xywh[at, 1]
            across = min(x + width, left + object_xywh[at, 2]) - max(x, left)
            down = min(y + height, top + object_xywh[at, 3]) - max(y, top)
            shared = max(across, 0.0) * max(down, 0.0)
            iou = shared / (width * height + object_xywh[at, 2] * object_xywh[at, 3] - shared)
            if object_label[at] == label[row]:
                if iou > same:
                    same, same_at = iou, at
            elif iou > other:
                other, other_at = iou, at
        if NEAR <= same < threshold:
            kind[row], target[row] = LOCATION, rows[same_at]
        elif other >= threshold:
            kind[row], target[row] = CLASS, rows[other_at]
        else:
            kind[row] = DUPLICATE if same >= threshold else BACKGROUND if other <= NEAR else BOTH
    return kind, target
