"""Mask overlaps. pycocotools rasterises and intersects; matching stays ours."""

from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as rle

from detbench.core.arrays import Bools
from detbench.core.dataset import Boxes, Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.metrics.matching import Found, Overlaps, Truth

Rle = dict[str, Any]


def encode_mask(mask: Bools) -> bytes:
    """A boolean (height, width) mask as the JSON of its run-length code."""
    code = rle.encode(np.asfortranarray(mask, np.uint8))
    return msgspec.json.encode({"size": code["size"], "counts": code["counts"].decode()})


def has_masks(dataset: Dataset) -> bool:
    """Whether every object has a segmentation."""
    masks = dataset.objects.masks
    return masks is not None and all(len(mask) > len(b"null") for mask in masks)


def run_lengths(boxes: Boxes, dataset: Dataset, owner: str) -> list[Rle]:
    """Every row's mask as a compressed run-length code of its image's size."""
    codes = []
    for row, image in enumerate(boxes.image):
        width, height = dataset.sizes[image].tolist()
        where = f"{owner} {row + 1} (image {dataset.image_ids[image]!r})"
        raw = b"" if boxes.masks is None else boxes.masks[row]
        shape = msgspec.json.decode(raw) if len(raw) else None
        if not shape:
            raise DetbenchError(f"Mask AP needs a segmentation, and {where} has none")
        if not width or not height:
            raise DetbenchError(f"Mask AP needs the image's width and height for {where}")
        try:
            code = _compress(shape, height, width)
        except Exception as error:  # pycocotools raises bare Exception
            raise DetbenchError(f"The segmentation of {where} is malformed: {error}") from None
        if list(code["size"]) != [height, width]:
            raise DetbenchError(
                f"The mask of {where} has size {code['size']}, not the image's {[height, width]}"
            )
        codes.append(code)
    return codes


def _compress(shape: Any, height: int, width: int) -> Any:
    if isinstance(shape, list):
        # pycocotools would take a first outline of two points for a box.
        outlines = [outline for outline in shape if len(outline) >= 6] or [[0] * 6]
        return rle.merge(rle.frPyObjects(outlines, height, width))
    size = shape["size"]
    return rle.frPyObjects(shape, *size) if isinstance(shape["counts"], list) else shape


def mask_overlaps(predictions: Predictions, truth: Truth, found: Found) -> Overlaps:
    """The IoU of each predicted mask with the objects of its image and class."""
    dataset = predictions.dataset
    objects = run_lengths(dataset.objects, dataset, "annotation")
    predicted: Any = run_lengths(predictions, dataset, "prediction")

    def pair_of(boxes: Boxes, rows: Any) -> Any:
        return boxes.label[rows].astype(np.int64) * len(dataset) + boxes.image[rows]

    object_pairs, pairs = pair_of(dataset.objects, truth.row), pair_of(predictions, found.row)
    row_start = np.zeros(len(predictions), np.int64)
    blocks, filled = [np.zeros(0)], 0
    for pair in np.intersect1d(object_pairs, pairs):
        theirs = slice(*np.searchsorted(object_pairs, [pair, pair + 1]))
        rows = found.row[slice(*np.searchsorted(pairs, [pair, pair + 1]))]
        targets: Any = [objects[row] for row in truth.row[theirs]]
        block = np.asarray(rle.iou([predicted[row] for row in rows], targets, truth.crowd[theirs]))
        row_start[rows] = filled + np.arange(len(rows)) * len(targets)
        blocks.append(block.ravel())
        filled += block.size
    areas = np.array([rle.area(code) for code in predicted], np.float64)
    return Overlaps(np.concatenate(blocks), row_start, areas)
