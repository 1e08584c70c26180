"""A classic anchor-grid YOLO in one file: network, decoding, loss and training.

It is the worked example of docs/plugins.md, so it imports only public modules.

There are three levels, each a grid of cells at one stride. Every cell has three anchors. For each
anchor the network predicts a box code (see `detbench.grid`), an objectness logit and class logits.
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
from detbench.models.card import Graph, Layout, Resize
from detbench_plugins import torch_kit
from detbench_plugins.torch_kit import CheckpointInfo

STRIDES = (8, 16, 32)  # pixels per cell at each level, as in YOLOv3
ANCHORS_PER_CELL = 3  # as in YOLOv3
NECK_CHANNELS = 96  # Set by judgement: the width of every level of the feature pyramid.
DEFAULT_BACKBONE = "resnet18.a1_in1k"
DEFAULT_SIZE_PIXELS = 416  # as in YOLOv3
# Set by judgement: besides its best anchor, a box trains all that fit it this well.
MATCH_SHAPE_IOU = 0.5
# Set by judgement: the CIoU loss has this weight, and the objectness and class losses have 1.
BOX_LOSS_WEIGHT = 3


def _conv_block(channels: int, kernel: int) -> nn.Module:
    conv = nn.Conv2d(channels, NECK_CHANNELS, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(NECK_CHANNELS), nn.ReLU(inplace=True))


class GridNetwork(nn.Module):
    """A timm backbone, a top-down feature pyramid, and a 1 x 1 convolution as each level's head."""

    def __init__(self, info: CheckpointInfo, pretrained: bool = False) -> None:
        super().__init__()
        backbone = info.backbone or DEFAULT_BACKBONE
        self.backbone = torch_kit.timm_backbone(backbone, (-3, -2, -1), pretrained)
        # The pyramid's lateral and output convolutions. Checkpoints store these attribute names.
        self.narrow = nn.ModuleList(
            _conv_block(channels, 1) for channels in self.backbone.feature_info.channels()
        )
        self.mix = nn.ModuleList(_conv_block(NECK_CHANNELS, 3) for _ in STRIDES)
        head_channels = ANCHORS_PER_CELL * (5 + len(info.class_names))
        heads: list[Any] = [nn.Conv2d(NECK_CHANNELS, head_channels, 1) for _ in STRIDES]
        for head in heads:
            head.bias.data.view(ANCHORS_PER_CELL, -1)[:, 4] = -5  # few cells hold an object
        self.heads = nn.ModuleList(heads)
        self.normalise = nn.BatchNorm2d(3, affine=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Return (images, rows, columns, anchors, 4 box + 1 objectness + classes) per stride."""
        features = self.backbone(self.normalise(pixels))
        outputs = []
        coarser = None
        for level in reversed(range(len(STRIDES))):
            merged = self.narrow[level](features[level])
            if coarser is not None:
                merged = merged + interpolate(coarser, scale_factor=2)
            coarser = self.mix[level](merged)
            output = self.heads[level](coarser)
            outputs.append(output.permute(0, 2, 3, 1).unflatten(3, (ANCHORS_PER_CELL, -1)))
        return tuple(outputs[::-1])


def _letterbox(size: int) -> Resize:
    """Return the rule that scales the longer side to `size`, and pads with grey to the stride."""
    return Resize(
        mode="fit",
        width=size,
        height=size,
        multiple=STRIDES[-1],
        centred=True,
        padding=(114, 114, 114),
        size_step=1,
    )


def _scores(predictions: Tensor, class_logits: Tensor, rows: Tensor | None) -> Tensor:
    """Return class probability times objectness, for these rows of the predictions."""
    return class_logits.sigmoid() * torch_kit.rows_of(predictions, rows)[..., 4:5].sigmoid()


def _decode(anchors: Tensor, limit: int, model: nn.Module, *levels: Tensor) -> list[Tensor]:
    """Return the xyxy boxes, scores and labels of the top `limit` candidates of each level."""
    per_level = []
    for output, level_anchors, stride in zip(levels, anchors, STRIDES, strict=True):
        predictions = output.flatten(1, 3)  # one row for each anchor of each cell
        activate = partial(_scores, predictions)
        rows, labels, scores = torch_kit.best_pairs(predictions[..., 5:], activate, limit)
        cell_index = rows // ANCHORS_PER_CELL
        grid_width = output.shape[2]
        y = cell_index // grid_width
        x = cell_index - y * grid_width  # ONNX cannot take % of a length that varies
        codes = torch_kit.rows_of(predictions, rows)[..., :4]
        anchor_sizes = level_anchors[rows % ANCHORS_PER_CELL]
        xyxy = grid.decode(codes, torch.stack([x, y], -1), anchor_sizes, stride)
        per_level.append((xyxy, scores, labels))
    return [torch.cat(parts, 1) for parts in zip(*per_level, strict=True)]


def load(name: str, options: detbench.LoadOptions) -> torch_kit.TorchDetector:
    """Load a trained checkpoint as a detector. Without weights, build a random COCO model."""
    with torch_kit.seeded():
        if options.weights is None:
            squares = [[side, side] for side in np.geomspace(16, 256, 9).tolist()]
            info = CheckpointInfo(
                list(detbench.COCO_CLASSES), backbone=options.backbone, layout={"anchors": squares}
            )
            model = GridNetwork(info)
            torch_kit.settle_batch_norms(model, model)
        else:
            model, info = _restore(options.weights)
    levels = tuple(f"stride_{stride}" for stride in STRIDES)
    card = detbench.ModelCard(
        class_names=info.class_names,
        resize=_letterbox(options.size or info.size or DEFAULT_SIZE_PIXELS),
        graphs=(
            Graph(name="model", takes=("image",), gives=levels),
            Graph(name="decode", takes=levels, gives=("boxes", "scores", "labels"), exact=True),
        ),
        layout=Layout(boxes="boxes", scores="scores", labels="labels", clip=True),
        recipe=detbench.Recipe("greedy", iou=0.5, score_floor=0.001, max_detections=300),
    )
    detector = torch_kit.TorchDetector(model, options)
    anchors = torch.tensor(info.layout["anchors"], device=detector.device)
    # This limits each level's candidates before NMS.
    limit = max(1000, 5 * (options.max_detections or 0))
    decode = partial(_decode, anchors.view(-1, ANCHORS_PER_CELL, 2), limit)
    detector.use(card, torch_kit.Normalise(), model=GridNetwork.forward, decode=decode)
    # The height and width (axes 2 and 3) of the network's only input vary between images.
    detector.dynamic_axes = {"model": [[2, 3]]}
    return detector


def _restore(path: Path) -> tuple[GridNetwork, CheckpointInfo]:
    state, info, *_ = torch_kit.read_checkpoint(path)
    if info.architecture != "yolo-grid":
        raise detbench.DetbenchError(f"{path}: was not written by training yolo-grid")
    model = GridNetwork(info)
    torch_kit.load_state(model, state, path, "yolo-grid")
    return model, info


def _loss(
    model: nn.Module, anchors: Any, size: int, examples: Sequence[torch_kit.Example]
) -> Tensor:
    """Return the CIoU, objectness and class losses, summed and divided by the matched anchors.

    `anchors` holds the (width, height) of all nine, in input pixels, from the finest level up.
    """
    batch = torch_kit.collate(_letterbox(size), examples, next(model.parameters()).device)
    xyxy = batch.xyxy.cpu().numpy()
    is_match = grid.shape_iou(xyxy[:, 2:] - xyxy[:, :2], anchors) >= MATCH_SHAPE_IOU
    is_match[np.arange(len(xyxy)), grid.assign_anchors(xyxy, anchors)] = True

    terms = []
    for level, (output, stride) in enumerate(zip(model(batch.pixels), STRIDES, strict=True)):
        first_anchor = level * ANCHORS_PER_CELL
        box, anchor = is_match[:, first_anchor : first_anchor + ANCHORS_PER_CELL].nonzero()
        anchor_sizes = anchors[first_anchor + anchor]
        cells, _ = grid.encode(xyxy[box], anchor_sizes, stride)
        responsible = batch.image_index[box], cells[:, 1], cells[:, 0], anchor
        matched = output[responsible]
        as_tensor = output.new_tensor
        predicted = grid.decode(matched[:, :4], as_tensor(cells), as_tensor(anchor_sizes), stride)
        ciou = boxes.ciou(predicted, as_tensor(xyxy[box]))
        # Objectness learns the overlap, so that scores rank boxes by how well they fit.
        objectness = torch.zeros_like(output[..., 4])
        objectness[responsible] = ciou.detach().clamp(min=0.1)
        classes = nn.functional.one_hot(batch.labels[box], output.shape[-1] - 5).float()
        terms.append(BOX_LOSS_WEIGHT * (1 - ciou).sum())
        terms.append(cross_entropy(output[..., 4], objectness, reduction="sum"))
        terms.append(cross_entropy(matched[:, 5:], classes, reduction="sum"))
    return torch.stack(terms).sum() / max(1, int(is_match.sum()))


def train(name: str, job: detbench.TrainingJob) -> Path:
    """Cluster anchors from the training boxes, train, and return the best checkpoint."""
    size = job.start.size or DEFAULT_SIZE_PIXELS
    data = job.train
    longer_sides = np.array([max(detbench.photo_size(data.path_of(i))) for i in range(len(data))])
    box_sizes = data.objects.xywh[:, 2:] * size / longer_sides[data.objects.image, None]
    clusters = grid.cluster_anchors(box_sizes, seed=job.seed)
    anchors = np.resize(clusters, (len(STRIDES) * ANCHORS_PER_CELL, 2))  # repeats if too few
    start_model, start_info = (
        _restore(job.start.weights) if job.start.weights else (None, CheckpointInfo())
    )
    info = CheckpointInfo(
        class_names=list(job.start.class_names),
        architecture="yolo-grid",
        size=size,
        backbone=job.backbone or start_info.backbone or job.start.backbone,
        layout={"anchors": anchors.tolist()},
    )
    with torch_kit.seeded(job.seed):
        model = GridNetwork(info, pretrained=job.backbone is not None)
    if start_model is not None:
        torch_kit.take_what_fits(model, start_model, ["heads"])
    trainee = torch_kit.Trainee(
        model=model,
        loss=partial(_loss, model, anchors, size),
        save=partial(torch_kit.save_checkpoint, model, info),
        reduced=[model.backbone, *model.narrow, *model.mix],
        load=partial(load, name),
        learning_rate=1e-3,
    )
    return torch_kit.fit(job, trainee)
