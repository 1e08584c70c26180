"""Run ultralytics' YOLO and RT-DETR models, and fine-tune the YOLO models.

The preprocessing and the recipe (the NMS settings) are those of ultralytics' validator, which gave
the published AP. Each adapter states them in a `ModelCard`, from which the shared code resizes
images and decodes the network's outputs.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import detbench
from detbench.models.card import Graph, Layout, ModelCard, Resize
from detbench_plugins.detectors.ultralytics_models import build, input_channels, restore
from detbench_plugins.pytorch.checkpoints import CheckpointInfo, save_checkpoint
from detbench_plugins.pytorch.detector import (
    Normalise,
    TorchDetector,
    letterboxed,
    round_up,
    seeded,
)
from detbench_plugins.pytorch.examples import Example
from detbench_plugins.pytorch.training_loop import Trainee, fit, take_what_fits

# These six are the defaults of ultralytics' validator.
DEFAULT_SIZE_PX = 640
SCORE_THRESHOLD = 0.001
NMS_IOU = 0.7
MAX_DETECTIONS = 300
MAX_CANDIDATES = 30_000
PADDING_RGB = (114, 114, 114)

PADDING_OPTION = "padding"
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # of red, green and blue: ITU-R BT.601, as OpenCV has them


def load(name: str, options: detbench.LoadOptions) -> TorchDetector:
    """Load a model, to run at the requested size or else at the size that it was trained at."""
    model, info, notes = restore(name, options)
    size = options.size or info.size or DEFAULT_SIZE_PX
    if type(model.model[-1]).__name__ == "RTDETRDecoder":
        return _rt_detr(model, options, size, info.class_names, notes)
    return Yolo(model, options, size, info.class_names, notes)


def _letterbox(size: int, stride: int, is_tight: bool) -> Resize:
    """Describe a letterbox that scales the longer side to `size`, and pads to a stride's multiple.

    ultralytics' validator rounds the resized sides up, and adds half a stride before it pads. The
    tight letterbox is its predictor's, which does neither.
    """
    side = round_up(size, stride)
    return Resize(
        mode="fit",
        width=side,
        height=side,
        rounding="nearest" if is_tight else "up",
        multiple=stride,
        spare=0 if is_tight else stride // 2,
        centred=True,
        padding=PADDING_RGB,
        size_step=stride,
    )


class _NormaliseToGrey(Normalise):
    """This converts RGB to luma, for a model that was trained with `channels: 1`."""

    luma: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("luma", torch.tensor(LUMA_WEIGHTS)[:, None, None])

    def forward(self, canvas: Tensor) -> Tensor:
        return (super().forward(canvas) * self.luma).sum(1, keepdim=True)


def _normaliser(model: Any) -> Normalise:
    return _NormaliseToGrey() if input_channels(model) == 1 else Normalise()


def _raw_outputs(model: Any, pixels: Tensor) -> tuple[Tensor, ...]:
    """Return class logits and undecoded box distances, each (images, values, anchors)."""
    raw = model(pixels)
    raw = raw.get("one2one", raw)  # the NMS-free head's, if there is one
    return raw["scores"], raw["boxes"]


class Yolo(TorchDetector):
    """This adapter runs a YOLO model up to its head's raw outputs.

    Boxes are decoded outside the network, so only for anchors that score well, and always in fp32.
    """

    preprocess_options = (PADDING_OPTION,)

    def __init__(
        self,
        model: Any,
        options: detbench.LoadOptions,
        size: int,
        class_names: list[str],
        notes: list[str],
    ) -> None:
        """Fuse the model's layers, and describe it with a card."""
        padding = options.options.get(PADDING_OPTION, "val")
        if padding not in ("val", "tight"):
            raise detbench.DetbenchError(f"--option padding is val or tight, not {padding!r}")
        head = model.model[-1]
        is_nms_free = getattr(head, "one2one_cv2", None) is not None
        if is_nms_free:
            model.end2end = True  # before fuse(), which deletes the head that is not in use
        super().__init__(model.eval().fuse(verbose=False), options)
        head.training = True  # this flag alone makes the head return its raw outputs
        strides = tuple(int(stride) for stride in head.stride)
        limit = MAX_DETECTIONS if is_nms_free else MAX_CANDIDATES
        method = "none" if is_nms_free else "greedy"
        card = ModelCard(
            class_names=class_names,
            resize=_letterbox(size, max(strides), is_tight=padding == "tight"),
            graphs=(Graph(name="model", takes=("image",), gives=("logits", "distances")),),
            layout=Layout(
                boxes="distances",
                scores="logits",
                transposed=True,
                box_format="distances",
                strides=strides,
                activation="sigmoid",
                limit=max(limit, options.max_detections or 0),
                clip=True,
            ),
            recipe=detbench.Recipe(method, NMS_IOU, SCORE_THRESHOLD, MAX_DETECTIONS),
            notes=tuple(notes),
        )
        self.use(card, _normaliser(model), model=_raw_outputs)
        # The height and width (axes 2 and 3) of the network's only input vary between images.
        self.dynamic_axes = {"model": [[2, 3]]}


