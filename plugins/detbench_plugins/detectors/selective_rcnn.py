"""Run and train R-CNN (Girshick et al. 2014) and Fast R-CNN (Girshick 2015).

Both classify selective-search proposals and refine their boxes. They differ only in where regions
are cut out. R-CNN warps each from the pixels, and runs the whole backbone on it. Fast R-CNN runs
the backbone once, and pools each region from its features. Both train with Fast R-CNN's multi-task
loss. docs/detectors.md says where they depart from the papers.

Deltas are a box's regression values, relative to its proposal. Class 0 is the background. A
proposal whose x2 is 0 only pads an image's list to a fixed length.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder

import detbench
from detbench.models.card import ExtraInput, Graph, Layout, ModelCard, Resize
from detbench_plugins.portable.detector import CardDetector
from detbench_plugins.pytorch import checkpoints
from detbench_plugins.pytorch.checkpoints import CheckpointInfo
from detbench_plugins.pytorch.detector import Normalise, TorchDetector, on_device, seeded
from detbench_plugins.pytorch.examples import Example
from detbench_plugins.pytorch.roi_align import region_taps, sum_rows
from detbench_plugins.pytorch.training_loop import Trainee, fit, take_what_fits

# Set by judgement: the input's longer side, if neither the user nor the checkpoint gives one.
DEFAULT_SIZE_PX = 512
PROPOSALS_PER_IMAGE = 300  # Set by judgement: the papers use about 2,000 proposals.
# Set by judgement: R-CNN warps each region to a square of this side, where its paper uses 227.
WARPED_SIDE_PX = 64
POOLED_SIDE_CELLS = 7  # as in Fast R-CNN
HIDDEN_UNITS = 512  # Set by judgement: the width of the head's hidden layer.
CONTEXT_FRACTION = 0.15  # Set by judgement: a region grows by this much of its size on each side.
IMAGENET_MEAN_AND_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BOX_CODER = BoxCoder((10.0, 10.0, 5.0, 5.0))  # the weights of torchvision's Faster R-CNN
FOREGROUND_IOU = 0.5  # as in Fast R-CNN
# Set by judgement: R-CNN gets fewer, because each region costs it a pass of the backbone.
TRAINING_REGIONS_PER_IMAGE = {"r-cnn": 32, "fast-rcnn": 128}


class RegionNetwork(nn.Module):
    """This is either model. It runs as `trunk`, `taps`, `sum_rows` and then `head`."""

    def __init__(self, info: CheckpointInfo, pretrained: bool = False) -> None:
        """Build the layers. `pretrained` loads timm's published weights into the backbone."""
        super().__init__()
        self.is_fast = info.architecture == "fast-rcnn"
        levels = (-2,) if self.is_fast else (-1,)
        self.backbone = checkpoints.timm_backbone(str(info.backbone), levels, pretrained)
        [channels] = self.backbone.feature_info.channels()
        [stride] = self.backbone.feature_info.reduction()
        self.log2_stride = round(math.log2(stride)) if self.is_fast else 0
        side = POOLED_SIDE_CELLS if self.is_fast else WARPED_SIDE_PX // stride
        self.hidden = nn.Sequential(
            nn.Flatten(), nn.Linear(channels * side**2, HIDDEN_UNITS), nn.ReLU()
        )
        class_count = len(info.class_names) + 1
        self.classes = nn.Linear(HIDDEN_UNITS, class_count)
        self.codes = nn.Linear(HIDDEN_UNITS, 4 * class_count)  # checkpoints' name for the deltas
        nn.init.normal_(self.codes.weight, std=0.001)

    def trunk(self, image: Tensor) -> list[Tensor]:
        """Return the (images, height, width, channels) features or pixels to cut regions from."""
        return [(self.backbone(image)[0] if self.is_fast else image).permute(0, 2, 3, 1)]

    def taps(self, maps: Tensor, proposals: Tensor) -> list[Tensor]:
        """Return the maps as a (cells, channels) table, and the rows and weights for RoIAlign.

        `proposals` is (images, regions, 4), as xyxy in the input's pixels.
        """
        image_indices = torch.arange(len(proposals), device=maps.device)
        owner = image_indices.repeat_interleave(proposals.shape[1])
        xyxy = proposals.flatten(0, 1)
        margin = CONTEXT_FRACTION * (xyxy[:, 2:] - xyxy[:, :2])
        with_context = torch.cat([xyxy[:, :2] - margin, xyxy[:, 2:] + margin], 1).clamp(min=0)
        pooler = SimpleNamespace(  # the settings of a MultiScaleRoIAlign, with one level
            output_size=[POOLED_SIDE_CELLS if self.is_fast else WARPED_SIDE_PX],
            sampling_ratio=2 if self.is_fast else 1,
            canonical_level=0,
            canonical_scale=1,
        )
        taps = region_taps(with_context, owner, [maps.shape[1:3]], [self.log2_stride], pooler)
        return [maps.flatten(0, 2), *taps]

    def head(self, regions: Tensor) -> list[Tensor]:
        """Return each region's class logits, and four deltas for each class."""
        features = regions if self.is_fast else self.backbone(regions.permute(0, 3, 1, 2))[0]
        hidden = self.hidden(features)
        return [self.classes(hidden), self.codes(hidden)]

    def decode(self, proposals: Tensor, logits: Tensor, deltas: Tensor) -> list[Tensor]:
        """Return (images, regions, classes, 4) xyxy boxes and their scores, without background."""
        shape = (*proposals.shape[:2], logits.shape[1])
        xyxy = BOX_CODER.decode_single(deltas, proposals.flatten(0, 1)).view(*shape, 4)
        scores = logits.softmax(1).view(shape).where(proposals[..., 2:3] > 0, -1)
        return [xyxy[:, :, 1:], scores[..., 1:]]


