"""Fine-tune ultralytics' YOLO models."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

import detbench
from detbench_plugins.detectors.ultralytics import letterbox, load
from detbench_plugins.detectors.ultralytics_models import DEFAULT_SIZE, build, restore
from detbench_plugins.pytorch.checkpoints import CheckpointInfo, save_checkpoint
from detbench_plugins.pytorch.detector import letterboxed, seeded
from detbench_plugins.pytorch.examples import Example
from detbench_plugins.pytorch.training_loop import Trainee, fit, take_what_fits


def train(name: str, job: detbench.TrainingJob) -> Path:
    from ultralytics.cfg import get_cfg  # only after the careful first import above

    if job.backbone:
        raise detbench.DetbenchError(f"{name} takes no other backbone than its own")
    card = CheckpointInfo(list(job.start.class_names), name, job.start.size or DEFAULT_SIZE)
    with seeded(job.seed):
        model = build(name, card.class_names)
    if job.start.weights:
        last_layers = [f"cv3.{level}.2." for level in range(len(model.stride))]
        take_what_fits(model, restore(name, job.start)[0], last_layers)
    model.args = get_cfg()  # the weights of the loss's three terms
    stride, device = int(model.stride.max()), torch.device(job.start.device)
    rule = letterbox(card.size or DEFAULT_SIZE, stride, is_tight=True)  # less padding to pay for

    def loss(examples: Sequence[Example]) -> torch.Tensor:
        batch = letterboxed(rule, [example.image for example in examples], device)
        height, width = batch.inputs[0].shape[2:]
        resized = [
            t.to_network(e.xyxy.numpy()) for t, e in zip(batch.transforms, examples, strict=True)
        ]
        xyxy = torch.cat([torch.tensor(boxes) for boxes in resized]).float()
        targets = {
            "batch_idx": torch.cat([torch.full_like(e.labels, i) for i, e in enumerate(examples)]),
            "cls": torch.cat([example.labels for example in examples]),
            "bboxes": detbench.boxes.xyxy_to_cxcywh(xyxy) / torch.tensor([width, height] * 2),
        }
        on_device = {key: values.float().to(device) for key, values in targets.items()}
        total: torch.Tensor = model.loss(on_device, model(batch.inputs[0]))[0].sum()
        return total / len(examples)

    def on_progress(spent: float) -> None:
        """YOLO26's loss shifts from one head to the other, in as many steps as there are epochs."""
        criterion = getattr(model, "criterion", None)
        while getattr(criterion, "updates", math.inf) < spent * (model.args.epochs - 1):
            criterion.update()  # type: ignore[union-attr]

    trainee = Trainee(
        model=model,
        loss=loss,
        reduced=[model],
        on_progress=on_progress,
        save=partial(save_checkpoint, model, card),
        load=partial(load, name),
        learning_rate=1e-3 if job.start.weights else 3e-3,
    )
    return fit(job, trainee)
