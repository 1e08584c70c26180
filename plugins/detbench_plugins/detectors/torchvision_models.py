"""Build torchvision's detection models as their checkpoints expect, with no hidden download."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models import detection
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

import detbench
from detbench_plugins.pytorch.batch_norm import freeze_batch_norms, settle_batch_norms
from detbench_plugins.pytorch.checkpoints import (
    Card,
    State,
    load_state,
    read_checkpoint,
    timm_backbone,
)
from detbench_plugins.pytorch.detector import seeded

PYRAMID_CHANNELS = 256
PROPOSALS_PER_BOX, CANDIDATES_PER_BOX = 2, 5
# torchvision sets eps to 0 for these three when it loads their published weights, and only then.
ZERO_EPS = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn")
ON_ANY_BACKBONE = {
    "fasterrcnn_resnet50_fpn": detection.FasterRCNN,
    "retinanet_resnet50_fpn": detection.RetinaNet,
    "fcos_resnet50_fpn": detection.FCOS,
}
_CLASS_LAYERS = {  # by the start of the builder's name: the layer, and its anchors per place
    ("fasterrcnn", "maskrcnn"): ("roi_heads.box_predictor.cls_score.weight", 1),
    ("retinanet",): ("head.classification_head.cls_logits.weight", 9),
    ("fcos",): ("head.classification_head.cls_logits.weight", 1),
    ("ssd300",): ("head.classification_head.module_list.0.weight", 4),
    ("ssdlite",): ("head.classification_head.module_list.0.1.weight", 6),
}


class TimmPyramid(nn.Module):
    """A feature pyramid over a timm model, with the levels of torchvision's own."""

    out_channels = PYRAMID_CHANNELS

    def __init__(self, name: str, two_stage: bool, pretrained: bool) -> None:
        super().__init__()
        self.body = timm_backbone(name, 4 if two_stage else 3, pretrained)
        top = LastLevelMaxPool() if two_stage else LastLevelP6P7(*[PYRAMID_CHANNELS] * 2)
        self.fpn = ops.FeaturePyramidNetwork(
            self.body.feature_info.channels(), PYRAMID_CHANNELS, top
        )

    def forward(self, pixels: Tensor) -> Any:
        return self.fpn(OrderedDict((str(i), level) for i, level in enumerate(self.body(pixels))))


def build(builder: str, card: Card, pretrained_backbone: bool = False) -> Any:
    """A model with fresh weights and one output per entry of `card.class_names`."""
    slots = len(card.class_names)
    if card.backbone is None:
        model = models.get_model(builder, weights=None, weights_backbone=None, num_classes=slots)
    elif builder in ON_ANY_BACKBONE:
        pyramid = TimmPyramid(card.backbone, "rcnn" in builder, pretrained_backbone)
        model = ON_ANY_BACKBONE[builder](pyramid, num_classes=slots)
    else:
        raise detbench.DetbenchError(f"{builder} takes no other backbone than its own")
    if scale := card.layout.get("anchor_scale"):
        anchors = model.anchor_generator
        anchors.cell_anchors = [level * scale for level in anchors.cell_anchors]
    return model


def restore(builder: str, options: detbench.LoadOptions) -> tuple[Any, Card]:
    """The model in `options.weights`, or a seeded one with COCO's classes."""
    if options.weights is None:
        card = Card(list(detbench.COCO_SLOTS))
        with seeded():
            model = build(builder, card)
            settle_batch_norms(model, model.backbone)
        return model, card
    state, card = read_checkpoint(options.weights)
    if card.architecture not in ("", builder):
        raise detbench.DetbenchError(f"{options.weights}: is a {card.architecture}, not {builder}")
    card.class_names = _slot_names(builder, state, card, options.weights)
    with seeded():
        model = build(builder, card)
    if card.batch_norm_eps is None and options.published and builder in ZERO_EPS:
        card.batch_norm_eps = 0.0
    if not any(name.endswith("num_batches_tracked") for name in state) and "ssd" not in builder:
        freeze_batch_norms(model, 1e-5 if card.batch_norm_eps is None else card.batch_norm_eps)
    load_state(model, state, options.weights, builder)
    return model, card


def _slot_names(builder: str, state: State, card: Card, path: Path) -> list[str]:
    layer, anchors = next(
        layout for starts, layout in _CLASS_LAYERS.items() if builder.startswith(starts)
    )
    if layer not in state:
        raise detbench.DetbenchError(f"{path}: is no {builder} checkpoint: it has no {layer}")
    slots, names = len(state[layer]) // anchors, card.class_names
    if not names and slots == len(detbench.COCO_SLOTS):
        return list(detbench.COCO_SLOTS)
    if names and len(names) in (slots, slots - 1):
        return [""] * (slots - len(names)) + names  # slot 0 is the background
    known = f"{len(names)} class names" if names else "no class names"
    raise detbench.DetbenchError(
        f"{path}: has {slots} class slots and {known}. Name them in label order, in "
        f'{path.with_suffix(".toml")}, as class_names = ["cat", "dog"]'
    )


def set_input_size(model: Any, size: int | None) -> None:
    """Scale every image so that its longer side has this length."""
    fixed = model.transform.fixed_size
    if size and fixed and size != fixed[0]:
        raise detbench.Unsupported(f"SSD's default boxes are made for size {fixed[0]} alone")
    if size:
        model.transform.min_size, model.transform.max_size = (size,), size


def make_room(model: Any, boxes: int) -> None:
    """Raise the limits before NMS that would keep a dense scene from getting this many boxes."""
    if hasattr(model, "rpn"):
        for limits in (model.rpn._pre_nms_top_n, model.rpn._post_nms_top_n):
            limits["testing"] = max(limits["testing"], PROPOSALS_PER_BOX * boxes)
    else:
        model.topk_candidates = max(model.topk_candidates, CANDIDATES_PER_BOX * boxes)