def _model_card(info: CheckpointInfo, size: int | None) -> ModelCard:
    """Describe the model's preprocessing, its five graphs and its NMS settings."""
    side = size or info.size or DEFAULT_SIZE_PX
    taps = ("table", "rows", "weights")
    is_fast = info.architecture == "fast-rcnn"
    return ModelCard(
        class_names=info.class_names,
        resize=Resize(mode="fit", width=side, height=side, multiple=16, size_step=1),
        extra_inputs=(ExtraInput(name="proposals", role="proposals", rows=PROPOSALS_PER_IMAGE),),
        graphs=(
            Graph(name="trunk", takes=("image",), gives=("maps",), exact=not is_fast),
            Graph(name="taps", takes=("maps", "proposals"), gives=taps, exact=True),
            Graph(name="cut", takes=taps, gives=("regions",), exact=True, sums_rows=True),
            Graph(name="head", takes=("regions",), gives=("logits", "codes")),
            Graph(
                name="decode",
                takes=("proposals", "logits", "codes"),
                gives=("boxes", "scores"),
                exact=True,
            ),
        ),
        layout=Layout(boxes="boxes", scores="scores", clip=True),
        recipe=detbench.Recipe("greedy", iou=0.3, score_floor=0.01, max_detections=100),
    )


def restore(
    architecture: str, options: detbench.LoadOptions
) -> tuple[RegionNetwork, CheckpointInfo]:
    """Return the model in `options.weights`, or a seeded random one with COCO's classes."""
    path = options.weights
    info = CheckpointInfo(list(detbench.COCO_CLASSES), architecture, backbone=options.backbone)
    if path:
        state, info, *_ = checkpoints.read_checkpoint(path)
    if info.architecture != architecture:
        raise detbench.DetbenchError(f"{path}: was not written by training {architecture}")
    with seeded():
        model = RegionNetwork(info)
    if path:
        checkpoints.load_state(model, state, path, architecture)
    return model, info


def load(architecture: str, options: detbench.LoadOptions) -> TorchDetector:
    """Load `r-cnn` or `fast-rcnn`."""
    model, info = restore(architecture, options)
    detector = TorchDetector(model, options)
    detector.use(
        _model_card(info, options.size),
        Normalise(*IMAGENET_MEAN_AND_STD),
        trunk=RegionNetwork.trunk,
        taps=RegionNetwork.taps,
        cut=lambda model, *taps: [sum_rows(*taps)],
        head=RegionNetwork.head,
        decode=RegionNetwork.decode,
    )
    return detector


