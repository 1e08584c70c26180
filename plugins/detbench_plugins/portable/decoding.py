"""Turn a network's output tensors into candidate boxes, as the model card's `Layout` describes.

Candidates are the boxes before NMS. The layout names a "place" for each role, such as the boxes or
the scores: a tensor's name, perhaps with a slice of its last axis, as in `output[0:4]`.

The tensors may be torch's, on any device. Only the rows whose scores pass the minimum are copied to
the host.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

import detbench
from detbench.models.card import Layout

ROLES = ("boxes", "scores", "labels", "objectness", "count", "image")
TRUSTED_SCORE = 0.25  # the usual threshold in applications; such a box must have a valid size
LARGEST_EXPONENT = 80  # float32 overflows just above exp(88)


@lru_cache(256)
def parse_place(place: str) -> tuple[str, int | slice | None]:
    """Split a place such as `output[0:4]` into a name and an index into the last axis."""
    parts = re.fullmatch(r"(.+)\[(-?\d*)(:)?(-?\d*)\]", place)
    if not parts:
        return place, None
    start, stop = (int(number) if number else None for number in (parts[2], parts[4]))
    return parts[1], slice(start, stop) if parts[3] else start


def places_of(layout: Layout) -> dict[str, str]:
    """Return the place of each role that the layout has."""
    return {role: place for role in ROLES if (place := getattr(layout, role))}


def on_host(values: Any) -> Any:
    """Return any runtime's tensor as a NumPy array, with float16 widened to float32."""
    if isinstance(values, np.ndarray):
        return values.astype(np.float32) if values.dtype == np.float16 else values
    return on_host(values.detach().cpu().numpy() if hasattr(values, "detach") else values.numpy())


