"""ultralytics models under their validation recipe, which is the one behind their published AP."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cv2
import torch
from torch import Tensor

import detbench
from detbench import Batch, Detections
from detbench_plugins.detectors.ultralytics_models import DEFAULT_SIZE, restore
from detbench_plugins.pytorch.detector import (
    Network,
    TorchDetector,
    best_pairs,
    round_up,
    sigmoid,
)
from detbench_plugins.pytorch.letterbox import centred

SCORE_FLOOR, NMS_IOU, KEPT, CANDIDATES = 0.001, 0.7, 300, 30_000


def load(name: str, options: detbench.LoadOptions) -> TorchDetector:
    model, card, notes = restore(name, options)
    is_detr = type(model.model[-1]).__name__ == "RTDETRDecoder"
    detector = (RtDetr if is_detr else Yolo)(
        model, options, options.size or card.size or DEFAULT_SIZE
    )
    detector.class_names, detector.notes = card.class_names, notes
    return detector


def _resized(image: detbench.Pixels, height: int, width: int) -> Tensor:
    small = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return torch.from_numpy(small).permute(2, 0, 1)


def letterbox(
    images: Sequence[detbench.Pixels], size: int, stride: int, device: torch.device
) -> Batch:
    """Sides round up, and the canvas has at least half a stride to spare."""
    resized, canvases = [], []
    for image in images:
        sides, longer = image.shape[:2], max(image.shape[:2])
        resized.append(_resized(image, *(min(math.ceil(s * (size / longer)), size) for s in sides)))
        canvases.append([round_up(side / longer * size + stride / 2, stride) for side in sides])
    return centred(images, resized, [max(sides) for sides in zip(*canvases, strict=True)], device)


def _raw_head(model: Any, pixels: Tensor) -> tuple[Tensor, ...]:
    raw = model(pixels)
    raw = raw.get("one2one", raw)
    return raw["scores"], raw["boxes"]


class Yolo(TorchDetector):
    """Boxes are decoded outside the network: only for candidates, and always in fp32."""

    def __init__(self, model: Any, options: detbench.LoadOptions, size: int) -> None:
        self._head = model.model[-1]
        nms_free = getattr(self._head, "one2one_cv2", None) is not None
        if nms_free:
            model.end2end = True  # before fuse(), which deletes the head that is not in use
        super().__init__(model.eval().fuse(verbose=False), options)
        self._head.training = True  # this flag alone makes the head return its raw outputs
        self._strides = [int(stride) for stride in self._head.stride]
        self.input_size = self._size = round_up(size, max(self._strides))
        self._most = max(KEPT if nms_free else CANDIDATES, options.max_detections or 0)
        self._places = lru_cache(64)(self._make_places)
        self.use_networks(model=Network(model, _raw_head))
        self.dynamic_axes, self.networks_ignore_size = {"model": [[2, 3]]}, True
        self.recipe = detbench.Recipe("none" if nms_free else "greedy", NMS_IOU, SCORE_FLOOR, KEPT)

    def preprocess(self, images: Sequence[detbench.Pixels]) -> Batch:
        return letterbox(images, self._size, max(self._strides), self.device)

    def decode(self, outputs: Any, batch: Batch, score_floor: float) -> list[Detections]:
        centres, strides = self._places(*batch.inputs[0].shape[2:])
        found = []
        for logits, codes in zip(*outputs, strict=True):
            rows, labels, scores = best_pairs(logits.T, sigmoid, score_floor, self._most)
            places, place_of_row = rows.unique_consecutive(return_inverse=True)
            reach = codes[:, places]  # to the left, top, right and bottom edge, in strides
            if self._head.reg_max > 1:  # each is a distribution over whole strides
                bins = torch.arange(self._head.reg_max, device=self.device, dtype=reach.dtype)
                reach = bins @ reach.unflatten(0, (4, -1)).softmax(1)
            xyxy = torch.cat([centres[places] - reach[:2].T, centres[places] + reach[2:].T], 1)
            found.append(Detections((xyxy * strides[places])[place_of_row], scores, labels))
        return found

    def _make_places(self, height: int, width: int) -> tuple[Tensor, Tensor]:
        from ultralytics.utils.tal import make_anchors

        levels = [
            torch.empty((1, 0, height // s, width // s), device=self.device) for s in self._strides
        ]
        centres, strides = make_anchors(levels, self._strides, 0.5)
        return centres, strides


class RtDetr(TorchDetector):
    def __init__(self, model: Any, options: detbench.LoadOptions, size: int) -> None:
        super().__init__(model.eval().fuse(verbose=False), options)
        self.input_size = self._size = round_up(size, 32)
        self.use_networks(model=Network(model, lambda model, pixels: (model(pixels)[0],)))
        self.recipe = detbench.Recipe("none", NMS_IOU, SCORE_FLOOR, KEPT)

    def preprocess(self, images: Sequence[detbench.Pixels]) -> Batch:
        square = self._size, self._size
        batch = centred(images, [_resized(image, *square) for image in images], square, self.device)
        return Batch(
            batch.inputs, [transform._replace(clip=False) for transform in batch.transforms]
        )

    def decode(self, outputs: Any, batch: Batch, score_floor: float) -> list[Detections]:
        passed = [rows[~(rows[:, 4] < score_floor)] for rows in outputs[0]]
        to_corners = detbench.boxes.cxcywh_to_xyxy
        return [Detections(to_corners(r[:, :4]) * self._size, r[:, 4], r[:, 5]) for r in passed]
