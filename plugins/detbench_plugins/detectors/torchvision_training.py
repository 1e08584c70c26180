"""Fine-tune torchvision's one-stage and two-stage detectors, with their own losses."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace
from torchvision.ops import FrozenBatchNorm2d

import detbench
from detbench_plugins.detectors import torchvision, torchvision_rcnn
from detbench_plugins.detectors.torchvision_models import build, restore, set_input_size
from detbench_plugins.pytorch.batch_norm import freeze_batch_norms
from detbench_plugins.pytorch.checkpoints import CheckpointInfo, save_checkpoint
from detbench_plugins.pytorch.detector import as_planes, seeded
from detbench_plugins.pytorch.examples import Example
from detbench_plugins.pytorch.training_loop import Trainee, fit, take_what_fits

REGIONS_PER_IMAGE = 128  # Set by judgement: torchvision's 512 would take most of each step's time.
# Set by judgement: RetinaNet's anchors shrink in proportion for smaller inputs.
FULL_ANCHOR_SIZE_PX = 640
# This is FCOS's first prediction of the distance from a cell to its box's sides. It is set by
# judgement: at torchvision's own 0, the ReLU after it passes no gradient half of the time.
INITIAL_DISTANCE_STRIDES = 3.0
CLASS_LAYERS = ("box_predictor", "cls_logits", "classification_head.module_list")


def train(builder: str, job: detbench.TrainingJob) -> Path:
    """Train the model that torchvision's `builder` makes, and return the best checkpoint's path.

    If the job has starting weights, they are copied into a new model with the dataset's classes.
    """
    pretrained = None
    info = CheckpointInfo()
    if job.start.weights:
        pretrained, info, _ = restore(builder, job.start)
    info = replace(
        info,
        class_names=["", *job.start.class_names],  # label 0 is the background
        architecture=builder,
        size=job.start.size or info.size,
        backbone=job.backbone or (info.backbone if pretrained else job.start.backbone),
    )
    if not pretrained and builder.startswith("retinanet") and info.size:
        # Its smallest anchor is 32 px, and it never learns an object that fits no anchor.
        info.layout = {"anchor_scale": min(1.0, info.size / FULL_ANCHOR_SIZE_PX)}
    with seeded(job.seed):
        model = build(builder, info, pretrained_backbone=job.backbone is not None)
    if pretrained:
        frozen = [layer for layer in pretrained.modules() if isinstance(layer, FrozenBatchNorm2d)]
        if frozen:
            freeze_batch_norms(model, frozen[0].eps)
        take_what_fits(model, pretrained, CLASS_LAYERS)
    elif builder.startswith("fcos"):
        model.head.regression_head.bbox_reg.bias.data.fill_(INITIAL_DISTANCE_STRIDES)
    set_input_size(model, info.size)
    if "rcnn" in builder:
        model.roi_heads.fg_bg_sampler.batch_size_per_image = REGIONS_PER_IMAGE
        heads = [model.rpn.head, model.roi_heads.box_head]
        load = torchvision_rcnn.load
    else:
        heads = [model.head]
        load = torchvision.load
    device = torch.device(job.start.device)

    def loss(examples: Sequence[Example]) -> torch.Tensor:
        images = [as_planes(example.image, device) / 255 for example in examples]
        targets = [
            {"boxes": example.xyxy.to(device), "labels": example.labels.to(device) + 1}
            for example in examples
        ]
        return torch.stack(list(model(images, targets).values())).sum()

    trainee = Trainee(
        model=model,
        loss=loss,
        reduced=[model.backbone, *heads],
        save=partial(save_checkpoint, model, info),
        load=partial(load, builder),
        learning_rate=1e-4 if pretrained else 4e-4,
    )
    return fit(job, trainee)
