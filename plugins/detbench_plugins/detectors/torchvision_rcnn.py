"""Run torchvision's Faster R-CNN and Mask R-CNN as a chain of graphs that a runtime can export.

A graph is a function from named tensors to named tensors. These run in order:

1. `trunk` runs the backbone, the feature pyramid and the region proposal network (RPN).
2. `regions` selects proposals, and works out which features RoIAlign reads for each.
3. `pool` does RoIAlign, as weighted sums of the rows of one table of features.
4. `head` classifies each region and predicts its deltas, the regression values of its box. Tensors
   of deltas are named `codes`.
5. `decode` turns those into boxes and scores, for the harness's NMS.

All images' proposals lie in one tensor. `owner` gives each proposal's image, and `is_real` is 0 for
one that only pads the tensor. A score of -1 marks a dropped box, so that shapes need not change.
"""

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
    Pipeline,
    TorchvisionDetector,
    anchors_at,
    clip_boxes,
    foreground_scores,
)
from detbench_plugins.pytorch.detector import Network, TorchDetector, round_up
from detbench_plugins.pytorch.roi_align import region_taps, sum_rows

MIN_BOX_SIDE_PX = 0.01  # as in torchvision's RoIHeads
MIN_PROPOSALS = 2  # some runtimes refuse 0 rows, and torch exports a length of 1 as a constant
# Set by judgement: on a GPU, the mask head's input is padded to a multiple of this.
MASK_BATCH_MULTIPLE = 32
PROPOSAL_TENSORS = ("proposals", "owner", "is_real")


def load(builder: str, options: detbench.LoadOptions) -> TorchDetector:
    """Load the two-stage model that the torchvision function named `builder` makes."""
    if not builder.startswith("mask"):
        return RegionDetector.load(builder, options)
    detector = MaskDetector.load(builder, options)
    detector.networks["masks"] = Network(detector.model.roi_heads, _mask_head)
    # The mask head needs the feature table, and takes the levels' shapes from the objectness maps.
    detector.outputs += [name for name in detector.card.graphs[0].gives if "codes" not in name]
    return detector


class RegionDetector(TorchvisionDetector):
    """This adapter runs Faster R-CNN."""

    # For each network's input, these axes vary: the image's height and width, or the region count.
    dynamic_axes = {"trunk": [[2, 3]], "head": [[0]], "masks": [[0]]}
    variable_row_tensors = (*PROPOSAL_TENSORS, "rows", "weights", "pooled", "logits", "codes")

    def pipeline(self) -> Pipeline:
        """Return the five graphs, after adapting the box head to channels-last regions."""
        backbone = self.model.backbone
        box_head = self.model.roi_heads.box_head
        if isinstance(box_head, TwoMLPHead):
            # Reordering the first layer's columns once saves transposing every pooled region.
            weight = box_head.fc6.weight.unflatten(1, (backbone.out_channels, -1)).transpose(1, 2)
            box_head.fc6.weight = nn.Parameter(weight.flatten(1).contiguous(), requires_grad=False)
        levels = list(backbone(torch.zeros((1, 3, 64, 64), device=self.device)).values())
        # The last level only proposes regions, and none is pooled from it.
        self.log2_strides = [round(math.log2(64 / level.shape[2])) for level in levels[:-1]]
        rpn_maps = [f"{name}_{n}" for name in ("objectness", "codes") for n in range(len(levels))]
        # RoIAlign's taps are the table rows that each output cell reads, and their weights.
        taps = ("rows", "weights")
        predictions = ("logits", "codes")
        fp32_graph = partial(Graph, exact=True)
        graphs = (
            Graph(name="trunk", takes=("image",), gives=("table", *rpn_maps)),
            fp32_graph(
                name="regions",
                takes=("resized", "canvas", *rpn_maps),
                gives=(*PROPOSAL_TENSORS, *taps),
            ),
            fp32_graph(name="pool", takes=("table", *taps), gives=("pooled",), sums_rows=True),
            Graph(name="head", takes=("pooled",), gives=predictions),
            fp32_graph(
                name="decode",
                takes=("resized", *PROPOSAL_TENSORS, *predictions),
                gives=("boxes", "scores"),
            ),
        )
        functions = {
            "trunk": partial(_trunk, len(self.log2_strides)),
            "regions": partial(_regions, self.log2_strides),
            "pool": lambda model, *tensors: [sum_rows(*tensors)],
            "head": _box_head,
            "decode": _decode,
        }
        return graphs, Layout(boxes="boxes", scores="scores", image="owner", flat=True), functions


