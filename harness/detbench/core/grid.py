"""The classic YOLO box code: an anchor, a grid cell and four numbers."""

from typing import Any

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.boxes import TINY, cxcywh_to_xyxy, namespace_of, xyxy_to_cxcywh

EDGE = 1e-6  # a centre on a cell's edge would have an infinite logit


def shape_iou(sizes: Any, anchors: Any) -> Floats:
    """IoU of (n, 2) sizes with (k, 2) anchors when they share a centre. Returns (n, k)."""
    sizes, anchors = np.asarray(sizes, float)[..., None, :], np.asarray(anchors, float)
    shared = np.minimum(sizes, anchors).prod(-1)
    overlap: Floats = shared / np.maximum(sizes.prod(-1) + anchors.prod(-1) - shared, TINY)
    return overlap


def assign_anchors(xyxy: Any, anchors: Any) -> Ints:
    """The anchor whose shape fits each box best."""
    best: Ints = shape_iou(xyxy_to_cxcywh(xyxy)[..., 2:], anchors).argmax(-1)
    return best


def encode(xyxy: Any, anchors: Any, stride: float) -> tuple[Ints, Floats]:
    """Return each box's cell (column, row) and its code, given one anchor per box.

    The code is the logit of the centre's offset in the cell, then the log of size over anchor.
    """
    box = xyxy_to_cxcywh(xyxy)
    cells, offset = np.divmod(box[..., :2] / stride, 1)
    offset = offset.clip(EDGE, 1 - EDGE)
    code = [np.log(offset / (1 - offset)), np.log(box[..., 2:] / np.asarray(anchors))]
    return cells.astype(np.int64), np.concatenate(code, -1)


def decode(codes: Any, cells: Any, anchors: Any, stride: Any) -> Any:
    """The inverse of `encode`, as xyxy. Takes NumPy arrays or torch tensors."""
    xp = namespace_of(codes)
    centre = (cells + 0.5 + xp.tanh(codes[..., :2] / 2) / 2) * stride  # a sigmoid, overflow-free
    return cxcywh_to_xyxy(xp.concatenate([centre, xp.exp(codes[..., 2:]) * anchors], -1))


def cluster_anchors(sizes: Any, count: int = 9, seed: int = 0) -> Floats:
    """k-means of (n, 2) box sizes under shape IoU, smallest anchor first.

    Gives fewer than `count` when there are fewer distinct sizes.
    """
    sizes = np.asarray(sizes, float).reshape(-1, 2)
    sizes = sizes[(sizes > 0).all(1)]
    sizes = np.random.default_rng(seed).permutation(sizes)[:20_000]
    distinct = np.unique(sizes, axis=0)
    distinct = distinct[np.argsort(distinct.prod(1), kind="stable")]
    if len(distinct) <= count:
        return distinct
    anchors: Floats = distinct[((np.arange(count) + 0.5) / count * len(distinct)).astype(int)]
    for _ in range(30):
        nearest = shape_iou(sizes, anchors).argmax(1)
        for anchor in np.unique(nearest):
            anchors[anchor] = np.median(sizes[nearest == anchor], axis=0)
    return anchors[np.argsort(anchors.prod(1), kind="stable")]
