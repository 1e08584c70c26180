"""Faster R-CNN and Mask R-CNN: two or three networks, with the proposal step between."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision import ops
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.roi_heads import paste_masks_in_image

import detbench
from detbench import Batch, Detections
from detbench.models.card import Graph, Layout
from detbench_plugins.detectors.torchvision import (
    TorchvisionDetector,
    anchors_at,
    clipped,
    without_background,
)
from detbench_plugins.pytorch.detector import Network, round_up
from detbench_plugins.pytorch.roi_align import region_taps, sum_rows

SMALLEST_BOX = 0.01
FEWEST_REGIONS = 2  # not every runtime takes no rows, and torch exports one row as always one
MASK_ROWS = 32
REGIONS = ("proposals", "owner", "is_real")


def load(builder: str, options: detbench.LoadOptions) -> detbench.Detector:
    if not builder.startswith("mask"):
        return RegionDetector.load(builder, options)
    detector = MaskDetector.load(builder, options)
    detector.networks["masks"] = Network(detector.model.roi_heads, _mask_head)
    detector.outputs += [name for name in detector.card.graphs[0].gives if "codes" not in name]
    return detector


def _trunk(levels_pooled: int, model: Any, image: Tensor) -> list[Tensor]:
    """The pyramid as one table of (images and places, channels); then the proposal head's maps."""
    levels = list(model.backbone(image).values())
    objectness, codes = model.rpn.head(levels)
    places = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels[:levels_pooled]]
    return [torch.cat(places, 1).flatten(0, 1), *objectness, *codes]


