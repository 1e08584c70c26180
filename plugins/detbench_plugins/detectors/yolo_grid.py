"""A classic anchor-grid YOLO, whole: network, decoding, loss and training.

Every cell of three grids has three anchors. For each, the network predicts a box code, whether an
object is there, and its class.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy, interpolate

import detbench
from detbench import boxes, grid
from detbench.models.card import Graph, Layout, ModelCard, Resize
from detbench_plugins.pytorch import checkpoints
from detbench_plugins.pytorch.batch_norm import settle_batch_norms
from detbench_plugins.pytorch.detector import (
    Normalise,
    TorchDetector,
    best_pairs,
    letterboxed,
    rows_of,
    seeded,
)
from detbench_plugins.pytorch.examples import Example
from detbench_plugins.pytorch.training_loop import Trainee, fit, take_what_fits

STRIDES, PER_CELL, WIDTH = (8, 16, 32), 3, 96
BACKBONE, SIZE = "resnet18.a1_in1k", 416
GOOD_FIT = 0.5  # besides its best anchor, a box trains every one with this shape IoU


def _block(channels: int, kernel: int) -> nn.Module:
    conv = nn.Conv2d(channels, WIDTH, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True))


class GridNetwork(nn.Module):
    def __init__(self, card: checkpoints.CheckpointInfo, pretrained: bool = False) -> None:
        super().__init__()
        self.backbone = checkpoints.timm_backbone(
            card.backbone or BACKBONE, (-3, -2, -1), pretrained
        )
        self.narrow = nn.ModuleList(_block(c, 1) for c in self.backbone.feature_info.channels())
        self.mix = nn.ModuleList(_block(WIDTH, 3) for _ in STRIDES)
        heads = [nn.Conv2d(WIDTH, PER_CELL * (5 + len(card.class_names)), 1) for _ in STRIDES]
        for head in heads:
            assert head.bias is not None
            head.bias.data.view(PER_CELL, -1)[:, 4] = -5  # few cells hold an object
        self.heads = nn.ModuleList(heads)
        self.normalise = nn.BatchNorm2d(3, affine=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Per stride: (images, rows, columns, anchors, 4 box + 1 object + classes)."""
        features, outputs, above = self.backbone(self.normalise(pixels)), [], None
        for level in reversed(range(len(STRIDES))):
            lateral = self.narrow[level](features[level])
            above = self.mix[level](
                lateral if above is None else lateral + interpolate(above, scale_factor=2)
            )
            outputs.append(
                self.heads[level](above).permute(0, 2, 3, 1).unflatten(3, (PER_CELL, -1))
            )
        return tuple(outputs[::-1])


def _letterbox(size: int) -> Resize:
    grey, step = (114, 114, 114), STRIDES[-1]
    return Resize(
        mode="fit", width=size, height=size, multiple=step, centred=True, padding=grey, size_step=1
    )


def _with_objectness(raw: Tensor, logits: Tensor, rows: Tensor | None) -> Tensor:
    return logits.sigmoid() * rows_of(raw, rows)[..., 4:5].sigmoid()