class MaskDetector(RegionDetector):
    """This adapter runs Mask R-CNN, which predicts a mask for each box that NMS keeps."""

    cannot_export = "Its mask head runs after NMS, and a card ends there"

    def finish(self, kept: Detections, outputs: Any, batch: Batch, index: int) -> Detections:
        """Map the kept boxes to the original image, and give each a boolean mask of that size."""
        detections = super().finish(kept, outputs, batch, index)
        [tensors] = outputs
        count = len(kept)
        multiple = MASK_BATCH_MULTIPLE if wants_fixed_rows(self.device) else 1
        padding = round_up(max(1, count), multiple) - count
        boxes = torch.from_numpy(np.pad(kept.xyxy, ((0, padding), (0, 0)))).to(self.device)
        owner = torch.full((len(boxes),), index, device=self.device)
        grids = [tensors[f"objectness_{n}"].shape[2:] for n in range(len(self.log2_strides))]
        pooler = self.model.roi_heads.mask_roi_pool
        taps = region_taps(boxes, owner, grids, self.log2_strides, pooler)
        [logits] = self.networks["masks"](sum_rows(tensors["table"], *taps))
        soft_masks = logits[torch.arange(count), torch.from_numpy(kept.labels)].sigmoid().cpu()
        shape = int(batch.transforms[index].height), int(batch.transforms[index].width)
        detections.masks = np.zeros((count, *shape), bool)
        # Masks are pasted as floats, so pasting them all at once would take gigabytes.
        for row, box in enumerate(torch.from_numpy(detections.xyxy)):
            pasted = paste_masks_in_image(soft_masks[row][None, None], box[None], shape)
            detections.masks[row] = pasted[0, 0] > 0.5
        return detections


def wants_fixed_rows(device: torch.device) -> bool:
    """Return whether to pad tensors to a fixed number of regions.

    A GPU selects its kernels again for each new shape, which costs more than the padding does.
    """
    return device.type == "cuda"


def _trunk(pooled_level_count: int, model: Any, image: Tensor) -> list[Tensor]:
    """Return the (images x cells, channels) feature table, the objectness maps and the deltas."""
    levels = list(model.backbone(image).values())
    objectness, deltas = model.rpn.head(levels)
    cells = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels[:pooled_level_count]]
    return [torch.cat(cells, 1).flatten(0, 1), *objectness, *deltas]


