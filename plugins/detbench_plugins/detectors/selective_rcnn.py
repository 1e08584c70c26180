"""R-CNN (Girshick et al. 2014) and Fast R-CNN (Girshick 2015), on selective-search proposals.

They differ only in where the regions are cut out. R-CNN warps them from the pixels, and runs the
whole backbone on each. Fast R-CNN runs it once, and pools them from its features. Both classify
each region and refine its box. docs/detectors.md says where these depart from the papers.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection._utils import BoxCoder

import detbench
from detbench.models.card import ExtraInput, Graph, Layout, ModelCard, Resize
from detbench_plugins.pytorch import checkpoints
from detbench_plugins.pytorch.detector import Normalise, TorchDetector, seeded
from detbench_plugins.pytorch.roi_align import region_taps, sum_rows

SIZE, PROPOSALS = 512, 300
WARPED_SIDE, POOLED_SIDE, HIDDEN = 64, 7, 512
CONTEXT = 0.15  # of a region's width and height, on each side
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CODER = BoxCoder((10.0, 10.0, 5.0, 5.0))


class RegionNetwork(nn.Module):
    def __init__(self, card: checkpoints.CheckpointInfo, pretrained: bool = False) -> None:
        super().__init__()
        self.is_fast, slots = card.architecture == "fast-rcnn", len(card.class_names) + 1
        levels = (-2,) if self.is_fast else (-1,)
        self.backbone = checkpoints.timm_backbone(str(card.backbone), levels, pretrained)
        [channels], [stride] = (
            self.backbone.feature_info.channels(),
            self.backbone.feature_info.reduction(),
        )
        self.octave = round(math.log2(stride)) if self.is_fast else 0
        cells = POOLED_SIDE if self.is_fast else WARPED_SIDE // stride
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(channels * cells**2, HIDDEN), nn.ReLU())
        self.classes, self.codes = nn.Linear(HIDDEN, slots), nn.Linear(HIDDEN, 4 * slots)
        nn.init.normal_(self.codes.weight, std=0.001)

    def trunk(self, image: Tensor) -> list[Tensor]:
        """What regions are cut from, as (images, rows, columns, channels)."""
        return [(self.backbone(image)[0] if self.is_fast else image).permute(0, 2, 3, 1)]

    def taps(self, maps: Tensor, proposals: Tensor) -> list[Tensor]:
        """The maps as a table, and its weighted rows that make each of (images, regions, 4)."""
        owner = torch.arange(len(proposals), device=maps.device).repeat_interleave(
            proposals.shape[1]
        )
        xyxy = proposals.flatten(0, 1)
        margin = CONTEXT * (xyxy[:, 2:] - xyxy[:, :2])
        wider = torch.cat([xyxy[:, :2] - margin, xyxy[:, 2:] + margin], 1).clamp(min=0)
        side, samples = (POOLED_SIDE, 2) if self.is_fast else (WARPED_SIDE, 1)
        pooler = SimpleNamespace(
            output_size=[side], sampling_ratio=samples, canonical_level=0, canonical_scale=1
        )
        taps = region_taps(wider, owner, [maps.shape[1:3]], [self.octave], pooler)
        return [maps.flatten(0, 2), *taps]

    def head(self, regions: Tensor) -> list[Tensor]:
        """Each region's logits, and its box's code for each class. Slot 0 is the background."""
        features = regions if self.is_fast else self.backbone(regions.permute(0, 3, 1, 2))[0]
        hidden = self.hidden(features)
        return [self.classes(hidden), self.codes(hidden)]


def _boxes(model: Any, proposals: Tensor, logits: Tensor, codes: Tensor) -> list[Tensor]:
    shape = (*proposals.shape[:2], logits.shape[1])
    xyxy = CODER.decode_single(codes, proposals.flatten(0, 1)).view(*shape, 4)
    scores = logits.softmax(1).view(shape).where(proposals[..., 2:3] > 0, -1)
    return [xyxy[:, :, 1:], scores[..., 1:]]


def card_for(saved: checkpoints.CheckpointInfo, size: int | None) -> ModelCard:
    side, taps = size or saved.size or SIZE, ("table", "rows", "weights")
    is_fast = saved.architecture == "fast-rcnn"
    return ModelCard(
        class_names=saved.class_names,
        resize=Resize(mode="fit", width=side, height=side, multiple=16, size_step=1),
        extra_inputs=(ExtraInput(name="proposals", role="proposals", rows=PROPOSALS),),
        graphs=(
            Graph(name="trunk", takes=("image",), gives=("maps",), exact=not is_fast),
            Graph(name="taps", takes=("maps", "proposals"), gives=taps, exact=True),
            Graph(name="cut", takes=taps, gives=("regions",), exact=True, sums_rows=True),
            Graph(name="head", takes=("regions",), gives=("logits", "codes")),
            Graph(
                name="decode",
                takes=("proposals", "logits", "codes"),
                gives=("boxes", "scores"),
                exact=True,
            ),
        ),
        layout=Layout(boxes="boxes", scores="scores", clip=True),
        recipe=detbench.Recipe("greedy", iou=0.3, score_floor=0.01, max_detections=100),
    )


def _cut(model: Any, *taps: Tensor) -> Sequence[Tensor]:
    return [sum_rows(*taps)]


def restore(
    architecture: str, options: detbench.LoadOptions
) -> tuple[RegionNetwork, checkpoints.CheckpointInfo]:
    state, card = None, checkpoints.CheckpointInfo(list(detbench.COCO_CLASSES), architecture)
    card.backbone = options.backbone
    if (path := options.weights) is not None:
        state, card, *_ = checkpoints.read_checkpoint(path)
    if card.architecture != architecture:
        raise detbench.DetbenchError(f"{path}: was not written by training {architecture}")
    with seeded():
        model = RegionNetwork(card)
    if state is not None:
        checkpoints.load_state(model, state, path, architecture)
    return model, card


def load(architecture: str, options: detbench.LoadOptions) -> TorchDetector:
    model, saved = restore(architecture, options)
    detector, kind = TorchDetector(model, options), RegionNetwork
    stages = {
        "trunk": kind.trunk,
        "taps": kind.taps,
        "cut": _cut,
        "head": kind.head,
        "decode": _boxes,
    }
    detector.use(card_for(saved, options.size), Normalise(*IMAGENET), **stages)  # type: ignore[arg-type]
    return detector
