"""Draw detections on an image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

from detbench.core.arrays import Pixels
from detbench.core.detections import Detections

HUE_STEP_TURNS = 0.618  # the golden ratio, which keeps the hues of neighbouring classes far apart
MAX_CAPTION_CHARACTERS = 80  # set by judgement


def draw_boxes(image: Pixels, detections: Detections, class_names: Sequence[str]) -> Image.Image:
    """Return a copy of the image with each box outlined, and captioned with its class and score."""
    picture = Image.fromarray(image)
    pen = ImageDraw.Draw(picture)
    line_width = max(2, max(image.shape) // 400)
    boxes = zip(
        detections.xyxy.tolist(),
        detections.scores.tolist(),
        detections.labels.tolist(),
        strict=True,
    )
    for (left, top, right, bottom), score, label in reversed(list(boxes)):  # the best box on top
        name = class_names[label]
        colour = _colour(class_names.index(name))  # labels that share a name share a colour
        pen.rectangle((left, top, right, bottom), outline=colour, width=line_width)
        caption = _caption(f"{name} {score:.2f}", colour, 6 * line_width)
        # The caption sits above the box, but is moved to stay inside the image.
        x = max(0, round(min(left, picture.width - caption.width)))
        y = max(0, round(top - caption.height))
        picture.paste(caption, (x, y))
    return picture


def _colour(label: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(label * HUE_STEP_TURNS % 1, 0.6, 1)
    return tuple(round(255 * channel) for channel in rgb)


@lru_cache(1024)
def _caption(text: str, colour: tuple[int, ...], size: int) -> Image.Image:
    """Render black text with a font of `size` pixels on a coloured background."""
    text = text[:MAX_CAPTION_CHARACTERS]
    font = ImageFont.load_default(size)
    caption = Image.new("RGB", (round(font.getlength(text)) + 4, size * 5 // 4 + 1), colour)
    ImageDraw.Draw(caption).text((2, 0), text, "black", font)
    return caption
