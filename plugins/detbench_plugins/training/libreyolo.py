"""Fine-tune YOLOX and YOLOv7, with LibreYOLO's losses."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace
from torch.nn.utils.rnn import pad_sequence

import detbench
from detbench_plugins.detectors.libreyolo import (
    STRIDE,
    as_trained,
    build,
    load,
    resize_rule,
    restore,
)
from detbench_plugins.pytorch.checkpoints import CheckpointInfo, save_checkpoint
from detbench_plugins.pytorch.detector import letterboxed, seeded
from detbench_plugins.pytorch.examples import Example
from detbench_plugins.pytorch.training_loop import Trainee, fit, take_what_fits

CLASS_LAYERS = ("cls_preds", "head_conv", "implicit_m")


def train(name: str, job: detbench.TrainingJob) -> Path:
    if job.backbone:
        raise detbench.DetbenchError(f"{name} takes no other backbone than its own")
    start = restore(name, job.start)[0] if job.start.weights else None
    card = CheckpointInfo(list(job.start.class_names), name, job.start.size)
    with seeded(job.seed):
        wrapper = build(name, len(card.class_names), start.size if start else None)
    model, is_yolox = wrapper.model, name == "yolox-s"
    (model.init_weights if is_yolox else model.initialize_biases)()
    if start:
        take_what_fits(model, start.model, CLASS_LAYERS)
    rule = replace(resize_rule(name, wrapper, card.size), multiple=STRIDE)  # less padding
    device = torch.device(job.start.device)

    def loss(examples: Sequence[Example]) -> torch.Tensor:
        batch, rows = letterboxed(rule, [example.image for example in examples], device), []
        for transform, example in zip(batch.transforms, examples, strict=True):
            xyxy = torch.tensor(transform.to_network(example.xyxy.numpy())).float()
            rows.append(
                torch.cat([example.labels[:, None], detbench.boxes.xyxy_to_cxcywh(xyxy)], 1)
            )
        losses = model(as_trained(name, batch.inputs[0]), pad_sequence(rows, True).to(device))
        total: torch.Tensor = losses["total_loss"]
        return total

    head = model.head if is_yolox else None
    trainee = Trainee(
        model=model,
        loss=loss,
        reduced=[model.backbone, *head.stems, *head.cls_convs, *head.reg_convs]
        if head
        else model.layers[:-1],
        save=partial(save_checkpoint, model, card),
        load=partial(load, name),
        learning_rate=3e-4 if start else 2e-3,
    )
    return fit(job, trainee)