def _regions(
    octaves: Sequence[int], model: Any, resized: Tensor, canvas: Tensor, *maps: Tensor
) -> list[Tensor]:
    """All images' proposals, and the weighted rows of the table that make their features."""
    objectness, codes = maps[: len(maps) // 2], maps[len(maps) // 2 :]
    found = []
    for index, size in enumerate(resized):
        of_image = ([level[index] for level in levels] for levels in (objectness, codes))
        xyxy, is_real = _propose(model.rpn, size, canvas, *of_image)
        found.append((xyxy, torch.full_like(is_real, index, dtype=torch.int64), is_real.float()))
    proposals, owner, is_real = (torch.cat(column) for column in zip(*found, strict=True))
    grids = [level.shape[2:] for level in objectness[: len(octaves)]]
    taps = region_taps(proposals, owner, grids, octaves, model.roi_heads.box_roi_pool)
    return [proposals, owner, is_real, *taps]


def _propose(
    rpn: Any, size: Tensor, canvas: Tensor, objectness: Sequence[Tensor], codes: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    found = []
    for logits, of_level, shapes in zip(
        objectness, codes, rpn.anchor_generator.cell_anchors, strict=True
    ):
        flat = logits.permute(1, 2, 0).flatten()
        best, rows = flat.topk(torch.sym_min(rpn.pre_nms_top_n(), flat.shape[0]))
        anchors = anchors_at(rows, shapes, logits.shape[1:], canvas)
        chosen = of_level.permute(1, 2, 0).reshape(-1, 4)[rows]
        xyxy, scores = clipped(rpn.box_coder.decode_single(chosen, anchors), size), best.sigmoid()
        is_usable = (_shorter_side(xyxy) >= rpn.min_size) & (scores >= rpn.score_thresh)
        found.append((xyxy, _suppressed(xyxy, scores.where(is_usable, -1), rpn.nms_thresh)))
    xyxy, scores = (torch.cat(column) for column in zip(*found, strict=True))
    best, rows = scores.topk(torch.sym_min(rpn.post_nms_top_n(), scores.shape[0]))
    if wants_fixed_rows(best.device):
        return xyxy[rows], best >= 0
    is_first = torch.arange(best.shape[0], device=best.device) < FEWEST_REGIONS
    kept = ((best >= 0) | is_first).nonzero()[:, 0]
    return xyxy[rows[kept]], best[kept] >= 0


def wants_fixed_rows(device: torch.device) -> bool:
    """A GPU plans again for each number of rows, which costs more than spare rows do."""
    return device.type == "cuda"


def _shorter_side(xyxy: Tensor) -> Tensor:
    return torch.minimum(xyxy[..., 2] - xyxy[..., 0], xyxy[..., 3] - xyxy[..., 1])


def _suppressed(xyxy: Tensor, scores: Tensor, iou: float) -> Tensor:
    """The scores, with -1 for each box that NMS drops."""
    if xyxy.is_cuda or torch.compiler.is_compiling():
        kept = ops.nms(xyxy, scores, iou)
    else:  # ours is many times as fast on a CPU; it carries the row numbers as it would masks
        rows: Any = np.arange(len(scores))
        numbered = Detections.unchecked(xyxy.numpy(), scores.numpy(), 0 * rows, rows)
        kept = torch.from_numpy(detbench.nms(numbered, iou=iou).masks)
    return torch.full_like(scores, -1).scatter(0, kept, scores[kept])


def _box_head(model: Any, pooled: Tensor) -> Sequence[Tensor]:
    heads = model.roi_heads
    if not isinstance(heads.box_head, TwoMLPHead):  # whose first layer was reordered instead
        pooled = pooled.permute(0, 3, 1, 2)
    return tuple(heads.box_predictor(heads.box_head(pooled)))


def _boxes(model: Any, resized: Tensor, *tensors: Tensor) -> list[Tensor]:
    proposals, owner, is_real, logits, codes = tensors
    xyxy = model.roi_heads.box_coder.decode_single(codes, proposals).unflatten(1, (-1, 4))
    xyxy = clipped(xyxy, resized[owner][:, None])
    is_wanted = ~(_shorter_side(xyxy) < SMALLEST_BOX) & (is_real[:, None] > 0)
    return [xyxy, without_background(logits).where(is_wanted, -1)]


def _mask_head(heads: Any, pooled: Tensor) -> tuple[Tensor, ...]:
    return (heads.mask_predictor(heads.mask_head(pooled.permute(0, 3, 1, 2))),)


class RegionDetector(TorchvisionDetector):
    dynamic_axes = {"trunk": [[2, 3]], "head": [[0]], "masks": [[0]]}
    any_rows = (*REGIONS, "rows", "weights", "pooled", "logits", "codes")

    def graphs(self) -> tuple[tuple[Graph, ...], Layout, dict[str, Any]]:
        model, heads = self.model, self.model.roi_heads
        if isinstance(heads.box_head, TwoMLPHead):
            weight = heads.box_head.fc6.weight
            by_place = weight.unflatten(1, (model.backbone.out_channels, -1)).transpose(1, 2)
            heads.box_head.fc6.weight = nn.Parameter(by_place.flatten(1).contiguous(), False)
        levels = list(model.backbone(torch.zeros((1, 3, 64, 64), device=self.device)).values())
        self.octaves = [round(math.log2(64 / level.shape[2])) for level in levels[:-1]]
        maps = [f"{name}_{n}" for name in ("objectness", "codes") for n in range(len(levels))]
        taps, raw = ("rows", "weights"), ("logits", "codes")
        exact = partial(Graph, exact=True)
        graphs = (
            Graph(name="trunk", takes=("image",), gives=("table", *maps)),
            exact(name="regions", takes=("resized", "canvas", *maps), gives=(*REGIONS, *taps)),
            exact(name="pool", takes=("table", *taps), gives=("pooled",), sums_rows=True),
            Graph(name="head", takes=("pooled",), gives=raw),
            exact(name="decode", takes=("resized", *REGIONS, *raw), gives=("boxes", "scores")),
        )
        functions = {
            "trunk": partial(_trunk, len(self.octaves)),  # the last level only proposes
            "regions": partial(_regions, self.octaves),
            "pool": lambda model, *tensors: [sum_rows(*tensors)],
            "head": _box_head,
            "decode": _boxes,
        }
        return graphs, Layout(boxes="boxes", scores="scores", image="owner", flat=True), functions


class MaskDetector(RegionDetector):
    cannot_export = "Its mask head runs after NMS, and a card ends there"

    def finish(self, kept: Detections, outputs: Any, batch: Batch, index: int) -> Detections:
        final, [tensors] = super().finish(kept, outputs, batch, index), outputs
        rows = round_up(max(1, len(kept)), MASK_ROWS if wants_fixed_rows(self.device) else 1)
        boxes = torch.from_numpy(np.pad(kept.xyxy, ((0, rows - len(kept)), (0, 0)))).to(self.device)
        owner = torch.full((len(boxes),), index, device=self.device)
        grids = [tensors[f"objectness_{level}"].shape[2:] for level in range(len(self.octaves))]
        taps = region_taps(boxes, owner, grids, self.octaves, self.model.roi_heads.mask_roi_pool)
        [logits] = self.networks["masks"](sum_rows(tensors["table"], *taps))
        chances = logits[torch.arange(len(kept)), torch.from_numpy(kept.labels)].sigmoid().cpu()
        shape = int(batch.transforms[index].height), int(batch.transforms[index].width)
        final.masks = np.zeros((len(kept), *shape), bool)
        for row, box in enumerate(torch.from_numpy(final.xyxy)):  # as floats, all at once is GBs
            pasted = paste_masks_in_image(chances[row][None, None], box[None], shape)
            final.masks[row] = pasted[0, 0] > 0.5
        return final
