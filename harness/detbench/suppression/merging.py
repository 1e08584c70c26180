"""Suppression when several of a detector's classes count as one."""

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.boxes import iou
from detbench.core.detections import Detections

SAME_OBJECT = 0.7  # IoU


def without_twins(found: Detections, merged: Ints) -> Detections:
    """Drop each box that a better one of another class in its group also covers.

    This is for boxes that get no NMS from us. `merged` gives each label's group.
    """
    groups = merged[found.labels]
    keep = np.ones(len(found), bool)
    for group in np.unique(groups[groups != found.labels]):
        rows = np.flatnonzero(groups == group)
        rows = rows[np.argsort(-found.scores[rows], kind="stable")]
        xyxy, labels = found.xyxy[rows], found.labels[rows]
        covers = np.triu(iou(xyxy[:, None], xyxy) > SAME_OBJECT) & (labels[:, None] != labels)
        for better in np.flatnonzero(covers.any(1)):
            if keep[rows[better]]:
                keep[rows[covers[better]]] = False
    return found if keep.all() else found[keep]