def _sample_regions(proposals: Tensor, xyxy: Tensor, labels: Tensor, count: int) -> list[Tensor]:
    """Sample `count` training regions for an image whose objects are `xyxy` and `labels`.

    Up to half of the regions are foreground. If there are too few, the sample is repeated. Return
    the regions, their target classes, and the deltas to the objects that they overlap most.
    """
    # A made-up region, and a made-up object outside the image, keep both lists from being empty.
    filler = torch.tensor([[0.0, 0, 8, 8]])
    regions = torch.cat([proposals[proposals[:, 2] > 0], xyxy, filler])
    objects = torch.cat([xyxy, -filler.roll(2)])
    classes = functional.pad(labels + 1, (0, 1))
    iou, match = detbench.boxes.iou(regions[:, None], objects).max(1)
    is_foreground = iou >= FOREGROUND_IOU
    shuffled = torch.randperm(len(regions))
    foreground = shuffled[is_foreground[shuffled]][: count // 2]
    chosen = torch.cat([foreground, shuffled[~is_foreground[shuffled]]])
    chosen = chosen[torch.arange(count) % len(chosen)]
    deltas = BOX_CODER.encode_single(objects[match[chosen]], regions[chosen])
    return [regions[chosen], classes[match[chosen]] * is_foreground[chosen], deltas]


def train(architecture: str, job: detbench.TrainingJob) -> Path:
    """Train `r-cnn` or `fast-rcnn`, and return the best checkpoint's path."""
    pretrained = None
    previous = CheckpointInfo()
    if job.start.weights:
        pretrained, previous = restore(architecture, job.start)
    size = job.start.size or previous.size
    backbone = job.backbone or previous.backbone or job.start.backbone
    info = CheckpointInfo(list(job.start.class_names), architecture, size, backbone)
    with seeded(job.seed):
        model = RegionNetwork(info, pretrained=job.backbone is not None)
    if pretrained:
        take_what_fits(model, pretrained, ["classes", "codes"])
    preprocessor = CardDetector(_model_card(info, size), {})
    device = torch.device(job.start.device)
    normalise = Normalise(*IMAGENET_MEAN_AND_STD).to(device)

    def prepare(examples: Sequence[Example]) -> object:
        """Resize the images and run selective search, which the loop does in another thread."""
        return examples, *preprocessor.feed([example.image for example in examples])

    def loss(prepared: Any) -> Tensor:
        """Return the regions' cross-entropy, plus the smooth L1 loss of the foreground's deltas."""
        examples, feed, transforms = prepared
        by_image = [
            _sample_regions(
                torch.from_numpy(proposals),
                torch.tensor(transform.to_network(example.xyxy.numpy())).float(),
                example.labels,
                TRAINING_REGIONS_PER_IMAGE[architecture],
            )
            for example, transform, proposals in zip(
                examples, transforms, feed.tensors["proposals"], strict=True
            )
        ]
        regions, classes, target_deltas = (
            torch.stack(column).to(device) for column in zip(*by_image, strict=True)
        )
        [maps] = model.trunk(normalise(on_device(feed.tensors["image"], device)))
        logits, deltas = model.head(sum_rows(*model.taps(maps, regions)))
        classes = classes.flatten()
        foreground = classes.nonzero()[:, 0]
        box_loss = functional.smooth_l1_loss(
            deltas.unflatten(1, (-1, 4))[foreground, classes[foreground]],
            target_deltas.flatten(0, 1)[foreground],
            beta=1 / 9,  # as in torchvision's Faster R-CNN
            reduction="sum",
        )
        return functional.cross_entropy(logits, classes) + box_loss / len(classes)

    trainee = Trainee(
        model=model,
        prepare=prepare,
        loss=loss,
        reduced=[model.backbone, model.hidden],
        save=partial(checkpoints.save_checkpoint, model, info),
        load=partial(load, architecture),
        learning_rate=4e-4,
    )
    return fit(job, trainee)
