"""The evaluation rules that differ between COCO and the two Pascal VOC protocols.

A *cap* is the maximum number of detections that are scored for each image and class, which
pycocotools calls `maxDets`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from detbench.core.errors import DetbenchError

SIZE_SUFFIXES = ("", "s", "m", "l")  # all, small, medium and large objects, as in AP and APs
# COCO's ranges of area in square pixels. Both ends belong to a range, so an object of exactly 32²
# is both small and medium.
SIZE_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])
MAX_THRESHOLDS = 16  # 4 sizes by 16 IoU thresholds fill the 64-bit masks of the matching
COCO_CAP = 100  # pycocotools' default
NO_CAP = 2**31 - 1  # the largest int32
COCO_METRICS = tuple("AP AP50 AP75 APs APm APl AR1 AR10 AR100 ARs ARm ARl".split())


@dataclass(frozen=True)
class Protocol:
    """How predictions are matched, and how a precision-recall curve becomes AP."""

    name: str
    thresholds: tuple[float, ...]
    """The IoU thresholds, in ascending order."""
    recall_grid: tuple[float, ...]
    """The recalls at which precision is sampled."""
    max_detections: int
    """The cap for each image and class."""
    devkit: bool = False
    """Whether the VOC devkit's rules hold: boxes span one more pixel, and a prediction may match
    only the object that it overlaps most."""
    all_points: bool = False
    """Whether AP is the exact area under the curve, and not the mean over `recall_grid`."""


# This must be linspace, as in pycocotools. Ten of its floats differ from i / 100, and recall often
# lands exactly on them.
_101_POINTS = tuple(np.linspace(0, 1, 101).tolist())
PROTOCOLS = {
    "coco": Protocol("coco", tuple(np.linspace(0.5, 0.95, 10).tolist()), _101_POINTS, COCO_CAP),
    "voc07": Protocol("voc07", (0.5,), tuple(np.linspace(0, 1, 11).tolist()), NO_CAP, devkit=True),
    "voc12": Protocol("voc12", (0.5,), _101_POINTS, NO_CAP, devkit=True, all_points=True),
}


def cap_for(most_objects: int) -> int:
    """Return the cap for images that hold up to this many objects of one class.

    That is COCO's cap if they fit under it. Otherwise it is the first of 1000, 3000, 10000 and so
    on that allows three detections for each object.
    """
    if most_objects <= COCO_CAP:
        return COCO_CAP
    caps = (digit * 10**power for power in count(3) for digit in (1, 3))
    return int(next(cap for cap in caps if cap >= 3 * most_objects))


def choose_protocol(
    name: str, thresholds: Sequence[float] | None, max_detections: int | None
) -> Protocol:
    """Return the named protocol, with the user's IoU thresholds and cap where they are given."""
    if name not in PROTOCOLS:
        raise DetbenchError(f"Unknown protocol {name!r}. Choose from {', '.join(PROTOCOLS)}.")
    protocol = PROTOCOLS[name]
    if thresholds is not None:
        ious = tuple(sorted(set(map(float, thresholds))))
        if not (1 <= len(ious) <= MAX_THRESHOLDS and all(0 < iou <= 1 for iou in ious)):
            raise DetbenchError(
                f"Give 1 to {MAX_THRESHOLDS} IoU thresholds above 0 and up to 1, not {ious}"
            )
        protocol = replace(protocol, thresholds=ious)
    if max_detections is not None:
        if max_detections < 1:
            raise DetbenchError(f"The detection cap must be at least 1, not {max_detections}")
        protocol = replace(protocol, max_detections=min(int(max_detections), NO_CAP))
    return protocol