def _rt_detr(
    model: Any, options: detbench.LoadOptions, size: int, class_names: list[str], notes: list[str]
) -> TorchDetector:
    """Wrap an RT-DETR, which takes a square and gives a box, score and label for each query."""
    detector = TorchDetector(model.eval().fuse(verbose=False), options)
    side = round_up(size, 32)  # its backbone's stride
    card = ModelCard(
        class_names=class_names,
        resize=Resize(mode="stretch", width=side, height=side),
        graphs=(Graph(name="model", takes=("image",), gives=("rows",)),),
        layout=Layout(
            boxes="rows[0:4]",
            scores="rows[4]",
            labels="rows[5]",
            box_format="cxcywh",
            units="canvas",
        ),
        recipe=detbench.Recipe("none", NMS_IOU, SCORE_THRESHOLD, MAX_DETECTIONS),
        notes=tuple(notes),
    )
    detector.use(card, _normaliser(model), model=lambda model, pixels: (model(pixels)[0],))
    return detector


def train(name: str, job: detbench.TrainingJob) -> Path:
    """Train a YOLO model with ultralytics' loss, and return the best checkpoint's path."""
    from ultralytics.cfg import get_cfg  # ultralytics_models must be the first to import it

    if job.backbone:
        raise detbench.DetbenchError(f"{name} takes no other backbone than its own")
    size = job.start.size or DEFAULT_SIZE_PX
    info = CheckpointInfo(list(job.start.class_names), name, size)
    with seeded(job.seed):
        model = build(name, info.class_names)
    if job.start.weights:
        class_layers = [f"cv3.{level}.2." for level in range(len(model.stride))]
        take_what_fits(model, restore(name, job.start)[0], class_layers)
    model.args = get_cfg()  # the loss reads the weights of its three terms from here
    device = torch.device(job.start.device)
    resize = _letterbox(size, int(model.stride.max()), is_tight=True)  # less padding is faster

    def loss(examples: Sequence[Example]) -> Tensor:
        """Return the mean loss per image. Targets are cxcywh, as fractions of the padded input."""
        batch = letterboxed(resize, [example.image for example in examples], device)
        [pixels] = batch.inputs
        height, width = pixels.shape[2:]
        boxes = [
            torch.tensor(transform.to_network(example.xyxy.numpy()))
            for transform, example in zip(batch.transforms, examples, strict=True)
        ]
        cxcywh = detbench.boxes.xyxy_to_cxcywh(torch.cat(boxes).float())
        targets = {
            "batch_idx": torch.cat([torch.full_like(e.labels, i) for i, e in enumerate(examples)]),
            "cls": torch.cat([example.labels for example in examples]),
            "bboxes": cxcywh / torch.tensor([width, height] * 2),
        }
        targets = {key: values.float().to(device) for key, values in targets.items()}
        total: Tensor = model.loss(targets, model(pixels))[0].sum()
        return total / len(examples)

    def on_progress(fraction_done: float) -> None:
        """Shift YOLO26's loss from one head to the other, in one step per ultralytics epoch."""
        criterion = getattr(model, "criterion", None)
        while getattr(criterion, "updates", math.inf) < fraction_done * (model.args.epochs - 1):
            criterion.update()  # type: ignore[union-attr]

    trainee = Trainee(
        model=model,
        loss=loss,
        reduced=[model],
        on_progress=on_progress,
        save=partial(save_checkpoint, model, info),
        load=partial(load, name),
        learning_rate=1e-3 if job.start.weights else 3e-3,
    )
    return fit(job, trainee)
