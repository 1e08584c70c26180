"""Fine-tune R-CNN and Fast R-CNN, with the one loss that Fast R-CNN brought."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import detbench
from detbench_plugins.detectors.selective_rcnn import (
    CODER,
    IMAGENET,
    RegionNetwork,
    card_for,
    load,
    restore,
)
from detbench_plugins.portable.detector import CardDetector
from detbench_plugins.pytorch.checkpoints import CheckpointInfo, save_checkpoint
from detbench_plugins.pytorch.detector import Normalise, on_device, seeded
from detbench_plugins.pytorch.examples import Example
from detbench_plugins.pytorch.roi_align import sum_rows
from detbench_plugins.pytorch.training_loop import Trainee, fit, take_what_fits

FOREGROUND_IOU = 0.5
REGIONS = {"r-cnn": 32, "fast-rcnn": 128}  # an image; a region costs R-CNN a whole pass


def _sampled(proposals: Tensor, xyxy: Tensor, labels: Tensor, count: int) -> list[Tensor]:
    """Regions, up to half of them on objects; each one's slot; and the code of its object's box."""
    regions = torch.cat([proposals[proposals[:, 2] > 0], xyxy, torch.tensor([[0.0, 0, 8, 8]])])
    xyxy, labels = torch.cat([xyxy, -regions[-1:].roll(2)]), functional.pad(labels + 1, (0, 1))
    overlap, partner = detbench.boxes.iou(regions[:, None], xyxy).max(1)
    is_object, order = overlap >= FOREGROUND_IOU, torch.randperm(len(regions))
    rows = torch.cat([order[is_object[order]][: count // 2], order[~is_object[order]]])
    rows = rows[torch.arange(count) % len(rows)]
    codes = CODER.encode_single(xyxy[partner[rows]], regions[rows])
    return [regions[rows], labels[partner[rows]] * is_object[rows], codes]


def train(architecture: str, job: detbench.TrainingJob) -> Path:
    start, before = (
        restore(architecture, job.start) if job.start.weights else (None, CheckpointInfo())
    )
    card = CheckpointInfo(list(job.start.class_names), architecture, job.start.size or before.size)
    card.backbone = job.backbone or before.backbone or job.start.backbone
    with seeded(job.seed):
        model = RegionNetwork(card, pretrained=job.backbone is not None)
    if start is not None:
        take_what_fits(model, start, ["classes", "codes"])
    feeder, device = CardDetector(card_for(card, None), {}), torch.device(job.start.device)
    normalise = Normalise(*IMAGENET).to(device)

    def prepare(examples: Sequence[Example]) -> object:
        return examples, *feeder.feed([example.image for example in examples])

    def loss(prepared: tuple) -> Tensor:  # type: ignore[type-arg]
        examples, feed, transforms = prepared
        per_image = [
            _sampled(
                torch.from_numpy(proposals),
                torch.tensor(transform.to_network(example.xyxy.numpy())).float(),
                example.labels,
                REGIONS[architecture],
            )
            for example, transform, proposals in zip(
                examples, transforms, feed.tensors["proposals"], strict=True
            )
        ]
        regions, slots, wanted = (
            torch.stack(part).to(device) for part in zip(*per_image, strict=True)
        )
        [maps] = model.trunk(normalise(on_device(feed.tensors["image"], device)))
        logits, codes = model.head(sum_rows(*model.taps(maps, regions)))
        slots, wanted = slots.flatten(), wanted.flatten(0, 1)
        rows = slots.nonzero()[:, 0]
        own_codes = codes.unflatten(1, (-1, 4))[rows, slots[rows]]
        misplaced = functional.smooth_l1_loss(own_codes, wanted[rows], beta=1 / 9, reduction="sum")
        return functional.cross_entropy(logits, slots) + misplaced / len(slots)

    trainee = Trainee(
        model=model,
        prepare=prepare,
        loss=loss,
        reduced=[model.backbone, model.hidden],
        save=partial(save_checkpoint, model, card),
        load=partial(load, architecture),
        learning_rate=4e-4,
    )
    return fit(job, trainee)