def _regions(
    log2_strides: Sequence[int], model: Any, resized_wh: Tensor, canvas_wh: Tensor, *maps: Tensor
) -> list[Tensor]:
    """Return the proposals, `owner`, `is_real`, and the table rows and weights for RoIAlign."""
    objectness = maps[: len(maps) // 2]
    deltas = maps[len(maps) // 2 :]
    by_image = []
    for index, size_wh in enumerate(resized_wh):
        image_maps = ([level[index] for level in levels] for levels in (objectness, deltas))
        xyxy, is_real = _propose(model.rpn, size_wh, canvas_wh, *image_maps)
        by_image.append((xyxy, torch.full_like(is_real, index, dtype=torch.int64), is_real.float()))
    proposals, owner, is_real = (torch.cat(column) for column in zip(*by_image, strict=True))
    grids = [level.shape[2:] for level in objectness[: len(log2_strides)]]
    taps = region_taps(proposals, owner, grids, log2_strides, model.roi_heads.box_roi_pool)
    return [proposals, owner, is_real, *taps]


def _propose(
    rpn: Any,
    size_wh: Tensor,
    canvas_wh: Tensor,
    objectness: Sequence[Tensor],
    deltas: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """Return one image's xyxy proposals, best first, and whether each is real or only padding.

    As in torchvision, each level gets its own top-k and NMS, and a second top-k spans the levels.
    These use `torch.topk` and not `portable.decoding`, because they are part of an exported graph.
    """
    by_level = []
    for logits, level_deltas, cell_anchors in zip(
        objectness, deltas, rpn.anchor_generator.cell_anchors, strict=True
    ):
        flat = logits.permute(1, 2, 0).flatten()
        top_logits, indices = flat.topk(torch.sym_min(rpn.pre_nms_top_n(), flat.shape[0]))
        anchors = anchors_at(indices, cell_anchors, logits.shape[1:], canvas_wh)
        top_deltas = level_deltas.permute(1, 2, 0).reshape(-1, 4)[indices]
        xyxy = clip_boxes(rpn.box_coder.decode_single(top_deltas, anchors), size_wh)
        scores = top_logits.sigmoid()
        is_usable = (_shorter_side(xyxy) >= rpn.min_size) & (scores >= rpn.score_thresh)
        scores = _scores_after_nms(xyxy, scores.where(is_usable, -1), rpn.nms_thresh)
        by_level.append((xyxy, scores))
    xyxy, scores = (torch.cat(column) for column in zip(*by_level, strict=True))
    scores, indices = scores.topk(torch.sym_min(rpn.post_nms_top_n(), scores.shape[0]))
    if wants_fixed_rows(scores.device):
        return xyxy[indices], scores >= 0
    is_required = torch.arange(scores.shape[0], device=scores.device) < MIN_PROPOSALS
    kept = ((scores >= 0) | is_required).nonzero()[:, 0]
    return xyxy[indices[kept]], scores[kept] >= 0


def _shorter_side(xyxy: Tensor) -> Tensor:
    return torch.minimum(xyxy[..., 2] - xyxy[..., 0], xyxy[..., 3] - xyxy[..., 1])


def _scores_after_nms(xyxy: Tensor, scores: Tensor, iou: float) -> Tensor:
    """Return the scores, with -1 for each box that greedy NMS drops."""
    if xyxy.is_cuda or torch.compiler.is_compiling():
        kept = ops.nms(xyxy, scores, iou)
    else:  # on a CPU, our NMS is many times as fast as torchvision's
        boxes = Detections.unchecked(xyxy.numpy(), scores.numpy(), np.zeros(len(scores), np.int64))
        kept = torch.from_numpy(detbench.nms(boxes, iou=iou, return_indices=True)[1])
    return torch.full_like(scores, -1).scatter(0, kept, scores[kept])


def _box_head(model: Any, pooled: Tensor) -> Sequence[Tensor]:
    """Return class logits and per-class deltas for (regions, side, side, channels) features."""
    heads = model.roi_heads
    if not isinstance(heads.box_head, TwoMLPHead):  # `pipeline` reordered that head's weights
        pooled = pooled.permute(0, 3, 1, 2)
    return tuple(heads.box_predictor(heads.box_head(pooled)))


def _decode(model: Any, resized_wh: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Return (regions, classes, 4) xyxy boxes in canvas pixels, and (regions, classes) scores."""
    proposals, owner, is_real, logits, deltas = tensors
    xyxy = model.roi_heads.box_coder.decode_single(deltas, proposals).unflatten(1, (-1, 4))
    xyxy = clip_boxes(xyxy, resized_wh[owner][:, None])
    is_candidate = ~(_shorter_side(xyxy) < MIN_BOX_SIDE_PX) & (is_real[:, None] > 0)
    return [xyxy, foreground_scores(logits).where(is_candidate, -1)]


def _mask_head(heads: Any, pooled: Tensor) -> tuple[Tensor, ...]:
    return (heads.mask_predictor(heads.mask_head(pooled.permute(0, 3, 1, 2))),)
