"""Build torchvision's detection models to match their checkpoints, with no hidden download.

`builder` is the name of the torchvision function that makes a model, such as `fcos_resnet50_fpn`.
A class slot is one output of the classifier. Slot 0 is the background, and an unused slot has an
empty name.
"""

from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models import detection
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

import detbench
from detbench_plugins.lazy import overridden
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
from detbench_plugins.pytorch.pickles import WEIGHTS_OPTION

PYRAMID_CHANNELS = 256  # as in the FPN paper (Lin et al. 2017)
# Set by judgement: the RPN's limits are at least this many times the maximum detections.
PROPOSALS_PER_DETECTION = 2
# Set by judgement: a one-stage model's top-k is at least this many times the maximum detections.
CANDIDATES_PER_DETECTION = 5
DEFAULT_EPS = 1e-5  # PyTorch's default for batch norm
# torchvision sets eps to 0 for these three when it loads their published weights, and only then.
ZERO_EPS_BUILDERS = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn")
# This SSDLite tensor is as long as MobileNetV3's last stage is wide. A reduced tail halves that.
SSDLITE_TAIL_TENSOR = "head.classification_head.module_list.1.0.0.weight"
FULL_TAIL_CHANNELS = 960  # from the MobileNetV3 paper (Howard et al. 2019)
CLASSES_FOR_ANY_BACKBONE = {
    "fasterrcnn_resnet50_fpn": detection.FasterRCNN,
    "retinanet_resnet50_fpn": detection.RetinaNet,
    "fcos_resnet50_fpn": detection.FCOS,
}
# For each start of a builder's name, this has the classifier's weight and its anchors per cell.
CLASSIFIERS = {
    ("fasterrcnn", "maskrcnn"): ("roi_heads.box_predictor.cls_score.weight", 1),
    ("retinanet",): ("head.classification_head.cls_logits.weight", 9),
    ("fcos",): ("head.classification_head.cls_logits.weight", 1),
    ("ssd300",): ("head.classification_head.module_list.0.weight", 4),
    ("ssdlite",): ("head.classification_head.module_list.0.1.weight", 6),
}


class TimmPyramid(nn.Module):
    """This feature pyramid over a timm model has the same levels as torchvision's own.

    Those are P2 to P6 for a two-stage detector, and P3 to P7 for a one-stage detector.
    """

    out_channels = PYRAMID_CHANNELS

    def __init__(self, name: str, two_stage: bool, pretrained: bool) -> None:
        super().__init__()
        self.body = timm_backbone(name, range(-4 if two_stage else -3, 0), pretrained)
        top = LastLevelMaxPool() if two_stage else LastLevelP6P7(PYRAMID_CHANNELS, PYRAMID_CHANNELS)
        self.fpn = ops.FeaturePyramidNetwork(
            self.body.feature_info.channels(), PYRAMID_CHANNELS, top
        )

    def forward(self, pixels: Tensor) -> Any:
        return self.fpn(OrderedDict((str(i), level) for i, level in enumerate(self.body(pixels))))


def build(builder: str, info: CheckpointInfo, pretrained_backbone: bool = False) -> Any:
    """Return a model with random weights and one class slot per entry of `info.class_names`."""
    slots = len(info.class_names)
    if info.backbone is None:
        mobilenet = partial(_mobilenet, full_tail=info.layout.get("full_tail", False))
        with overridden(detection.ssdlite, "mobilenet_v3_large", mobilenet):
            model = models.get_model(
                builder, weights=None, weights_backbone=None, num_classes=slots
            )
    elif builder in CLASSES_FOR_ANY_BACKBONE:
        pyramid = TimmPyramid(info.backbone, "rcnn" in builder, pretrained_backbone)
        model = CLASSES_FOR_ANY_BACKBONE[builder](pyramid, num_classes=slots)
    else:
        raise detbench.DetbenchError(f"{builder} takes no other backbone than its own")
    if scale := info.layout.get("anchor_scale"):
        anchors = model.anchor_generator
        anchors.cell_anchors = [level * scale for level in anchors.cell_anchors]
    return model


def _mobilenet(full_tail: bool, **settings: Any) -> Any:
    """Build SSDLite's backbone with the tail that we choose.

    torchvision builds the full tail only when it also downloads ImageNet weights for it.
    """
    return models.mobilenet_v3_large(**settings | {"reduced_tail": not full_tail})


