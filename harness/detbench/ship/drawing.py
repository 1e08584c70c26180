"""Boxes and their names on a copy of an image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

from detbench.core.arrays import Pixels
from detbench.core.detections import Detections

GOLDEN_TURN = 0.618  # of the colour wheel, so that neighbouring classes differ


def drawn(image: Pixels, found: Detections, class_names: Sequence[str]) -> Image.Image:
    picture = Image.fromarray(image)
    pen, line = ImageDraw.Draw(picture), max(2, max(image.shape) // 400)
    rows = zip(found.xyxy.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    for (left, top, right, bottom), score, label in reversed(list(rows)):  # the best on top
        name = class_names[label]
        colour = _colour(class_names.index(name))
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        tag = _tag(f"{name} {score:.2f}", colour, 6 * line)
        corner = min(left, picture.width - tag.width), top - tag.height
        picture.paste(tag, (max(0, round(corner[0])), max(0, round(corner[1]))))
    return picture


def _colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * GOLDEN_TURN % 1, 0.6, 1))


@lru_cache(1024)
def _tag(text: str, colour: tuple[int, ...], size: int) -> Image.Image:
    font = ImageFont.load_default(size)
    tag = Image.new("RGB", (round(font.getlength(text[:80])) + 4, size * 5 // 4 + 1), colour)
    ImageDraw.Draw(tag).text((2, 0), text[:80], "black", font)
    return tag
