"""torchvision's detectors. The models' own parts do the work; the final NMS is the harness's."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList

import detbench
from detbench import Batch, Detections
from detbench_plugins.detectors.torchvision_models import make_room, restore, set_input_size
from detbench_plugins.pytorch.detector import (
    Network,
    TorchDetector,
    as_planes,
    best_pairs,
    round_up,
    sigmoid,
)

Grids = tuple[tuple[int, ...], ...]


def load(builder: str, options: detbench.LoadOptions) -> TorchDetector:
    return DenseDetector.load(builder, options)


class TorchvisionDetector(TorchDetector):
    """The preprocessing and anchors that all the families share."""

    def __init__(self, model: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, options)
        mean, std = (
            torch.tensor(values, device=self.device)[:, None, None]
            for values in (model.transform.image_mean, model.transform.image_std)
        )
        self._gain, self._offset = 1 / (255 * std), -mean / std
        self._anchors = lru_cache(8)(self._make_anchors)
        self.networks_ignore_size = not model.transform.fixed_size

    @classmethod
    def load(cls, builder: str, options: detbench.LoadOptions) -> Self:
        model, card, notes = restore(builder, options)
        set_input_size(model, options.size or card.size)
        make_room(model, options.max_detections or 0)
        detector = cls(model, options)
        detector.class_names, detector.notes = card.class_names, notes
        detector.input_size = options.size or card.size or max(model.transform.fixed_size or [0])
        return detector

    def preprocess(self, images: Sequence[detbench.Pixels]) -> Batch:
        sizes = [self._resized(*image.shape[:2]) for image in images]
        step = self.model.transform.size_divisible
        shape = [round_up(max(sides), step) for sides in zip(*sizes, strict=True)]
        pixels = torch.zeros((len(images), *shape, 3), device=self.device).permute(0, 3, 1, 2)
        transforms = []
        for canvas, image, (height, width) in zip(pixels, images, sizes, strict=True):
            planes = as_planes(image, self.device).unsqueeze(0).float()
            resized = torch.nn.functional.interpolate(planes, (height, width), mode="bilinear")
            torch.addcmul(self._offset, resized[0], self._gain, out=canvas[:, :height, :width])
            rows, columns = image.shape[:2]
            transforms.append(detbench.Transform(columns, rows, width / columns, height / rows))
        return Batch((pixels,), transforms)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        rule = self.model.transform
        if rule.fixed_size:
            return rule.fixed_size[1], rule.fixed_size[0]
        scale = min(rule.min_size[-1] / min(height, width), rule.max_size / max(height, width))
        return max(1, int(height * scale)), max(1, int(width * scale))

    def anchors(self, batch: Batch, levels: Sequence[Tensor]) -> Sequence[Tensor]:
        """The anchors of each level, given any tensors that end in the levels' shapes."""
        grids = tuple(tuple(level.shape[-2:]) for level in levels)
        return self._anchors(tuple(batch.inputs[0].shape[-2:]), grids)

    def _make_anchors(self, shape: tuple[int, ...], grids: Grids) -> Sequence[Tensor]:
        generator = getattr(self.model, "rpn", self.model).anchor_generator
        image, *levels = (
            torch.empty((1, 0, *sides), device=self.device) for sides in (shape, *grids)
        )
        [anchors] = generator(ImageList(image, [shape]), levels)
        per_place = zip(grids, generator.num_anchors_per_location(), strict=True)
        return tuple(
            anchors.split([rows * columns * count for (rows, columns), count in per_place])
        )


def clipped(xyxy: Tensor, transform: detbench.Transform) -> Tensor:
    """Boxes cut off at the edges of the resized image, before its padding."""
    width, height = (
        round(transform.width * transform.scale_x),
        round(transform.height * transform.scale_y),
    )
    return torch.minimum(xyxy.clamp(min=0), xyxy.new_tensor([width, height, width, height]))


def _dense_network(model: Any, pixels: Tensor) -> tuple[Tensor, ...]:
    levels = list(model.backbone(pixels).values())
    head = model.head(levels)
    centreness = head.get("bbox_ctrness", head["cls_logits"][:, :1, :1])
    # One channel of each level carries its shape out of an exported network.
    return (
        head["cls_logits"],
        head["bbox_regression"],
        centreness,
        *(level[:, 0] for level in levels),
    )


class DenseDetector(TorchvisionDetector):
    """RetinaNet, FCOS, SSD and SSDLite."""

    def __init__(self, model: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, options)
        self.use_networks(model=Network(model, _dense_network))
        self.dynamic_axes = {"model": [[] if model.transform.fixed_size else [2, 3]]}
        self.recipe = detbench.Recipe(
            "greedy", model.nms_thresh, model.score_thresh, model.detections_per_img
        )

    def decode(self, outputs: Any, batch: Batch, score_floor: float) -> list[Detections]:
        logits, offsets, centreness, *levels = outputs
        anchors = self.anchors(batch, levels)
        coder, all_anchors, found = self.model.box_coder, torch.cat(list(anchors)), []
        for index, transform in enumerate(batch.transforms):
            if isinstance(self.model, detection.ssd.SSD):
                rows, labels, scores = self._best_per_class(logits[index], score_floor)
            else:
                rows, labels, scores = self._best_per_level(
                    logits[index], centreness[index], anchors, score_floor
                )
            decode = getattr(coder, "decode_single", coder.decode)  # FCOS's has only the latter
            xyxy = decode(offsets[index, rows], all_anchors[rows])
            found.append(Detections(clipped(xyxy, transform), scores, labels))
        return found

    def _best_per_level(
        self, logits: Tensor, centreness: Tensor, anchors: Sequence[Tensor], floor: float
    ) -> list[Tensor]:
        parts, start = [], 0
        for level in anchors:
            span = slice(start, start + len(level))

            def with_centreness(values: Tensor, rows: Any, span: slice = span) -> Tensor:
                return (values.sigmoid() * centreness[span][rows].sigmoid()).sqrt()

            activate = with_centreness if isinstance(self.model, detection.FCOS) else sigmoid
            rows, *rest = best_pairs(logits[span], activate, floor, self.model.topk_candidates)
            parts.append((rows + start, *rest))
            start = span.stop
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def _best_per_class(self, logits: Tensor, floor: float) -> list[Tensor]:
        chances = logits.softmax(1)[:, 1:].T
        labels = (~(chances.amax(1) < floor)).nonzero()[:, 0]  # lets NaN through, to be reported
        scores, rows = chances[labels].topk(min(self.model.topk_candidates, len(logits)))
        passed = ~(scores < floor)
        return [rows[passed], (labels[:, None] + 1).expand_as(rows)[passed], scores[passed]]
