"""Bad conditions, at three levels each. These levels are our own, and not COCO-C's."""

import io
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from detbench.core.arrays import Pixels
from detbench.core.errors import DetbenchError, suggestion

LEVELS = (1, 2, 3)
GAMMA = 2.2
BLUR_SIDE = 640  # blurs are given for an image this long, and grow with it
FULL_WELL = 4000  # electrons in a white pixel
Random = np.random.Generator


def _bytes(values: Any) -> Pixels:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)


def _low_light(image: Pixels, light: float, random: Random) -> Pixels:
    """Fewer photons, and so more shot noise."""
    electrons = ((np.arange(256, dtype=np.float32) / 255) ** GAMMA * light * FULL_WELL)[image]
    electrons += np.sqrt(electrons) * random.standard_normal(image.shape, np.float32)
    return _bytes(255 * (electrons.clip(0) / FULL_WELL) ** (1 / GAMMA))


def _low_contrast(image: Pixels, kept: float, random: Random) -> Pixels:
    mean = image.mean()
    return _bytes(mean + kept * (np.arange(256) - mean))[image]


def _blurred(image: Pixels, weights: Any) -> Pixels:
    from scipy import signal

    reach, spread = len(weights) // 2, (weights / weights.sum()).astype(np.float32)
    planes = (np.pad(plane, reach, "edge").astype(np.float32) for plane in image.transpose(2, 0, 1))
    return np.dstack([_bytes(signal.oaconvolve(plane, spread, "valid")) for plane in planes])


def _offsets(image: Pixels, reach: float) -> tuple[Any, Any, float]:
    reach *= max(image.shape[:2]) / BLUR_SIDE
    steps = np.arange(-np.ceil(reach), np.ceil(reach) + 1)
    return steps[None], steps[:, None], reach


def _defocus(image: Pixels, radius: float, random: Random) -> Pixels:
    x, y, radius = _offsets(image, radius)
    return _blurred(image, (radius + 0.5 - np.hypot(x, y)).clip(0, 1))


def _motion_blur(image: Pixels, length: float, random: Random) -> Pixels:
    (x, y, reach), angle = _offsets(image, length / 2), random.uniform(0, np.pi)
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    return _blurred(image, (1 - np.abs(across)).clip(0) * (reach + 0.5 - np.abs(along)).clip(0, 1))


def _noise(image: Pixels, deviation: float, random: Random) -> Pixels:
    return _bytes(image + deviation * random.standard_normal(image.shape, np.float32))


def _jpeg(image: Pixels, quality: float, random: Random) -> Pixels:
    Image.fromarray(image).save(packed := io.BytesIO(), "JPEG", quality=int(quality))
    return np.array(Image.open(packed))


KINDS: dict[str, tuple[Callable[[Pixels, float, Random], Pixels], tuple[float, ...]]] = {
    "low-light": (_low_light, (1 / 8, 1 / 32, 1 / 128)),
    "low-contrast": (_low_contrast, (0.5, 0.25, 0.1)),
    "defocus": (_defocus, (2, 4, 7)),
    "motion-blur": (_motion_blur, (7, 15, 27)),
    "noise": (_noise, (10, 20, 40)),
    "jpeg": (_jpeg, (30, 15, 7)),
}


def parse_corruptions(written: Iterable[str]) -> list[str]:
    """From `KIND`, `KIND:LEVEL`, `all` and `all:LEVEL`, each `KIND:LEVEL` that they stand for."""
    found = []
    for entry in written:
        kind, _, level = (part.strip() for part in entry.lower().partition(":"))
        kind = kind.replace("_", "-").replace(" ", "-")
        if kind not in (*KINDS, "all") or level not in ("", *map(str, LEVELS)):
            hint = "" if kind in KINDS else suggestion(kind, KINDS)
            raise DetbenchError(
                f"--corrupt {entry}: write all or one of {', '.join(KINDS)}, and for one level add "
                f":1, :2 or :3.{hint}"
            )
        kinds, levels = KINDS if kind == "all" else [kind], [level] if level else LEVELS
        found += [f"{name}:{number}" for name in kinds for number in levels]
    return list(dict.fromkeys(found))


def corrupted(image: Pixels, corruption: str) -> Pixels:
    """Seeded by the pixels, so that every row and every machine sees the same."""
    kind, _, level = corruption.partition(":")
    apply, strengths = KINDS[kind]
    random = np.random.default_rng(zlib.crc32(np.ascontiguousarray(image).data))
    return apply(image, strengths[int(level) - 1], random)