def parts_of(layout: Layout, tensors: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Cut the values of the batch's image at `index` out of a call's tensors, by role.

    The result has `boxes` and `scores`, and perhaps `labels` and `objectness`, with a row for each
    of that image's predictions. `count` and `image` only say which rows those are.
    """
    parts = {}
    for role, place in places_of(layout).items():
        name, columns = parse_place(place)
        values = tensors[name]
        if not getattr(values, "is_cuda", False):
            values = on_host(values)
        if not layout.flat or role == "count":
            values = values[index]
        if layout.transposed:
            values = values.swapaxes(-1, -2)
        parts[role] = values if columns is None else values[..., columns]

    rows: Any = slice(int(parts.pop("count").reshape(-1)[0]) if "count" in parts else None)
    if "image" in parts:
        rows = np.flatnonzero(on_host(parts.pop("image")) == index)
        rows = slice(None) if len(rows) == len(parts["scores"]) else rows  # which needs no copy
    return {role: values[rows] for role, values in parts.items()}


def decode(
    layout: Layout,
    parts: Mapping[str, Any],
    canvas: tuple[int, int],
    transform: detbench.Transform,
    score_floor: float,
) -> detbench.Detections:
    """Return one image's candidates with a score of at least `score_floor`.

    `parts` comes from `parts_of`. `canvas` is the height and width of the network's input, in whose
    pixels the boxes are returned, as corners.
    """
    minimum = max(score_floor, 0)  # a graph marks an unused row with a score below 0
    if "labels" in parts:
        scores = on_host(parts["scores"])
        labels = on_host(parts["labels"])
        is_unused = (scores == 0) | (labels < 0)
        rows = _top_k(np.where(is_unused, -1, scores), minimum, layout.limit)
        scores = scores[rows]
        labels = labels[rows]
    else:
        rows, labels, scores = _top_row_class_pairs(layout, parts, minimum)

    has_box_per_class = parts["boxes"].ndim == 3
    if has_box_per_class:
        xyxy = _to_xyxy(layout, on_host(parts["boxes"][rows, labels]), rows, canvas)
    else:
        distinct, copies = np.unique(rows, return_inverse=True)
        xyxy = _to_xyxy(layout, on_host(parts["boxes"][distinct]), distinct, canvas)[copies]

    # A weak prediction, or any of YOLO26's, may have a negative size, which becomes 0. In any other
    # box it shows that the layout is wrong, so it is left for the caller's check to refuse.
    may_collapse = (scores < TRUSTED_SCORE) | (layout.box_format == "distances")
    np.maximum(xyxy[:, :2], xyxy[:, 2:], out=xyxy[:, 2:], where=may_collapse[:, None])
    if layout.units != "pixels":
        resized = transform.width * transform.scale_x, transform.height * transform.scale_y
        width, height = canvas[::-1] if layout.units == "canvas" else resized
        xyxy *= np.array([width, height, width, height], np.float32)
    return detbench.Detections(xyxy, scores.astype(np.float32, copy=False), labels)


def _top_k(scores: Any, minimum: float, k: int | None) -> Any:
    """Return the positions of the `k` best scores that reach a minimum, in ascending position."""
    if np.isnan(scores.max(initial=0)):  # NaN fails every minimum, and would pass for no objects
        raise detbench.DetbenchError("The network gave NaN scores")
    passed = np.flatnonzero(scores >= minimum)
    if k is None or len(passed) <= k:
        return passed
    return np.sort(passed[np.argpartition(-scores[passed], k)[:k]])


def _top_row_class_pairs(
    layout: Layout, parts: Mapping[str, Any], minimum: float
) -> tuple[Any, Any, Any]:
    """Return the rows, labels and scores of the best entries in a (rows, classes) table of scores.

    The k best entries lie in the k rows with the best maxima, so only those rows are activated and
    copied to the host.
    """
    table = parts["scores"]
    if layout.activation == "softmax":  # whose last column is "no object"
        table = _softmax(on_host(table))[:, :-1]
    objectness = on_host(parts["objectness"])[:, None] if "objectness" in parts else None

    def final_scores(values: Any, rows: Any) -> Any:
        values = _sigmoid(values) if layout.activation == "sigmoid" else values
        return values if objectness is None else values * objectness[rows]

    row_maxima = on_host(table.amax(1) if hasattr(table, "amax") else table.max(1))
    rows = _top_k(final_scores(row_maxima[:, None], slice(None))[:, 0], minimum, layout.limit)
    scores = final_scores(on_host(table[rows]), rows)
    if layout.one_class_per_box:
        return rows, scores.argmax(1), scores.max(1)
    if layout.class_limit and len(rows) > layout.class_limit:
        crowded = np.flatnonzero((scores >= minimum).sum(0) > layout.class_limit)
        surplus = np.argpartition(-scores.T[crowded], layout.class_limit)[:, layout.class_limit :]
        scores[surplus, crowded[:, None]] = -1
    positions, labels = np.divmod(_top_k(scores.ravel(), minimum, layout.limit), scores.shape[1])
    return rows[positions], labels, scores[positions, labels]


def _sigmoid(logits: Any) -> Any:
    return 1 / (1 + np.exp(np.minimum(-logits, LARGEST_EXPONENT)))


def _softmax(logits: Any, axis: int = -1) -> Any:
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _to_xyxy(layout: Layout, values: Any, rows: Any, canvas: tuple[int, int]) -> Any:
    """Convert boxes from the layout's format to corners. `rows` gives each one's grid cell.

    `yolox` is the centre's offset from the cell and the log of the size. `distances` is left, top,
    right and bottom from the cell's centre. Both are in strides.
    """
    values = values.astype(np.float32, copy=False)
    if layout.box_format in ("xyxy", "xywh", "cxcywh"):
        convert = getattr(detbench.boxes, f"{layout.box_format}_to_xyxy", np.copy)
        return convert(values)
    cells, strides = (column[rows] for column in grid_cells(canvas, layout.strides))
    if layout.box_format == "yolox":
        cxcywh = np.hstack([values[:, :2] + cells, np.exp(values[:, 2:])])
        return detbench.boxes.cxcywh_to_xyxy(cxcywh * strides)
    bins = values.shape[1] // 4
    if bins > 1:  # as in distribution focal loss: each distance is the mean of a softmax over bins
        probabilities = _softmax(np.ascontiguousarray(values.reshape(-1, bins).T), axis=0)
        values = (np.arange(bins, dtype=np.float32)[:, None] * probabilities).sum(0).reshape(-1, 4)
    return np.hstack([cells + 0.5 - values[:, :2], cells + 0.5 + values[:, 2:]]) * strides


@lru_cache(64)
def grid_cells(canvas: tuple[int, int], strides: tuple[int, ...]) -> tuple[Any, Any]:
    """Return the (cells, 2) x and y of every feature map's cells, and their (cells, 1) strides.

    The cells come level by level, and within a level row by row.
    """
    height, width = canvas
    levels = [np.indices((height // stride, width // stride), np.float32) for stride in strides]
    cells = np.concatenate([level.reshape(2, -1)[::-1].T for level in levels])
    cell_strides = np.repeat(np.array(strides, np.float32), [level[0].size for level in levels])
    return cells, cell_strides[:, None]
