"""Faster R-CNN and Mask R-CNN: two or three networks, with the proposal step between."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.roi_heads import paste_masks_in_image

import detbench
from detbench import Batch, Detections
from detbench_plugins.detectors.torchvision import TorchvisionDetector, clipped
from detbench_plugins.pytorch.detector import Network, best_pairs

SMALLEST_BOX = 0.01


def load(builder: str, options: detbench.LoadOptions) -> detbench.Detector:
    return RegionDetector.load(builder, options)


class Pyramid(NamedTuple):
    """One image's feature maps as a single table of (places, channels)."""

    table: Tensor
    grids: Sequence[Sequence[int]]
    input_height: int


class Regions(NamedTuple):
    pyramid: Pyramid
    proposals: Tensor
    logits: Tensor
    offsets: Tensor


def _trunk(levels_pooled: int, model: Any, pixels: Tensor) -> tuple[Tensor, ...]:
    levels = list(model.backbone(pixels).values())
    objectness, offsets = model.rpn.head(levels)
    table = torch.cat(
        [level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels[:levels_pooled]], 1
    )
    return table, *objectness, *offsets


def _box_head(heads: Any, pooled: Tensor) -> tuple[Tensor, ...]:
    if isinstance(heads.box_head, TwoMLPHead):
        pooled = pooled.permute(0, 2, 3, 1)  # its first layer was reordered to match
    return tuple(heads.box_predictor(heads.box_head(pooled)))


def _mask_head(heads: Any, pooled: Tensor) -> tuple[Tensor, ...]:
    return (heads.mask_predictor(heads.mask_head(pooled)),)


class RegionDetector(TorchvisionDetector):
    def __init__(self, model: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, options)
        heads = model.roi_heads
        if isinstance(heads.box_head, TwoMLPHead):
            weight = heads.box_head.fc6.weight
            by_place = weight.unflatten(1, (model.backbone.out_channels, -1)).transpose(1, 2)
            heads.box_head.fc6.weight = nn.Parameter(by_place.flatten(1).contiguous(), False)
        self._levels_pooled = len(model.rpn.anchor_generator.sizes) - 1  # the last only proposes
        networks = {
            "trunk": Network(model, partial(_trunk, self._levels_pooled)),
            "boxes": Network(heads, _box_head),
        }
        if heads.has_mask():
            networks["masks"] = Network(heads, _mask_head)
        self.use_networks(**networks)
        self.dynamic_axes = {"trunk": [[2, 3]], "boxes": [[0]], "masks": [[0]]}
        self.recipe = detbench.Recipe(
            "greedy", heads.nms_thresh, heads.score_thresh, heads.detections_per_img
        )

    def forward(self, batch: Batch) -> list[Regions]:
        table, *rest = self.networks["trunk"](*batch.inputs)
        objectness, offsets = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        anchors = self.anchors(batch, objectness)
        grids = [level.shape[-2:] for level in objectness[: self._levels_pooled]]
        found = []
        for index, transform in enumerate(batch.transforms):
            of_image = ([level[index] for level in levels] for levels in (objectness, offsets))
            proposals = self._propose(anchors, transform, *of_image)
            pyramid = Pyramid(table[index], grids, batch.inputs[0].shape[2])
            pooler = self.model.roi_heads.box_roi_pool
            found.append(
                Regions(pyramid, proposals, *self._run("boxes", pooler, pyramid, proposals))
            )
        return found

    def _propose(
        self,
        anchors: Sequence[Tensor],
        transform: detbench.Transform,
        objectness: Sequence[Tensor],
        offsets: Sequence[Tensor],
    ) -> Tensor:
        rpn, parts = self.model.rpn, []
        for level, (boxes, logits, codes) in enumerate(
            zip(anchors, objectness, offsets, strict=True)
        ):
            best, rows = (
                logits.permute(1, 2, 0).flatten().topk(min(rpn.pre_nms_top_n(), len(boxes)))
            )
            codes = codes.permute(1, 2, 0).reshape(-1, 4)
            parts.append((codes[rows], boxes[rows], best.sigmoid(), torch.full_like(rows, level)))
        codes, boxes, scores, levels = (torch.cat(column) for column in zip(*parts, strict=True))
        xyxy = clipped(rpn.box_coder.decode_single(codes, boxes), transform)
        large = ~(xyxy[:, 2:] - xyxy[:, :2] < rpn.min_size).any(1)
        kept = detbench.nms(
            Detections(xyxy[large], scores[large], levels[large]),
            iou=rpn.nms_thresh,
            score_floor=rpn.score_thresh,
            max_detections=rpn.post_nms_top_n(),
        )
        return torch.from_numpy(kept.xyxy).to(self.device)

    def _run(self, name: str, pooler: Any, pyramid: Pyramid, boxes: Tensor) -> list[Tensor]:
        some = boxes if len(boxes) else boxes.new_zeros((1, 4))  # not every runtime takes no rows
        outputs = self.networks[name](align_regions(pyramid, some, pooler))
        return [output[: len(boxes)] for output in outputs]

    def decode(self, outputs: Any, batch: Batch, score_floor: float) -> list[Detections]:
        found = []
        for regions, transform in zip(outputs, batch.transforms, strict=True):
            chances = regions.logits.softmax(1)[:, 1:]
            rows, labels, scores = best_pairs(chances, lambda p, _: p, score_floor, chances.numel())
            codes = regions.offsets.unflatten(1, (-1, 4))[rows, labels + 1]
            xyxy = self.model.roi_heads.box_coder.decode_single(codes, regions.proposals[rows])
            xyxy = clipped(xyxy, transform)
            large = (xyxy[:, 2:] - xyxy[:, :2] >= SMALLEST_BOX).all(1)
            found.append(Detections(xyxy[large], scores[large], labels[large] + 1))
        return found

    def finish(self, kept: Detections, outputs: Any, batch: Batch, index: int) -> Detections:
        final = super().finish(kept, outputs, batch, index)
        if "masks" not in self.networks:
            return final
        boxes, pooler = torch.from_numpy(kept.xyxy), self.model.roi_heads.mask_roi_pool
        [logits] = self._run("masks", pooler, outputs[index].pyramid, boxes.to(self.device))
        chances = logits[torch.arange(len(kept)), torch.from_numpy(kept.labels)].sigmoid().cpu()
        shape = int(batch.transforms[index].height), int(batch.transforms[index].width)
        final.masks = np.zeros((len(kept), *shape), bool)
        for row, box in enumerate(torch.from_numpy(final.xyxy)):  # as floats, all at once is GBs
            pasted = paste_masks_in_image(chances[row][None, None], box[None], shape)
            final.masks[row] = pasted[0, 0] > 0.5
        return final


