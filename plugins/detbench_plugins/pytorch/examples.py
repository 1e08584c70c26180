"""Augmented training examples, made in the same way for every detector family.

Each image is rescaled, shifted and flipped at random. Early in training, some examples are mosaics
of four images, as in YOLOv4 (Bochkovskiy et al. 2020).
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import detbench
from detbench.models.card import Resize
from detbench_plugins.pytorch.detector import letterboxed

LOG_SCALE_JITTER = 0.25  # Set by judgement: the logarithm of the scale varies this far either way.
MOSAIC_SHARE = 0.5  # Set by judgement: the share of the examples that are mosaics.
MOSAIC_BUDGET_SHARE = 0.7  # Set by judgement: mosaics stop once this share of the budget is spent.
MIN_VISIBLE_AREA_SHARE = 0.3  # Set by judgement: a box that is cropped to less is left out.
MIN_BOX_SIDE_PIXELS = 2  # Set by judgement: a thinner box is left out of its batch.
ADVISED_SHARE_KEPT = 0.95  # Set by judgement: a few slivers must not set the size that is advised.
SIZE_STEP_PIXELS = 32  # the coarsest stride of most families
MAX_DEFAULT_SIDE_PIXELS = 1333  # torchvision's default limit on the longer side
IMAGE_CACHE_BYTES = 2 << 30  # Set by judgement: the memory for decoded training images.
PADDING_RGB = (114, 114, 114)  # the grey that YOLO models pad with


class Example(NamedTuple):
    """One augmented image and its objects."""

    image: detbench.Pixels
    xyxy: Tensor
    """(boxes, 4), in the pixels of `image`."""
    labels: Tensor


class TrainingBatch(NamedTuple):
    """Examples as a network's input, with the objects of all the images in one list."""

    pixels: Tensor
    """(images, 3, height, width) RGB, from 0 to 1."""
    image_index: Tensor
    """(boxes,): the image that each box belongs to."""
    xyxy: Tensor
    """(boxes, 4), in the coordinates of `pixels`."""
    labels: Tensor


def collate(resize: Resize, examples: Sequence[Example], device: Any) -> TrainingBatch:
    """Resize and pad examples as a card's `resize` says, and move their boxes to match."""
    batch = letterboxed(resize, [example.image for example in examples], device)
    xyxy = [
        transform.to_network(example.xyxy.numpy())
        for transform, example in zip(batch.transforms, examples, strict=True)
    ]
    box_counts = torch.tensor([len(example.labels) for example in examples], device=device)
    return TrainingBatch(
        pixels=batch.inputs[0],
        image_index=torch.repeat_interleave(box_counts),
        xyxy=torch.from_numpy(np.concatenate(xyxy)).to(device),
        labels=torch.cat([example.labels for example in examples]).to(device),
    )


def check_box_sizes(job: detbench.TrainingJob) -> None:
    """Refuse a size at which most boxes are too small to train on, and report it if some are."""
    data = job.train
    objects = data.objects.take(np.flatnonzero(~data.objects.crowd))
    image_sizes = data.sizes.copy()
    is_size_unknown = image_sizes.min(1) == 0
    for image in np.unique(objects.image[is_size_unknown[objects.image]]):
        image_sizes[image] = detbench.photo_size(data.path_of(image))
    image_sizes = image_sizes[objects.image]  # from here on, every array has a row per box
    longer_sides = image_sizes.max(1)
    xyxy = detbench.boxes.xywh_to_xyxy(objects.xywh).clip(0, np.tile(image_sizes, 2))
    box_sides = (xyxy[:, 2:] - xyxy[:, :2]).min(1)
    input_sides = job.start.size or np.minimum(longer_sides, MAX_DEFAULT_SIDE_PIXELS)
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
        safe_side = MIN_BOX_SIDE_PIXELS * np.exp(LOG_SCALE_JITTER)
        needed = safe_side * longer_sides[has_area] / box_sides[has_area]
        enough = np.quantile(needed[vanishes[has_area]], ADVISED_SHARE_KEPT, method="higher")
        size = SIZE_STEP_PIXELS * math.ceil(enough / SIZE_STEP_PIXELS)
        kept = f"{(needed <= size).sum():,} of the {len(objects):,}"
        message += f" Give --size {size}, which keeps {kept}, or cut the images into tiles."
    if 2 * vanishes.sum() > len(objects):
        raise detbench.DetbenchError(f"{data.name}: {message}")
    job.report(1, message)


