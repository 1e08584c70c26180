"""Degrade images to measure robustness, as `--corrupt` does.

A corruption is written `KIND:LEVEL`, with a level from 1 (mild) to 3 (severe). The levels are
detbench's own, and do not match COCO-C's.
"""

import io
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from detbench.core.arrays import Pixels
from detbench.core.errors import DetbenchError, suggestion

LEVELS = (1, 2, 3)
GAMMA = 2.2  # the usual approximation of the sRGB curve
# Set by judgement: blur sizes are given for this longer side, and scale with it.
BLUR_SIDE_PIXELS = 640
# Set by judgement: what the simulated sensor collects in a white pixel.
FULL_WELL_ELECTRONS = 4000
Random = np.random.Generator


def _to_uint8(values: Any) -> Pixels:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)


def _low_light(image: Pixels, exposure: float, rng: Random) -> Pixels:
    """Simulate a sensor that gets `exposure` times the light, and so has more shot noise."""
    linear_light = (np.arange(256, dtype=np.float32) / 255) ** GAMMA
    electrons = (linear_light * exposure * FULL_WELL_ELECTRONS)[image]
    electrons += np.sqrt(electrons) * rng.standard_normal(image.shape, np.float32)
    return _to_uint8(255 * (electrons.clip(0) / FULL_WELL_ELECTRONS) ** (1 / GAMMA))


def _low_contrast(image: Pixels, contrast: float, rng: Random) -> Pixels:
    """Multiply each value's distance from the image's mean by `contrast`."""
    mean = image.mean()
    return _to_uint8(mean + contrast * (np.arange(256) - mean))[image]


def _convolve(image: Pixels, weights: Any) -> Pixels:
    """Convolve each channel with a square kernel of odd size, repeating the edge pixels."""
    from scipy import signal

    half_width = len(weights) // 2
    normalised = (weights / weights.sum()).astype(np.float32)
    planes = (
        np.pad(plane, half_width, "edge").astype(np.float32) for plane in image.transpose(2, 0, 1)
    )
    return np.dstack([_to_uint8(signal.oaconvolve(plane, normalised, "valid")) for plane in planes])


def _blur_grid(image: Pixels, half_width: float) -> tuple[Any, Any, float]:
    """Return a blur kernel's x offsets, y offsets and half width, all scaled to the image."""
    half_width *= max(image.shape[:2]) / BLUR_SIDE_PIXELS
    steps = np.arange(-np.ceil(half_width), np.ceil(half_width) + 1)
    return steps[None], steps[:, None], half_width


def _defocus(image: Pixels, radius: float, rng: Random) -> Pixels:
    """Blur with a disc of `radius` pixels, whose edge is anti-aliased."""
    x, y, radius = _blur_grid(image, radius)
    return _convolve(image, (radius + 0.5 - np.hypot(x, y)).clip(0, 1))


def _motion_blur(image: Pixels, length: float, rng: Random) -> Pixels:
    """Blur along an anti-aliased line of `length` pixels, at a random angle."""
    x, y, half_width = _blur_grid(image, length / 2)
    angle = rng.uniform(0, np.pi)
    along = x * np.cos(angle) + y * np.sin(angle)
    across = y * np.cos(angle) - x * np.sin(angle)
    return _convolve(
        image, (1 - np.abs(across)).clip(0) * (half_width + 0.5 - np.abs(along)).clip(0, 1)
    )


def _noise(image: Pixels, deviation: float, rng: Random) -> Pixels:
    """Add Gaussian noise with a standard deviation of `deviation` grey levels."""
    return _to_uint8(image + deviation * rng.standard_normal(image.shape, np.float32))


def _jpeg(image: Pixels, quality: float, rng: Random) -> Pixels:
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "JPEG", quality=int(quality))
    return np.array(Image.open(encoded))


# Each kind's function, and the value of its second argument at each level. The values are set
# by judgement.
KINDS: dict[str, tuple[Callable[[Pixels, float, Random], Pixels], tuple[float, ...]]] = {
    "low-light": (_low_light, (1 / 8, 1 / 32, 1 / 128)),
    "low-contrast": (_low_contrast, (0.5, 0.25, 0.1)),
    "defocus": (_defocus, (2, 4, 7)),
    "motion-blur": (_motion_blur, (7, 15, 27)),
    "noise": (_noise, (10, 20, 40)),
    "jpeg": (_jpeg, (30, 15, 7)),
}


def parse_corruptions(entries: Iterable[str]) -> list[str]:
    """Expand `KIND`, `KIND:LEVEL`, `all` and `all:LEVEL` into distinct `KIND:LEVEL` strings."""
    corruptions = []
    for entry in entries:
        kind, _, level = (part.strip() for part in entry.lower().partition(":"))
        kind = kind.replace("_", "-").replace(" ", "-")
        if kind not in (*KINDS, "all") or level not in ("", *map(str, LEVELS)):
            hint = "" if kind in KINDS else suggestion(kind, KINDS)
            raise DetbenchError(
                f"--corrupt {entry}: write all or one of {', '.join(KINDS)}, and for one level add "
                f":1, :2 or :3.{hint}"
            )
        kinds = KINDS if kind == "all" else [kind]
        levels = [level] if level else LEVELS
        corruptions += [f"{name}:{number}" for name in kinds for number in levels]
    return list(dict.fromkeys(corruptions))


def corrupted(image: Pixels, corruption: str) -> Pixels:
    """Return the image with a `KIND:LEVEL` corruption applied.

    The random numbers are seeded by the pixels, so every model on every machine sees the same
    corrupted image.
    """
    kind, _, level = corruption.partition(":")
    apply, strengths = KINDS[kind]
    rng = np.random.default_rng(zlib.crc32(np.ascontiguousarray(image).data))
    return apply(image, strengths[int(level) - 1], rng)
