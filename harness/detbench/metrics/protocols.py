"""The rules that differ between COCO and the two Pascal VOC protocols."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from detbench.core.errors import DetbenchError

SIZE_NAMES = ("", "s", "m", "l")
# Both ends belong to a range, so an object of exactly 32² is both small and medium.
SIZE_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])
MAX_THRESHOLDS = 16  # 4 sizes by 16 thresholds fill one 64-bit mask
COCO_CAP = 100
NO_CAP = 2**31 - 1
COCO_METRICS = (
    *("AP", "AP50", "AP75", "APs", "APm", "APl"),
    *("AR1", "AR10", "AR100", "ARs", "ARm", "ARl"),
)


@dataclass(frozen=True)
class Protocol:
    """How predictions are matched and how the curve becomes one number."""

    name: str
    thresholds: tuple[float, ...]
    recall_grid: tuple[float, ...]
    max_detections: int
    """Per image and class."""
    devkit: bool = False
    """VOC's rules: boxes span one more pixel, and only the best overlap may be matched."""
    all_points: bool = False


# linspace, not i/100: ten of these floats differ, and recall often lands exactly on them.
_PERCENTS = tuple(np.linspace(0, 1, 101).tolist())
PROTOCOLS = {
    "coco": Protocol("coco", tuple(np.linspace(0.5, 0.95, 10).tolist()), _PERCENTS, COCO_CAP),
    "voc07": Protocol("voc07", (0.5,), tuple(np.linspace(0, 1, 11).tolist()), NO_CAP, devkit=True),
    "voc12": Protocol("voc12", (0.5,), _PERCENTS, NO_CAP, devkit=True, all_points=True),
}


def cap_for(most_objects: int) -> int:
    """COCO's cap, if that many objects fit under it; else a round one with room to spare."""
    if most_objects <= COCO_CAP:
        return COCO_CAP
    caps = (digit * 10**power for power in count(3) for digit in (1, 3))
    return int(next(cap for cap in caps if cap >= 3 * most_objects))


def choose_protocol(
    name: str, thresholds: Sequence[float] | None, max_detections: int | None
) -> Protocol:
    """A named protocol with the user's changes."""
    if name not in PROTOCOLS:
        raise DetbenchError(f"Unknown protocol {name!r}. Choose from {', '.join(PROTOCOLS)}.")
    protocol = PROTOCOLS[name]
    if thresholds is not None:
        chosen = tuple(sorted({float(threshold) for threshold in thresholds}))
        if not (1 <= len(chosen) <= MAX_THRESHOLDS and all(0 < iou <= 1 for iou in chosen)):
            raise DetbenchError(
                f"Give 1 to {MAX_THRESHOLDS} IoU thresholds above 0 and up to 1, not {chosen}"
            )
        protocol = replace(protocol, thresholds=chosen)
    if max_detections is not None:
        if max_detections < 1:
            raise DetbenchError(f"The detection cap must be at least 1, not {max_detections}")
        protocol = replace(protocol, max_detections=min(int(max_detections), NO_CAP))
    return protocol
