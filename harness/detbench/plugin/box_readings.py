"""Other ways to read a plugin's four numbers, and which of them fits the evidence best."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from detbench.core import boxes
from detbench.core.arrays import Floats

SIDES = (
    224,
    256,
    300,
    320,
    384,
    416,
    448,
    480,
    512,
    544,
    608,
    640,
    672,
    768,
    800,
    896,
    960,
    1024,
    1280,
)
RIGHT = ""
LAYOUT_FAULTS = {
    "corners": RIGHT,
    "xywh": "xywh (corner, width, height), not two corners",
    "centres": "centre boxes (centre, width, height), not two corners",
    "yxyx": "(y1, x1, y2, x2): the axes are swapped",
}
Size = tuple[int, int]
Read = Callable[[Floats, Size], Floats]


class Evidence(NamedTuple):
    """Raw boxes on an image, and a way to say where boxes should be under a given reading."""

    raw: Floats
    size: Size
    expected: Callable[[Read], Floats]


def _from_input(side: int, fit: str, raw: Floats, size: Size) -> Floats:
    sides = np.array(size)
    scale = side / {"stretch": sides, "shorter": sides.min()}.get(fit, sides.max())
    pad = (side - sides * scale) / 2 if fit == "letterbox" else np.zeros(2)
    image: Floats = ((raw.reshape(-1, 2, 2) - pad) / scale).reshape(-1, 4)
    return image


def _from_layout(layout: str, is_normalised: bool, raw: Floats, size: Size) -> Floats:
    corners: Floats = boxes.xywh_to_xyxy(boxes.to_xywh(raw, layout))
    return corners * (size * 2) if is_normalised else corners


def readings() -> Iterator[tuple[str, Read]]:
    """A fault's description and the reading that undoes it, the plainest first."""
    normalised = "normalised to 0..1, not in pixels"
    for layout, fault in LAYOUT_FAULTS.items():
        yield fault, partial(_from_layout, layout, False)
    for layout, fault in LAYOUT_FAULTS.items():
        both = f"{normalised}, and {fault}" if fault else normalised
        yield both, partial(_from_layout, layout, True)
    yield (
        "scaled with width and height swapped",
        lambda raw, size: raw * (size * 2) / (size[::-1] * 2),
    )
    for side in SIDES:
        for fit in ("stretch", "longer", "letterbox", "shorter"):
            yield (
                f"left in the resized image (about {side} px), not the image's pixels",
                partial(_from_input, side, fit),
            )


def fit(evidence: Sequence[Evidence], read: Read) -> float:
    """How well boxes agree with where they should be: the mean best IoU, from 0 to 1."""
    overlaps = [np.zeros(0)]
    for raw, size, expected in evidence:
        if len(raw) and len(targets := expected(read)):
            overlaps.append(boxes.iou(read(raw, size)[:, None], targets).max(1))
    return float(np.concatenate(overlaps).mean()) if len(overlaps) > 1 else 0.0


def diagnose(evidence: Sequence[Evidence]) -> tuple[str, float]:
    """The reading that fits far better than corners in pixels, if one does; and the best fit."""
    fits = [(name, fit(evidence, read)) for name, read in readings()]
    best = max(score for _, score in fits)
    if best < 1.3 * fits[0][1] + 0.05:
        return RIGHT, fits[0][1]
    return next(name for name, score in fits if score >= best - 0.01), best
