"""Build torchvision's detection models as their checkpoints expect, with no hidden download."""

from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models import detection
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

import detbench
from detbench_plugins.pytorch.batch_norm import freeze_batch_norms, settle_batch_norms
from detbench_plugins.pytorch.checkpoints import (
    Checkpoint,
    CheckpointInfo,
    load_state,
    read_checkpoint,
    require_names,
    timm_backbone,
)
from detbench_plugins.pytorch.detector import seeded
from detbench_plugins.pytorch.pickles import WHICH

PYRAMID_CHANNELS = 256
PROPOSALS_PER_BOX, CANDIDATES_PER_BOX = 2, 5
# torchvision sets eps to 0 for these three when it loads their published weights, and only then.
ZERO_EPS = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn")
USUAL_EPS = 1e-5
_SSDLITE_TAIL, FULL_TAIL_CHANNELS = "head.classification_head.module_list.1.0.0.weight", 960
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
        self.body = timm_backbone(name, range(-4 if two_stage else -3, 0), pretrained)
        top = LastLevelMaxPool() if two_stage else LastLevelP6P7(*[PYRAMID_CHANNELS] * 2)
        self.fpn = ops.FeaturePyramidNetwork(
            self.body.feature_info.channels(), PYRAMID_CHANNELS, top
        )

    def forward(self, pixels: Tensor) -> Any:
        return self.fpn(OrderedDict((str(i), level) for i, level in enumerate(self.body(pixels))))


def build(builder: str, card: CheckpointInfo, pretrained_backbone: bool = False) -> Any:
    """A model with fresh weights and one output per entry of `card.class_names`."""
    slots = len(card.class_names)
    if card.backbone is None:
        tail = partial(_mobilenet, is_full=card.layout.get("full_tail", False))
        with mock.patch.object(detection.ssdlite, "mobilenet_v3_large", tail):
            model = models.get_model(
                builder, weights=None, weights_backbone=None, num_classes=slots
            )
    elif builder in ON_ANY_BACKBONE:
        pyramid = TimmPyramid(card.backbone, "rcnn" in builder, pretrained_backbone)
        model = ON_ANY_BACKBONE[builder](pyramid, num_classes=slots)
    else:
        raise detbench.DetbenchError(f"{builder} takes no other backbone than its own")
    if scale := card.layout.get("anchor_scale"):
        anchors = model.anchor_generator
        anchors.cell_anchors = [level * scale for level in anchors.cell_anchors]
    return model


def _mobilenet(is_full: bool, **settings: Any) -> Any:
    """SSDLite has MobileNet's full tail only when torchvision downloads ImageNet weights for it."""
    return models.mobilenet_v3_large(**settings | {"reduced_tail": not is_full})


def restore(builder: str, options: detbench.LoadOptions) -> tuple[Any, CheckpointInfo, list[str]]:
    """The model in `options.weights`, or a seeded one with COCO's classes; and notes on it."""
    if options.weights is None:
        card = CheckpointInfo(list(detbench.COCO_SLOTS), backbone=options.backbone)
        with seeded():
            model = build(builder, card)
            settle_batch_norms(model, model.backbone)
        return model, card, []
    path = options.weights
    layer, anchors = next(of for starts, of in _CLASS_LAYERS.items() if builder.startswith(starts))
    checkpoint = read_checkpoint(path, layer, options.options.get(WHICH))
    state, card, _, notes = checkpoint
    if card.architecture not in ("", builder):
        raise detbench.DetbenchError(f"{path}: is a {card.architecture}, not {builder}")
    if layer not in state:
        raise detbench.DetbenchError(f"{path}: is no {builder} checkpoint: it has no {layer}")
    card.class_names = _slot_names(len(state[layer]) // anchors, card.class_names, path)
    if builder.startswith("ssdlite") and len(state.get(_SSDLITE_TAIL, ())) == FULL_TAIL_CHANNELS:
        card.layout["full_tail"] = True
    with seeded():
        model = build(builder, card)
    if not any(name.endswith("num_batches_tracked") for name in state) and "ssd" not in builder:
        if card.batch_norm_eps is None and builder in ZERO_EPS:
            card.batch_norm_eps = 0.0 if options.published else _likely_eps(checkpoint)
        freeze_batch_norms(model, USUAL_EPS if card.batch_norm_eps is None else card.batch_norm_eps)
    # What lies beside the model at its own level, such as a wrapper's loss weights, is not of it.
    parts = tuple(f"{name}." for name, _ in model.named_children())
    load_state(model, {k: v for k, v in state.items() if k.startswith(parts)}, path, builder)
    return model, card, notes


def _likely_eps(checkpoint: Checkpoint) -> float:
    """0 for a model that began as the COCO weights, which a state dict does not record.

    torchvision's training script does. Otherwise the pyramid tells: it is drawn uniformly, and only
    a schedule as long as COCO's decays that into a narrower bell.
    """
    state, _, arguments, notes = checkpoint
    variances = [tensor.min() for name, tensor in state.items() if name.endswith("running_var")]
    if not variances or min(variances) <= 0 or min(variances) > 1000 * USUAL_EPS:
        return USUAL_EPS  # 0 would divide by zero, or would change nothing
    if "weights" in arguments:
        return 0.0 if arguments["weights"] else USUAL_EPS
    pyramid = [t.float() for name, t in state.items() if "layer_blocks" in name and t.ndim == 4]
    drawn = torch.cat([tensor.flatten() * tensor[0].numel() ** 0.5 for tensor in pyramid])
    is_from_coco = drawn.var() < 0.8 and (drawn**4).mean() / drawn.var() ** 2 > 2.6
    start, eps = ("the COCO weights", 0.0) if is_from_coco else ("a backbone alone", USUAL_EPS)
    notes.append(f"It seems to have been trained from {start}, so batch_norm_eps is {eps:g}.")
    return eps


def _slot_names(slots: int, names: list[str], path: Path) -> list[str]:
    if not names and slots == len(detbench.COCO_SLOTS):
        return list(detbench.COCO_SLOTS)
    if names and len(names) == slots - 1:
        return ["", *names]  # slot 0 is the background
    require_names(path, slots, names)
    return names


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
