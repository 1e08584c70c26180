"""Seeded sets whose images are related: videos, augmented copies, a fixed camera."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

import detbench
from helpers.scenes import COLOURS

WIDTH, HEIGHT = 160, 120


class Shot(NamedTuple):
    image: Image.Image
    xyxy: np.ndarray
    labels: np.ndarray
    scene: int = 0


def backdrop(rng, flat=False):
    if flat:
        return Image.new("RGB", (WIDTH, HEIGHT), (40, 40, 40))
    blotches = rng.integers(0, 96, (9, 12, 3), np.uint8)
    return Image.fromarray(blotches).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)


def place_objects(rng, most=4):
    count = rng.integers(1, most + 1)
    sizes = rng.uniform(16, 40, (count, 2))
    corners = rng.uniform(0, 1, (count, 2)) * ([WIDTH, HEIGHT] - sizes)
    return np.hstack([corners, corners + sizes]), rng.integers(0, 3, count)


def draw(rng, background, xyxy, labels, scene=0):
    pixels = np.array(background, float)
    for (left, top, right, bottom), label in zip(xyxy.round().astype(int), labels, strict=True):
        pixels[top:bottom, left:right] = 30 + 200 * (np.arange(3) == label)
    noisy = (pixels + rng.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)
    return Shot(Image.fromarray(noisy), xyxy.round(), labels, scene)


def stills(rng, count, background=None, most=4):
    """Independent images, each with a background of its own unless one is given."""
    return [
        draw(rng, background or backdrop(rng), *place_objects(rng, most), scene)
        for scene in range(count)
    ]


def video(rng, frames, scene=0, background=None, speed=1.5):
    """Objects that drift, and bounce off the edges."""
    background, (xyxy, labels) = background or backdrop(rng), place_objects(rng)
    velocity, sizes = rng.normal(0, speed, (len(labels), 2)), xyxy[:, 2:] - xyxy[:, :2]
    room, shots = [WIDTH, HEIGHT] - sizes, []
    for frame in range(frames):
        corners = room - np.abs((xyxy[:, :2] + frame * velocity) % (2 * room) - room)
        shots.append(draw(rng, background, np.hstack([corners, corners + sizes]), labels, scene))
    return shots


def augmented(rng, shot, crop=0.1):
    """A copy that is cropped a little, relit and perhaps mirrored."""
    size = np.array(shot.image.size * 2)
    window = size * ([0, 0, 1, 1] + rng.uniform(0, crop / 2, 4) * [1, 1, -1, -1])
    image = shot.image.resize(shot.image.size, box=tuple(window))
    zoom = size[:2] / (window[2:] - window[:2])
    xyxy = ((shot.xyxy - np.tile(window[:2], 2)) * np.tile(zoom, 2)).clip(0, size)
    if rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        xyxy = xyxy[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + size * [1, 0, 1, 0]
    relit = ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.1))
    return shot._replace(image=relit, xyxy=xyxy)


def shuffled(rng, shots):
    return [shots[index] for index in rng.permutation(len(shots))]


def save(shots, file, field=None, suffix="jpg"):
    """Write shots as a COCO file, with the images beside it, and load that."""
    file = Path(file)
    (file.parent / file.stem).mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number, shot in enumerate(shots):
        name = f"{file.stem}/{number}.{suffix}"
        shot.image.save(file.parent / name, quality=90)
        entry = {"id": number, "file_name": name, "width": shot.image.width}
        images.append(
            entry | {"height": shot.image.height} | ({field: shot.scene} if field else {})
        )
        for box, label in zip(detbench.boxes.xyxy_to_xywh(shot.xyxy), shot.labels, strict=True):
            row = {"image_id": number, "category_id": int(label), "bbox": box.tolist()}
            annotations.append(row)
    names = [*COLOURS, *range(3, 1 + max(max(shot.labels, default=0) for shot in shots))]
    categories = [{"id": label, "name": str(name)} for label, name in enumerate(names)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    file.write_text(json.dumps(content))
    return detbench.load_dataset(file)
