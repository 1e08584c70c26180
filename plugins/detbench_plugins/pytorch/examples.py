"""Training images, the same for every family: flipped, rescaled, shifted, and in mosaics."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import detbench

JITTER = 0.25  # the scale's logarithm goes this far either way
MOSAIC_SHARE, MOSAICS_UNTIL = 0.5, 0.7  # of the images; of the budget
LEAST_SHOWN = 0.3  # of a box's area
MIN_BOX_SIDE_PIXELS = 2  # chosen: a thinner box is left out of its batch
ADVISED_SHARE_KEPT = 0.95  # chosen: a few slivers must not set the size that is advised
SIZE_STEP_PIXELS = 32  # the coarsest stride of most families
LARGEST, KEPT_BYTES, GREY = 1333, 2 << 30, (114, 114, 114)


class Example(NamedTuple):
    image: detbench.Pixels
    xyxy: Tensor
    labels: Tensor


def check_box_sizes(job: detbench.TrainingJob) -> None:
    """Refuse a size at which most boxes are too small to train on, and report it if some are."""
    data = job.train
    objects = data.objects.take(np.flatnonzero(~data.objects.crowd))
    sizes = data.sizes.copy()
    for image in np.unique(objects.image[sizes.min(1)[objects.image] == 0]):
        sizes[image] = detbench.photo_size(data.path_of(image))
    sizes = sizes[objects.image]
    longer_sides = sizes.max(1)
    xyxy = detbench.boxes.xywh_to_xyxy(objects.xywh).clip(0, np.tile(sizes, 2))
    box_sides = (xyxy[:, 2:] - xyxy[:, :2]).min(1)
    input_sides = job.start.size or np.minimum(longer_sides, LARGEST)
    vanishes = box_sides * input_sides < MIN_BOX_SIDE_PIXELS * longer_sides
    if not vanishes.any():
        return
    where = f"--size {job.start.size}" if job.start.size else "the default size"
    message = (
        f"{vanishes.sum():,} of the {len(objects):,} training boxes are under "
        f"{MIN_BOX_SIDE_PIXELS} px at {where}, and vanish from training."
    )
    for label in np.setdiff1d(objects.label, objects.label[~vanishes]):
        message += f" That is every box of {data.class_names[label]!r}."
    has_area = box_sides > 0
    if (vanishes & has_area).any():
        # These sizes keep a box even where the scale jitter shrinks its image the most.
        needed = MIN_BOX_SIDE_PIXELS * np.exp(JITTER) * longer_sides[has_area] / box_sides[has_area]
        enough = np.quantile(needed[vanishes[has_area]], ADVISED_SHARE_KEPT, method="higher")
        size = SIZE_STEP_PIXELS * math.ceil(enough / SIZE_STEP_PIXELS)
        kept = f"{(needed <= size).sum():,} of the {len(objects):,}"
        message += f" Give --size {size}, which keeps {kept}, or cut the images into tiles."
    if 2 * vanishes.sum() > len(objects):
        raise detbench.DetbenchError(f"{data.name}: {message}")
    job.report(1, message)


class Examples:
    """A batch depends only on its step, so a job that is resumed draws the same."""

    def __init__(self, job: detbench.TrainingJob) -> None:
        self._data, self._seed, self._batch = job.train, job.seed, job.batch
        self._size, self.per_epoch = job.start.size, max(1, len(job.train) // job.batch)
        self._side = round((self._size or LARGEST) * np.exp(JITTER))
        self._decoded = lru_cache(KEPT_BYTES // (4 * self._side**2))(self._decode)

    def batch(self, step: int, spent: float) -> list[Example]:
        epoch, place = divmod(step, self.per_epoch)
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._data))
        random = np.random.default_rng([self._seed, epoch, place])
        positions = order[place * self._batch :][: self._batch].tolist()
        share = MOSAIC_SHARE if spent < MOSAICS_UNTIL else 0
        return [self._example(at, random.random() < share, random) for at in positions]

    def _decode(self, position: int) -> tuple[Image.Image, Any, Any, int]:
        """No larger than it will be needed; its boxes and labels; and its longer side to be."""
        picture, objects = (
            Image.fromarray(detbench.read_image(self._data.path_of(position))),
            self._data.objects,
        )
        own = objects.take(np.flatnonzero((objects.image == position) & ~objects.crowd))
        full = picture.size
        picture.thumbnail((self._side, self._side), Image.Resampling.BILINEAR)
        xyxy = detbench.boxes.xywh_to_xyxy(own.xywh).clip(0, full * 2)
        longer = self._size or min(max(full), LARGEST)
        return picture, xyxy * np.divide(picture.size * 2, full * 2), own.label, longer

    def _example(self, position: int, is_mosaic: bool, random: np.random.Generator) -> Example:
        picture, _, _, longer = self._decoded(position)
        width, height = (max(2, round(side * longer / max(picture.size))) for side in picture.size)
        canvas, parts = Image.new("RGB", (width, height), GREY), [(position, (0, 0, width, height))]
        if is_mosaic:
            x, y = (round(side * random.uniform(0.3, 0.7)) for side in (width, height))
            quarters = (0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)
            parts = list(
                zip(
                    [position, *random.integers(len(self._data), size=3).tolist()],
                    quarters,
                    strict=True,
                )
            )
        pasted = [self._paste(canvas, at, np.array(region), random) for at, region in parts]
        xyxy, labels = map(np.concatenate, zip(*pasted, strict=True))
        if random.random() < 0.5:
            canvas = canvas.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            xyxy = xyxy[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0] * 2
        return Example(np.array(canvas), torch.tensor(xyxy).float(), torch.tensor(labels).long())

    def _paste(
        self, canvas: Image.Image, position: int, region: Any, random: np.random.Generator
    ) -> tuple[Any, Any]:
        """Fill as much of a region as a rescaled image can. Gives the boxes that show."""
        picture, xyxy, labels, longer = self._decoded(position)
        zoom = longer / max(picture.size) * np.exp(random.uniform(-JITTER, JITTER))
        size = np.maximum(1, np.rint(np.multiply(picture.size, zoom)))
        corner = region[:2] + np.rint((region[2:] - region[:2] - size) * random.random(2))
        low, high = np.maximum(corner, region[:2]), np.minimum(corner + size, region[2:])
        scale, shift = np.tile(size / picture.size, 2), np.tile(corner, 2)
        source = ((np.concatenate([low, high]) - shift) / scale).clip(0, picture.size * 2)
        part = picture.resize(
            (high - low).astype(int).tolist(), Image.Resampling.BILINEAR, source.tolist()
        )
        canvas.paste(part, low.astype(int).tolist())
        whole = xyxy * scale + shift
        shown = whole.clip(np.tile(low, 2), np.tile(high, 2))
        sides, areas = shown[:, 2:] - shown[:, :2], (whole[:, 2:] - whole[:, :2]).prod(1)
        stays = (sides.min(1) >= MIN_BOX_SIDE_PIXELS) & (sides.prod(1) >= LEAST_SHOWN * areas)
        return shown[stays], labels[stays]