def _candidates(anchors: Tensor, most: int, model: nn.Module, *levels: Tensor) -> list[Tensor]:
    """The boxes, scores and labels of each level's best pairs of anchor and class."""
    found = []
    for raw, of_level, stride in zip(levels, anchors, STRIDES, strict=True):
        flat, columns = raw.flatten(1, 3), raw.shape[2]
        activate = partial(_with_objectness, flat)
        slots, labels, scores = best_pairs(flat[..., 5:], activate, most)
        down = slots // PER_CELL // columns  # no %, which ONNX cannot take of a varying length
        cells = torch.stack([slots // PER_CELL - down * columns, down], -1)
        codes = rows_of(flat, slots)[..., :4]
        found.append(
            (grid.decode(codes, cells, of_level[slots % PER_CELL], stride), scores, labels)
        )
    return [torch.cat(column, 1) for column in zip(*found, strict=True)]


class YoloGrid(TorchDetector):
    def __init__(
        self, model: nn.Module, saved: checkpoints.CheckpointInfo, options: detbench.LoadOptions
    ):
        super().__init__(model, options)
        levels = tuple(f"stride_{stride}" for stride in STRIDES)
        card = ModelCard(
            class_names=saved.class_names,
            resize=_letterbox(options.size or saved.size or SIZE),
            graphs=(
                Graph(name="model", takes=("image",), gives=levels),
                Graph(name="decode", takes=levels, gives=("boxes", "scores", "labels"), exact=True),
            ),
            layout=Layout(boxes="boxes", scores="scores", labels="labels", clip=True),
            recipe=detbench.Recipe("greedy", iou=0.5, score_floor=0.001, max_detections=300),
        )
        anchors = torch.tensor(saved.layout["anchors"], device=self.device).view(-1, PER_CELL, 2)
        decode = partial(_candidates, anchors, max(1000, 5 * (options.max_detections or 0)))
        self.use(card, Normalise(), model=GridNetwork.forward, decode=decode)
        self.dynamic_axes = {"model": [[2, 3]]}


def load(name: str, options: detbench.LoadOptions) -> YoloGrid:
    with seeded():
        if options.weights is None:
            anchors = [[side, side] for side in np.geomspace(16, 256, 9).tolist()]
            card = checkpoints.CheckpointInfo(
                list(detbench.COCO_CLASSES), layout={"anchors": anchors}
            )
            card.backbone = options.backbone
            model = GridNetwork(card)
            settle_batch_norms(model, model)
        else:
            model, card = _restore(options.weights)
    return YoloGrid(model, card, options)


def _restore(path: Path) -> tuple[GridNetwork, checkpoints.CheckpointInfo]:
    state, card, *_ = checkpoints.read_checkpoint(path)
    if card.architecture != "yolo-grid":
        raise detbench.DetbenchError(f"{path}: was not written by training yolo-grid")
    model = GridNetwork(card)
    checkpoints.load_state(model, state, path, "yolo-grid")
    return model, card


def _loss(model: nn.Module, anchors: Any, size: int, examples: Sequence[Example]) -> Tensor:
    device = next(model.parameters()).device
    batch = letterboxed(_letterbox(size), [example.image for example in examples], device)
    pairs = zip(batch.transforms, examples, strict=True)
    xyxy = np.concatenate(
        [transform.to_network(example.xyxy.numpy()) for transform, example in pairs]
    )
    image = np.repeat(np.arange(len(examples)), [len(example.labels) for example in examples])
    labels = torch.cat([example.labels for example in examples]).to(device)
    fits = grid.shape_iou(xyxy[:, 2:] - xyxy[:, :2], anchors) >= GOOD_FIT
    fits[np.arange(len(xyxy)), grid.assign_anchors(xyxy, anchors)] = True

    terms = []
    for level, (raw, stride) in enumerate(zip(model(*batch.inputs), STRIDES, strict=True)):
        box, slot = fits[:, level * PER_CELL : (level + 1) * PER_CELL].nonzero()
        own_anchors = anchors[level * PER_CELL + slot]
        cells, _ = grid.encode(xyxy[box], own_anchors, stride)
        responsible = image[box], cells[:, 1], cells[:, 0], slot
        chosen, tensor = raw[responsible], raw.new_tensor
        predicted = grid.decode(chosen[:, :4], tensor(cells), tensor(own_anchors), stride)
        overlap = boxes.ciou(predicted, tensor(xyxy[box]))
        present = torch.zeros_like(raw[..., 4])
        present[responsible] = overlap.detach().clamp(min=0.1)  # so that scores rank by fit
        classes = nn.functional.one_hot(labels[box], raw.shape[-1] - 5).float()
        terms.append(3 * (1 - overlap).sum())
        terms.append(cross_entropy(raw[..., 4], present, reduction="sum"))
        terms.append(cross_entropy(chosen[:, 5:], classes, reduction="sum"))
    return torch.stack(terms).sum() / max(1, int(fits.sum()))


def train(name: str, job: detbench.TrainingJob) -> Path:
    size, data = job.start.size or SIZE, job.train
    longer = np.array([max(detbench.photo_size(data.path_of(i))) for i in range(len(data))])
    sizes = data.objects.xywh[:, 2:] * size / longer[data.objects.image, None]
    anchors = np.resize(grid.cluster_anchors(sizes, seed=job.seed), (len(STRIDES) * PER_CELL, 2))
    start, before = (
        _restore(job.start.weights) if job.start.weights else (None, checkpoints.CheckpointInfo())
    )
    card = checkpoints.CheckpointInfo(list(job.start.class_names), "yolo-grid", size)
    card.layout = {"anchors": anchors.tolist()}
    card.backbone = job.backbone or before.backbone or job.start.backbone
    with seeded(job.seed):
        model = GridNetwork(card, pretrained=job.backbone is not None)
    if start is not None:
        take_what_fits(model, start, ["heads"])
    trainee = Trainee(
        model=model,
        loss=partial(_loss, model, anchors, size),
        save=partial(checkpoints.save_checkpoint, model, card),
        reduced=[model.backbone, *model.narrow, *model.mix],
        load=partial(load, name),
        learning_rate=1e-3,
    )
    return fit(job, trainee)