class Examples:
    """Draws a job's batches. A batch is seeded by its step, so a resumed job draws the same."""

    def __init__(self, job: detbench.TrainingJob) -> None:
        self._job = job
        self.steps_per_epoch = max(1, len(job.train) // job.batch)
        longer_side = job.start.size or MAX_DEFAULT_SIDE_PIXELS
        self._max_side = round(longer_side * np.exp(LOG_SCALE_JITTER))
        bytes_per_image = 4 * self._max_side**2  # Pillow stores RGB in four bytes
        self._read_cached = lru_cache(IMAGE_CACHE_BYTES // bytes_per_image)(self._read)

    def batch(self, step: int, budget_spent: float) -> list[Example]:
        """Return the examples of one step. `budget_spent`, from 0 to 1, turns mosaics off."""
        job = self._job
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([job.seed, epoch]).permutation(len(job.train))
        random = np.random.default_rng([job.seed, epoch, step_in_epoch])
        indices = order[step_in_epoch * job.batch :][: job.batch].tolist()
        mosaic_share = MOSAIC_SHARE if budget_spent < MOSAIC_BUDGET_SHARE else 0
        return [self._augment(index, random.random() < mosaic_share, random) for index in indices]

    def _read(self, index: int) -> tuple[Image.Image, Any, Any, int]:
        """Return an image, its xyxy boxes, its labels, and the longer side to train it at.

        The image and its boxes are shrunk to the largest size that the scale jitter can ask for.
        """
        data = self._job.train
        image = Image.fromarray(detbench.read_image(data.path_of(index)))
        objects = data.objects.take(
            np.flatnonzero((data.objects.image == index) & ~data.objects.crowd)
        )
        full_size = image.size
        image.thumbnail((self._max_side, self._max_side), Image.Resampling.BILINEAR)
        # Doubling a (width, height) tuple gives one value for each of a box's four coordinates.
        xyxy = detbench.boxes.xywh_to_xyxy(objects.xywh).clip(0, full_size * 2)
        longer_side = self._job.start.size or min(max(full_size), MAX_DEFAULT_SIDE_PIXELS)
        return image, xyxy * np.divide(image.size * 2, full_size * 2), objects.label, longer_side

    def _augment(self, index: int, is_mosaic: bool, random: np.random.Generator) -> Example:
        """Make an example with the shape of image `index`. A mosaic adds three random images."""
        image, _, _, longer_side = self._read_cached(index)
        width, height = (max(2, round(side * longer_side / max(image.size))) for side in image.size)
        canvas = Image.new("RGB", (width, height), PADDING_RGB)
        indices = [index]
        regions = [(0, 0, width, height)]
        if is_mosaic:
            x, y = (round(side * random.uniform(0.3, 0.7)) for side in (width, height))
            regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
            indices += random.integers(len(self._job.train), size=3).tolist()
        pasted = [
            self._paste(canvas, source, np.array(region), random)
            for source, region in zip(indices, regions, strict=True)
        ]
        xyxy, labels = map(np.concatenate, zip(*pasted, strict=True))
        if random.random() < 0.5:
            canvas = canvas.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            xyxy[:, [0, 2]] = width - xyxy[:, [2, 0]]
        return Example(np.array(canvas), torch.tensor(xyxy).float(), torch.tensor(labels).long())

    def _paste(
        self, canvas: Image.Image, index: int, region: Any, random: np.random.Generator
    ) -> tuple[Any, Any]:
        """Paste an image, at a random scale and offset, into an xyxy region of the canvas.

        Return the boxes that stay visible, as xyxy in the canvas's pixels, and their labels.
        """
        image, xyxy, labels, longer_side = self._read_cached(index)
        jitter = np.exp(random.uniform(-LOG_SCALE_JITTER, LOG_SCALE_JITTER))
        zoom = longer_side / max(image.size) * jitter
        size = np.maximum(1, np.rint(np.multiply(image.size, zoom)))
        origin = region[:2] + np.rint((region[2:] - region[:2] - size) * random.random(2))
        scale = np.tile(size / image.size, 2)
        shift = np.tile(origin, 2)

        # Only the part of the image that falls inside the region is resized.
        top_left = np.maximum(origin, region[:2])
        bottom_right = np.minimum(origin + size, region[2:])
        crop = ((np.concatenate([top_left, bottom_right]) - shift) / scale).clip(0, image.size * 2)
        patch_size = (bottom_right - top_left).astype(int).tolist()
        patch = image.resize(patch_size, Image.Resampling.BILINEAR, crop.tolist())
        canvas.paste(patch, top_left.astype(int).tolist())

        moved = xyxy * scale + shift
        visible = moved.clip(np.tile(top_left, 2), np.tile(bottom_right, 2))
        sides = visible[:, 2:] - visible[:, :2]
        min_areas = MIN_VISIBLE_AREA_SHARE * (moved[:, 2:] - moved[:, :2]).prod(1)
        is_kept = (sides.min(1) >= MIN_BOX_SIDE_PIXELS) & (sides.prod(1) >= min_areas)
        return visible[is_kept], labels[is_kept]
