"""Fine-tune torchvision's detectors."""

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

REGIONS_PER_IMAGE = 128  # a quarter of COCO's 512, which would take most of each step
FULL_ANCHORS_FROM = 640  # px
FIRST_REACH = 3.0  # strides from a place to its box's sides; at FCOS's own 0, a ReLU is half off
CLASS_LAYERS = ("box_predictor", "cls_logits", "classification_head.module_list")


def train(builder: str, job: detbench.TrainingJob) -> Path:
    start, card, _ = (
        restore(builder, job.start) if job.start.weights else (None, CheckpointInfo(), [])
    )
    card = replace(
        card,
        class_names=["", *job.start.class_names],
        architecture=builder,
        size=job.start.size or card.size,
        backbone=job.backbone or (card.backbone if start else job.start.backbone),
    )
    if start is None and builder.startswith("retinanet") and card.size:
        # Its smallest anchor is 32 px, and it never learns an object that fits no anchor.
        card.layout = {"anchor_scale": min(1.0, card.size / FULL_ANCHORS_FROM)}
    with seeded(job.seed):
        model = build(builder, card, pretrained_backbone=job.backbone is not None)
    if start is not None:
        if frozen := [layer for layer in start.modules() if isinstance(layer, FrozenBatchNorm2d)]:
            freeze_batch_norms(model, frozen[0].eps)
        take_what_fits(model, start, CLASS_LAYERS)
    elif builder.startswith("fcos"):
        model.head.regression_head.bbox_reg.bias.data.fill_(FIRST_REACH)
    set_input_size(model, card.size)
    heads = [model.rpn.head, model.roi_heads.box_head] if "rcnn" in builder else [model.head]
    if "rcnn" in builder:
        model.roi_heads.fg_bg_sampler.batch_size_per_image = REGIONS_PER_IMAGE
    device = torch.device(job.start.device)

    def loss(examples: Sequence[Example]) -> torch.Tensor:
        images = [as_planes(example.image, device) / 255 for example in examples]
        targets = [
            {"boxes": e.xyxy.to(device), "labels": e.labels.to(device) + 1} for e in examples
        ]
        return torch.stack(list(model(images, targets).values())).sum()

    trainee = Trainee(
        model=model,
        loss=loss,
        reduced=[model.backbone, *heads],
        save=partial(save_checkpoint, model, card),
        load=partial((torchvision_rcnn if "rcnn" in builder else torchvision).load, builder),
        learning_rate=1e-4 if start is not None else 4e-4,
    )
    return fit(job, trainee)