def restore(builder: str, options: detbench.LoadOptions) -> tuple[Any, CheckpointInfo, list[str]]:
    """Return the model in `options.weights`, what its checkpoint records, and notes for the user.

    Without weights, the model is random but seeded, and has COCO's classes.
    """
    path = options.weights
    if path is None:
        info = CheckpointInfo(list(detbench.COCO_SLOTS), backbone=options.backbone)
        with seeded():
            model = build(builder, info)
            settle_batch_norms(model, model.backbone)
        return model, info, []

    classifier, anchors_per_cell = next(
        value for prefixes, value in CLASSIFIERS.items() if builder.startswith(prefixes)
    )
    checkpoint = read_checkpoint(path, classifier, options.options.get(WEIGHTS_OPTION))
    state, info, _, notes = checkpoint
    if info.architecture not in ("", builder):
        raise detbench.DetbenchError(f"{path}: is a {info.architecture}, not {builder}")
    if classifier not in state:
        raise detbench.DetbenchError(f"{path}: is no {builder} checkpoint: it has no {classifier}")
    slots = len(state[classifier]) // anchors_per_cell
    info.class_names = _slot_names(slots, info.class_names, path)
    tail_channels = len(state.get(SSDLITE_TAIL_TENSOR, ()))
    if builder.startswith("ssdlite") and tail_channels == FULL_TAIL_CHANNELS:
        info.layout["full_tail"] = True
    with seeded():
        model = build(builder, info)

    # A frozen batch norm counts no batches, so the checkpoint shows which kind it was trained with.
    if not any(name.endswith("num_batches_tracked") for name in state) and "ssd" not in builder:
        if info.batch_norm_eps is None and builder in ZERO_EPS_BUILDERS:
            info.batch_norm_eps = 0.0 if options.published else _likely_eps(checkpoint)
        eps = info.batch_norm_eps
        freeze_batch_norms(model, DEFAULT_EPS if eps is None else eps)
    # Leave out tensors that were saved beside the model's, such as a wrapper's loss weights.
    children = tuple(f"{name}." for name, _ in model.named_children())
    own_state = {name: tensor for name, tensor in state.items() if name.startswith(children)}
    load_state(model, own_state, path, builder)
    return model, info, notes


def _likely_eps(checkpoint: Checkpoint) -> float:
    """Guess the batch norms' eps: 0 if training began from the COCO weights, else the default.

    A state dict does not record where training began, but torchvision's training script does.
    Otherwise the feature pyramid's weights show it. They are initialised uniformly, and only a
    schedule as long as COCO's decays them into a narrower bell shape. That guess adds a note.
    """
    state, _, training_arguments, notes = checkpoint
    variances = [tensor.min() for name, tensor in state.items() if name.endswith("running_var")]
    if not variances or min(variances) <= 0 or min(variances) > 1000 * DEFAULT_EPS:
        return DEFAULT_EPS  # an eps of 0 would divide by zero, or would change nothing
    if "weights" in training_arguments:
        return 0.0 if training_arguments["weights"] else DEFAULT_EPS
    kernels = [t.float() for name, t in state.items() if "layer_blocks" in name and t.ndim == 4]
    # Scaled by the root of their fan-in, new weights have a variance of 1 and a kurtosis of 1.8.
    # A normal distribution's kurtosis is 3. The two thresholds below are set by judgement.
    weights = torch.cat([kernel.flatten() * kernel[0].numel() ** 0.5 for kernel in kernels])
    kurtosis = (weights**4).mean() / weights.var() ** 2
    is_from_coco = weights.var() < 0.8 and kurtosis > 2.6
    origin = "the COCO weights" if is_from_coco else "a backbone alone"
    eps = 0.0 if is_from_coco else DEFAULT_EPS
    notes.append(f"It seems to have been trained from {origin}, so batch_norm_eps is {eps:g}.")
    return eps


def _slot_names(slots: int, names: list[str], path: Path) -> list[str]:
    """Return a name for each class slot, or raise if `names` do not fit that many slots."""
    if not names and slots == len(detbench.COCO_SLOTS):
        return list(detbench.COCO_SLOTS)
    if names and len(names) == slots - 1:
        return ["", *names]  # slot 0 is the background
    require_names(path, slots, names)
    return names


def set_input_size(model: Any, size: int | None) -> None:
    """Make the model scale every image's longer side to `size` pixels. None changes nothing."""
    fixed = model.transform.fixed_size
    if size and fixed and size != fixed[0]:
        raise detbench.Unsupported(f"SSD's default boxes are made for size {fixed[0]} alone")
    if size:
        model.transform.min_size = (size,)
        model.transform.max_size = size


def raise_candidate_limits(model: Any, max_detections: int) -> None:
    """Raise the top-k limits before NMS, so that a dense scene can get `max_detections` boxes."""
    if hasattr(model, "rpn"):
        for limits in (model.rpn._pre_nms_top_n, model.rpn._post_nms_top_n):
            limits["testing"] = max(limits["testing"], PROPOSALS_PER_DETECTION * max_detections)
    else:
        model.topk_candidates = max(
            model.topk_candidates, CANDIDATES_PER_DETECTION * max_detections
        )