def align_regions(pyramid: Pyramid, boxes: Tensor, pooler: Any) -> Tensor:
    """Multi-scale RoIAlign (He et al. 2017) as weighted sums of table rows.

    Gives (boxes, channels, side, side), many times faster than torchvision's kernel on a CPU.
    """
    side, samples = pooler.output_size[0], pooler.sampling_ratio
    octaves = [round(math.log2(pyramid.input_height / rows)) for rows, _ in pyramid.grids]
    extent = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt() / pooler.canonical_scale
    octave = (pooler.canonical_level + extent.log2() + 1e-6).floor().clamp(octaves[0], octaves[-1])
    level = (octave - octaves[0]).long()
    grids = torch.tensor(pyramid.grids, device=boxes.device, dtype=torch.int32)
    starts = (grids.prod(1).cumsum(0) - grids.prod(1)).int()[level]
    limit = grids.flip(1)[level][:, :, None]  # (boxes, x and y, 1)

    scaled = boxes * (2**-octave)[:, None]
    length = (scaled[:, 2:] - scaled[:, :2]).clamp(min=1)
    steps = (torch.arange(side * samples, device=boxes.device) + 0.5) / (side * samples)
    points = scaled[:, :2, None] + length[:, :, None] * steps
    inside = (points <= limit) / samples
    points = torch.minimum(points, limit - 1)
    below = points.int()
    share = points - below
    # Along each axis, a bin reads the two neighbours of each of its samples.
    taps = (len(boxes), 2, side, 2 * samples)
    place = torch.stack([below, torch.minimum(below + 1, limit - 1)], -1).view(taps)
    weight = torch.stack([(1 - share) * inside, share * inside], -1).view(taps)

    first_of_row = place[:, 1] * limit[:, 0, :, None] + starts[:, None, None]
    rows = first_of_row[:, :, None, :, None] + place[:, 0, None, :, None, :]
    weights = weight[:, 1, :, None, :, None] * weight[:, 0, None, :, None, :]
    per_bin = (-1, (2 * samples) ** 2)
    pooled = nn.functional.embedding_bag(
        rows.reshape(per_bin),
        pyramid.table,
        mode="sum",
        per_sample_weights=weights.reshape(per_bin),
    )
    return pooled.view(len(boxes), side, side, -1).permute(0, 3, 1, 2)
