"""Compute the IoUs of segmentation masks, for mask AP.

pycocotools rasterises polygons and intersects run-length encodings (RLE). The matching itself is
the same as for boxes.
"""

from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as rle

from detbench.core.arrays import Bools
from detbench.core.dataset import Boxes, Dataset, Predictions
from detbench.core.errors import DetbenchError
from detbench.metrics.matching import (
    MaskOverlaps,
    PredictionsByClass,
    SortedObjects,
    class_image_keys,
)


def encode_mask(mask: Bools) -> bytes:
    """Return a boolean mask of shape (height, width) as the JSON of its compressed RLE."""
    code = rle.encode(np.asfortranarray(mask, np.uint8))
    return msgspec.json.encode({"size": code["size"], "counts": code["counts"].decode()})


def has_masks(dataset: Dataset) -> bool:
    """Return whether every object has a segmentation."""
    masks = dataset.objects.masks
    # Each mask is still JSON, and `null`, `[]` and `{}` are all shorter than any real one.
    return masks is not None and all(len(mask) > len(b"null") for mask in masks)


def compressed_rles(boxes: Boxes, dataset: Dataset, noun: str) -> list[Any]:
    """Return each box's segmentation as a compressed RLE, and check that it fits its image.

    `noun` is what an error calls a box: "annotation" or "prediction".
    """
    codes = []
    for row, image in enumerate(boxes.image):
        width, height = dataset.sizes[image].tolist()
        where = f"{noun} {row + 1} (image {dataset.image_ids[image]!r})"
        raw = b"" if boxes.masks is None else boxes.masks[row]
        segmentation = msgspec.json.decode(raw) if len(raw) else None
        if not segmentation:
            raise DetbenchError(f"Mask AP needs a segmentation, and {where} has none")
        if not width or not height:
            raise DetbenchError(f"Mask AP needs the image's width and height for {where}")
        try:
            code = _compress(segmentation, height, width)
        except Exception as error:  # pycocotools raises bare Exception
            raise DetbenchError(f"The segmentation of {where} is malformed: {error}") from None
        if list(code["size"]) != [height, width]:
            raise DetbenchError(
                f"The mask of {where} has size {code['size']}, not the image's {[height, width]}"
            )
        codes.append(code)
    return codes


def _compress(segmentation: Any, height: int, width: int) -> Any:
    """Convert a list of polygons, a plain RLE or a compressed RLE to a compressed RLE."""
    if isinstance(segmentation, list):
        # Drop polygons of under three points: pycocotools would take two points for a box.
        polygons = [polygon for polygon in segmentation if len(polygon) >= 6] or [[0] * 6]
        return rle.merge(rle.frPyObjects(polygons, height, width))
    size = segmentation["size"]
    is_plain = isinstance(segmentation["counts"], list)
    return rle.frPyObjects(segmentation, *size) if is_plain else segmentation


def mask_overlaps(
    predictions: Predictions, truth: SortedObjects, predicted: PredictionsByClass
) -> MaskOverlaps:
    """Compute the IoU of each predicted mask with every object of the same image and class."""
    dataset = predictions.dataset
    object_masks = compressed_rles(dataset.objects, dataset, "annotation")
    predicted_masks = compressed_rles(predictions, dataset, "prediction")
    # Both sides are sorted by these keys, so each class in each image is one slice of each side.
    object_keys = class_image_keys(dataset.objects, dataset)[truth.row]
    predicted_keys = class_image_keys(predictions, dataset)[predicted.row]

    row_start = np.zeros(len(predictions), np.int64)
    blocks = [np.zeros(0)]
    filled = 0
    for key in np.intersect1d(object_keys, predicted_keys):
        objects = slice(*np.searchsorted(object_keys, [key, key + 1]))
        rows = predicted.row[slice(*np.searchsorted(predicted_keys, [key, key + 1]))]
        targets = [object_masks[row] for row in truth.row[objects]]
        ious = rle.iou([predicted_masks[row] for row in rows], targets, truth.is_crowd[objects])
        row_start[rows] = filled + np.arange(len(rows)) * len(targets)
        blocks.append(np.ravel(ious))
        filled += len(blocks[-1])
    areas = np.array([rle.area(code) for code in predicted_masks], np.float64)
    return MaskOverlaps(np.concatenate(blocks), row_start, areas)
