"""Seeded independent images that look alike, and videos that are made from a photo."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from helpers.worlds import Shot

SIDE = 256


def _shot(image, boxes, scene=0):
    return Shot(image.convert("RGB"), np.array(boxes, float), np.zeros(len(boxes), int), scene)


def _word(rng, letters):
    return "".join(rng.choice(list(string.ascii_lowercase + string.digits), letters))


def form(rng, template=0, jitter=0.0):
    """A printed form with its own entries, scanned up to `jitter` pixels out of place."""
    image, boxes = Image.new("L", (SIDE, SIDE), 250), []
    pen, printed = ImageDraw.Draw(image), np.random.default_rng(template)
    pen.rectangle([10, 8, printed.integers(90, 246), 24], 60)
    for top in 36 + 26 * np.sort(printed.choice(8, 5, replace=False)):
        left = printed.integers(60, 130)
        pen.text((12, top + 3), _word(printed, 6), 0)
        pen.rectangle([left, top, left + 110, top + 18], outline=0)
        pen.text((left + 4, top + 3), _word(rng, rng.integers(4, 14)), 30)
        boxes.append([left, top, left + 110, top + 18])
    shift = rng.uniform(-jitter, jitter, 2)
    image = image.rotate(0, Image.Resampling.BILINEAR, translate=tuple(shift), fillcolor=250)
    return _shot(image, boxes + np.tile(shift, 2))


def text_page(rng):
    image, boxes = Image.new("L", (SIDE, SIDE), 255), []
    pen = ImageDraw.Draw(image)
    for top in range(20, 220, 56):
        for line in range(4):
            words = [
                _word(rng, rng.integers(2, 8))
                for _ in range(rng.integers(2, 8) if line == 3 else 9)
            ]
            pen.text((20, top + 12 * line), " ".join(words)[:40], 0)
        boxes.append([20, top, 236, top + 48])
    return _shot(image, boxes)


def x_ray(rng):
    """A chest whose build, ribs and tissue vary a little, with one labelled nodule."""
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j] * rng.normal(1, 0.03, (2, 1, 1))
    lungs = np.exp(-((((np.abs(x) - 0.38) / 0.27) ** 2 + (y / 0.65) ** 2) ** 2))
    ribs = np.sin(24 * (y - 0.3 * x**2) + rng.uniform(0, 2))
    tissue = Image.fromarray(rng.normal(0, 4, (20, 20)).astype(np.float32)).resize((SIDE, SIDE))
    pixels = 190 * np.exp(-((x / 0.85) ** 6)) - lungs * (120 - 15 * ribs) + np.array(tissue)
    left, top = rng.integers(60, 180, 2)
    pixels[top : top + 14, left : left + 14] += 20
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    return _shot(image, [[left, top, left + 14, top + 14]])


def product(rng):
    """A box or a bottle in the middle of a white ground, with its own colour and label."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen, half = ImageDraw.Draw(image), rng.uniform([45, 75], [70, 100])
    box = [*(SIDE / 2 - half), *(SIDE / 2 + half)]
    pen.rounded_rectangle(box, rng.choice([4, 40]), tuple(rng.integers(0, 200, 3)))
    top = rng.uniform(80, 140)
    pen.rectangle([95, top, 161, top + rng.uniform(15, 40)], tuple(rng.integers(0, 256, 3)))
    pen.text((100, top + 2), _word(rng, 8), "black")
    return _shot(image.filter(ImageFilter.SMOOTH), [box])


def faint_x_ray(rng):
    """One and the same chest, with only its noise and a faint nodule of its own."""
    y, x = np.mgrid[:SIDE, :SIDE]
    centre = rng.uniform(60, 196, 2)
    nodule = rng.uniform(8, 20) * np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / 50)
    pixels = 120 + 60 * np.cos(x / 20) + 10 * np.sin(y / 5) + nodule + rng.normal(0, 6, x.shape)
    return _shot(Image.fromarray(pixels.astype(np.uint8)), [[*(centre - 10), *(centre + 10)]])


KINDS = {
    "forms": form,
    "scans of three forms": lambda rng: form(rng, rng.integers(3), jitter=2),
    "text pages": text_page,
    "x-rays": x_ray,
    "faint x-rays": faint_x_ray,
    "products": product,
}


def on_white(photo, side=150):
    image, photo = Image.new("RGB", (SIDE, SIDE), "white"), photo.convert("RGB")
    photo.thumbnail((side, side))
    corner = (SIDE - np.array(photo.size)) // 2
    image.paste(photo, tuple(corner))
    return _shot(image, [[*corner, *(corner + photo.size)]])


def with_fixed_labels(shots):
    return [shot._replace(xyxy=shots[0].xyxy, labels=shots[0].labels) for shot in shots]


def camera_move(rng, photo, frames, scene=0, pan=2.0, zoom=0.0):
    """A noisy video of a photo, which pans by pixels and zooms by a share in each frame."""
    photo, shots = photo.convert("RGB").resize((2 * SIDE, 2 * SIDE)), []
    angle, corners = rng.uniform(0, 2 * np.pi), rng.uniform(170, 290, (3, 2))
    boxes = np.hstack([corners, corners + rng.uniform(25, 60, (3, 2))])
    for time in np.arange(frames) - frames / 2:
        centre = SIDE + time * pan * np.array([np.cos(angle), np.sin(angle)])
        half = SIDE / 2 * (1 - zoom) ** time
        view = photo.resize((SIDE, SIDE), box=(*(centre - half), *(centre + half)))
        pixels = (view + rng.normal(0, 3, (SIDE, SIDE, 1))).clip(0, 255).astype(np.uint8)
        xyxy = (boxes - np.tile(centre - half, 2)) * SIDE / 2 / half + rng.normal(0, 0.7, (3, 4))
        shots.append(_shot(Image.fromarray(pixels), xyxy, scene))
    return shots
