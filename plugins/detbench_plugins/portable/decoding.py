"""From a graph's outputs to candidates, as a card's layout says.

Tensors may be torch's, on any device: only the rows that pass the floor are brought over.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

import detbench
from detbench.models.card import Layout

CONFIDENT = 0.25
PLACES = ("boxes", "scores", "labels", "objectness", "count", "image")


@lru_cache(256)
def parse_place(place: str) -> tuple[str, int | slice | None]:
    """A tensor's name, and which of its last axis is meant."""
    if not (found := re.fullmatch(r"(.+)\[(-?\d*)(:)?(-?\d*)\]", place)):
        return place, None
    start, stop = (int(number) if number else None for number in (found[2], found[4]))
    return found[1], slice(start, stop) if found[3] else start


def places_of(layout: Layout) -> dict[str, str]:
    return {role: place for role in PLACES if (place := getattr(layout, role))}


def on_host(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return values.astype(np.float32) if values.dtype == np.float16 else values
    return on_host(values.detach().cpu().numpy() if hasattr(values, "detach") else values.numpy())


def parts_of(layout: Layout, tensors: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One image's share of each place in the layout."""
    parts = {}
    for role, place in places_of(layout).items():
        name, columns = parse_place(place)
        values = (
            tensors[name] if getattr(tensors[name], "is_cuda", False) else on_host(tensors[name])
        )
        values = values if layout.flat and role != "count" else values[index]
        values = values.swapaxes(-1, -2) if layout.transposed else values
        parts[role] = values if columns is None else values[..., columns]
    rows: Any = slice(int(parts.pop("count").reshape(-1)[0]) if "count" in parts else None)
    if "image" in parts:
        rows = np.flatnonzero(on_host(parts.pop("image")) == index)
        rows = slice(None) if len(rows) == len(parts["scores"]) else rows
    return {role: values[rows] for role, values in parts.items()}


def decode(
    layout: Layout,
    parts: Mapping[str, Any],
    canvas: tuple[int, int],
    transform: detbench.Transform,
    score_floor: float,
) -> detbench.Detections:
    """One image's candidates, in the canvas's pixels."""
    floor = max(score_floor, 0)  # a graph marks what is no candidate with a score below 0
    if "labels" in parts:
        scores, labels = on_host(parts["scores"]), on_host(parts["labels"])
        rows = _best(np.where((scores == 0) | (labels < 0), -1, scores), floor, layout.limit)
        scores, labels = scores[rows], labels[rows]
    else:
        rows, labels, scores = _best_pairs(layout, parts, floor)
    if parts["boxes"].ndim == 3:  # a box for each class
        xyxy = _corners(layout, on_host(parts["boxes"][rows, labels]), rows, canvas)
    else:
        distinct, copies = np.unique(rows, return_inverse=True)
        xyxy = _corners(layout, on_host(parts["boxes"][distinct]), distinct, canvas)[copies]
    # YOLO26 may predict a negative size. From a confident box, that shows a misread layout.
    may_collapse = (scores < CONFIDENT) | (layout.box_format == "distances")
    np.maximum(xyxy[:, :2], xyxy[:, 2:], out=xyxy[:, 2:], where=may_collapse[:, None])
    if layout.units != "pixels":
        resized = transform.width * transform.scale_x, transform.height * transform.scale_y
        xyxy *= np.array((canvas[::-1] if layout.units == "canvas" else resized) * 2, np.float32)
    return detbench.Detections(xyxy, scores.astype(np.float32, copy=False), labels)


def _best(scores: Any, floor: float, most: int | None) -> Any:
    """The positions of the best scores that reach the floor, in their own order."""
    if np.isnan(scores.max(initial=0)):  # it would fail every floor and pass for an empty scene
        raise detbench.DetbenchError("The network gave NaN scores")
    passed = np.flatnonzero(scores >= floor)
    if most is None or len(passed) <= most:
        return passed
    return np.sort(passed[np.argpartition(-scores[passed], most)[:most]])


def _best_pairs(layout: Layout, parts: Mapping[str, Any], floor: float) -> tuple[Any, Any, Any]:
    """Rows, labels and scores. The best pairs lie in the rows with the best maxima."""
    table = parts["scores"]
    if layout.activation == "softmax":  # whose last column is "no object"
        table = _softmax(on_host(table))[:, :-1]
    objectness = on_host(parts["objectness"])[:, None] if "objectness" in parts else None

    def scored(values: Any, rows: Any) -> Any:
        values = _sigmoid(values) if layout.activation == "sigmoid" else values
        return values if objectness is None else values * objectness[rows]

    peaks = on_host(table.amax(1) if hasattr(table, "amax") else table.max(1))
    rows = _best(scored(peaks[:, None], slice(None))[:, 0], floor, layout.limit)
    chances = scored(on_host(table[rows]), rows)
    if layout.one_class_per_box:
        return rows, chances.argmax(1), chances.max(1)
    if layout.class_limit and len(rows) > layout.class_limit:
        crowded = np.flatnonzero((chances >= floor).sum(0) > layout.class_limit)
        worse = np.argpartition(-chances.T[crowded], layout.class_limit)[:, layout.class_limit :]
        chances[worse, crowded[:, None]] = -1
    places, labels = np.divmod(_best(chances.ravel(), floor, layout.limit), chances.shape[1])
    return rows[places], labels, chances[places, labels]


def _sigmoid(logits: Any) -> Any:
    return 1 / (1 + np.exp(np.minimum(-logits, 80)))


def _softmax(logits: Any, axis: int = -1) -> Any:
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _corners(layout: Layout, values: Any, rows: Any, canvas: tuple[int, int]) -> Any:
    values = values.astype(np.float32, copy=False)
    if layout.box_format in ("xyxy", "xywh", "cxcywh"):
        convert = getattr(detbench.boxes, f"{layout.box_format}_to_xyxy", np.copy)
        return convert(values)
    cells, strides = (column[rows] for column in grid_cells(canvas, layout.strides))
    if layout.box_format == "yolox":
        centred = np.hstack([values[:, :2] + cells, np.exp(values[:, 2:])])
        return detbench.boxes.cxcywh_to_xyxy(centred * strides)
    if (bins := values.shape[1] // 4) > 1:  # each distance is a distribution over whole strides
        chances = _softmax(np.ascontiguousarray(values.reshape(-1, bins).T), axis=0)
        values = (np.arange(bins, dtype=np.float32)[:, None] * chances).sum(0).reshape(-1, 4)
    return np.hstack([cells + 0.5 - values[:, :2], cells + 0.5 + values[:, 2:]]) * strides


@lru_cache(64)
def grid_cells(canvas: tuple[int, int], strides: tuple[int, ...]) -> tuple[Any, Any]:
    """The x and y of every cell, row by row and level by level; and each one's stride."""
    levels = [np.indices((canvas[0] // s, canvas[1] // s), np.float32) for s in strides]
    cells = np.concatenate([level.reshape(2, -1)[::-1].T for level in levels])
    return cells, np.repeat(np.array(strides, np.float32), [level[0].size for level in levels])[
        :, None
    ]
