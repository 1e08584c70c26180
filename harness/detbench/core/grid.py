"""Anchor boxes, and the box encoding of YOLOv2 and YOLOv3.

An anchor is a (width, height) in pixels. A box is encoded as the grid cell that holds its centre,
and a code of four numbers relative to that cell and an anchor.
"""

from typing import Any

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.boxes import TINY, cxcywh_to_xyxy, namespace_of, xyxy_to_cxcywh

# Set by judgement: a centre on a cell's edge would have an infinite logit.
MIN_OFFSET_CELLS = 1e-6
# Set by judgement: clustering uses a random sample of at most this many boxes.
MAX_CLUSTERED_BOXES = 20_000
# Set by judgement: how many times the clusters are refined.
CLUSTER_ITERATIONS = 30


def shape_iou(sizes: Any, anchors: Any) -> Floats:
    """Return the (n, k) IoUs of (n, 2) box sizes with (k, 2) anchors that share their centre."""
    sizes = np.asarray(sizes, float)[..., None, :]
    anchors = np.asarray(anchors, float)
    intersection = np.minimum(sizes, anchors).prod(-1)
    overlap: Floats = intersection / np.maximum(
        sizes.prod(-1) + anchors.prod(-1) - intersection, TINY
    )
    return overlap


def assign_anchors(xyxy: Any, anchors: Any) -> Ints:
    """Return, for each xyxy box, the index of the anchor with the highest `shape_iou`."""
    best: Ints = shape_iou(xyxy_to_cxcywh(xyxy)[..., 2:], anchors).argmax(-1)
    return best


def encode(xyxy: Any, anchors: Any, stride: float) -> tuple[Ints, Floats]:
    """Return each xyxy box's cell (column, row) and its code, given one anchor per box.

    `stride` is a cell's side in pixels. The code holds the logits of the centre's x and y offsets
    in the cell, and then the logs of the width and the height over the anchor's.
    """
    box = xyxy_to_cxcywh(xyxy)
    cells, offset = np.divmod(box[..., :2] / stride, 1)
    offset = offset.clip(MIN_OFFSET_CELLS, 1 - MIN_OFFSET_CELLS)
    code = [np.log(offset / (1 - offset)), np.log(box[..., 2:] / np.asarray(anchors))]
    return cells.astype(np.int64), np.concatenate(code, -1)


def decode(codes: Any, cells: Any, anchors: Any, stride: Any) -> Any:
    """Return the xyxy boxes that `encode` turned into these codes. Takes arrays or tensors."""
    xp = namespace_of(codes)
    # 0.5 + tanh(x / 2) / 2 is the sigmoid of x, in a form that cannot overflow.
    centre = (cells + 0.5 + xp.tanh(codes[..., :2] / 2) / 2) * stride
    return cxcywh_to_xyxy(xp.concatenate([centre, xp.exp(codes[..., 2:]) * anchors], -1))


def cluster_anchors(sizes: Any, count: int = 9, seed: int = 0) -> Floats:
    """Cluster (n, 2) box sizes into `count` anchors, and return them smallest first.

    This is k-means with `shape_iou` as the similarity and medians as the centres. It returns fewer
    anchors if there are fewer distinct sizes.
    """
    sizes = np.asarray(sizes, float).reshape(-1, 2)
    sizes = sizes[(sizes > 0).all(1)]
    sizes = np.random.default_rng(seed).permutation(sizes)[:MAX_CLUSTERED_BOXES]
    distinct = np.unique(sizes, axis=0)
    distinct = distinct[np.argsort(distinct.prod(1), kind="stable")]
    if len(distinct) <= count:
        return distinct
    # Start from evenly spaced quantiles of area.
    quantiles = (np.arange(count) + 0.5) / count
    anchors: Floats = distinct[(quantiles * len(distinct)).astype(int)]
    for _ in range(CLUSTER_ITERATIONS):
        nearest = shape_iou(sizes, anchors).argmax(1)
        for anchor in np.unique(nearest):
            anchors[anchor] = np.median(sizes[nearest == anchor], axis=0)
    return anchors[np.argsort(anchors.prod(1), kind="stable")]
