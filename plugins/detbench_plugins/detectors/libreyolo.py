"""Run YOLOv1, v2, v4, v7 and YOLOX, and fine-tune the last two.

Only LibreYOLO's networks, decoders and losses are used. detbench fetches and opens the files
itself, and nothing is sent anywhere. A wrapper is LibreYOLO's object around a network, which is its
`.model`. A variant is LibreYOLO's letter for a network's size.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import libreyolo
import torch
from libreyolo.postprocess import darknet_yolo, yolo7, yolox
from msgspec.structs import replace
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import detbench
from detbench.models.card import ExtraInput, Graph, Layout, ModelCard, Resize
from detbench_plugins.pytorch import checkpoints
from detbench_plugins.pytorch.batch_norm import settle_batch_norms
from detbench_plugins.pytorch.checkpoints import CheckpointInfo
from detbench_plugins.pytorch.detector import (
    Normalise,
    TorchDetector,
    letterboxed,
    round_up,
    seeded,
)
from detbench_plugins.pytorch.examples import Example
from detbench_plugins.pytorch.pickles import WEIGHTS_OPTION
from detbench_plugins.pytorch.training_loop import Trainee, fit, take_what_fits

# For each detector, this has its wrapper's class, its variant, and a tensor in its checkpoints.
MODELS = {
    "yolov1": (libreyolo.LibreYOLO1, "b", "yolo1.layers.0.conv.weight"),
    "yolov2": (libreyolo.LibreYOLO2, "b", "yolo2.layers.0.conv.weight"),
    "yolov4": (libreyolo.LibreYOLO4, "b", "yolo4.layers.0.conv.weight"),
    "yolov7": (libreyolo.LibreYOLO7, "b", "layers.105.heads.0.head_conv.weight"),
    "yolox-s": (libreyolo.LibreYOLOX, "s", "head.cls_preds.0.weight"),
}
STRIDE_PX = 32  # the input's sides must be multiples of the coarsest stride
CLASS_LAYERS = ("cls_preds", "head_conv", "implicit_m")


def build(name: str, classes: int, variant: str | None = None) -> Any:
    """Return a wrapper around a network with random weights."""
    wrapper_class, usual_variant, _ = MODELS[name]
    return wrapper_class(None, size=variant or usual_variant, nb_classes=classes, device="cpu")


def restore(name: str, options: detbench.LoadOptions) -> tuple[Any, CheckpointInfo, list[str]]:
    """Return the wrapper for `options.weights`, what its checkpoint records, and notes for users.

    Without weights, the network is random but seeded, and has the published model's classes.
    """
    wrapper_class, usual_variant, known_tensor = MODELS[name]
    voc_names = getattr(wrapper_class, "DEFAULT_NAMES", None)  # YOLOv1 is trained on Pascal VOC
    published_names = list(voc_names.values() if voc_names else detbench.COCO_CLASSES)
    path = options.weights
    if path is None:
        with seeded():
            wrapper = build(name, len(published_names))
            if not voc_names:  # YOLOv1's fully connected layers take only one input size
                settle_batch_norms(wrapper.model, wrapper.model)
        return wrapper, CheckpointInfo(published_names), []
    which = options.options.get(WEIGHTS_OPTION)
    state, info, _, notes = checkpoints.read_checkpoint(path, known_tensor, which)
    variant = wrapper_class.detect_size(state)
    classes = wrapper_class.detect_nb_classes(state)
    if not variant or not classes:
        raise detbench.DetbenchError(f"{path}: is not a LibreYOLO checkpoint of {name}")
    if not info.class_names and classes == len(published_names):
        info.class_names = published_names
    checkpoints.require_names(path, classes, info.class_names)
    with seeded():
        wrapper = build(name, classes, variant)
    checkpoints.load_state(wrapper.model, state, path, name)
    if variant != usual_variant:
        notes.append(f"It is of size {variant}, not {usual_variant}.")
    return wrapper, info, notes


def _resize_rule(name: str, wrapper: Any, size: int | None) -> Resize:
    """Describe LibreYOLO's resizing to a square: YOLOv1 is stretched, and the others are padded."""
    side = round_up(size or wrapper.input_size, STRIDE_PX)
    if name == "yolov1" and side != wrapper.input_size:
        raise detbench.Unsupported(f"YOLOv1 is made for size {wrapper.input_size} alone")
    grey = 114 if name in ("yolov7", "yolox-s") else 128
    return Resize(
        mode="stretch" if name == "yolov1" else "fit",
        width=side,
        height=side,
        rounding="down",
        interpolation="antialias",
        padding=(grey, grey, grey),
    )


def network_input(name: str, pixels: Tensor) -> Tensor:
    """Convert RGB from 0 to 1 into what the network takes. Only YOLOX differs: BGR up to 255."""
    return 255 * pixels.flip(1) if name == "yolox-s" else pixels


def _decode(name: str, model: Any, resized_wh: Tensor, *heads: Tensor) -> list[Tensor]:
    """Return (images, anchors, 4) xyxy boxes, clipped to the resized image, and class scores.

    A box without area scores -1, which keeps it out of NMS.
    """
    maps = [head.contiguous() for head in heads]
    as_tensor = heads[0].new_tensor
    if name == "yolox-s":
        rows = yolox.decode_outputs(maps)
        xyxy = detbench.boxes.cxcywh_to_xyxy(rows[..., :4])
        scores = rows[..., 4:5] * rows[..., 5:]  # objectness times each class's probability
    else:
        if name == "yolov7":
            anchors = [as_tensor(level).view(-1, 2) for level in model.anchors]
            rows = yolo7.decode_export(maps, anchors, model.strides, model.num_classes).mT
        else:
            specs = model.net.detection_specs()
            anchors = [as_tensor(spec.anchors) for spec in specs]
            rows = darknet_yolo.decode_export(maps, specs, anchors).mT
        xyxy = rows[..., :4]
        scores = rows[..., 4:]
    xyxy = torch.minimum(xyxy.clamp(min=0), torch.cat([resized_wh, resized_wh], 1)[:, None])
    has_area = (xyxy[..., 2:3] > xyxy[..., 0:1]) & (xyxy[..., 3:4] > xyxy[..., 1:2])
    return [xyxy, scores.where(has_area, -1)]


def load(name: str, options: detbench.LoadOptions) -> TorchDetector:
    """Load a detector as two graphs: the network, and its box decoding, which stays in fp32."""
    wrapper, info, notes = restore(name, options)
    model = wrapper.model
    detector = TorchDetector(model, options)
    head_count = len(model.net.detection_specs()) if hasattr(model, "net") else 3
    heads = tuple(f"head_{number}" for number in range(head_count))
    card = ModelCard(
        class_names=info.class_names,
        resize=_resize_rule(name, wrapper, options.size or info.size),
        extra_inputs=(ExtraInput(name="resized", role="resized_wh"),),
        graphs=(
            Graph(name="model", takes=("image",), gives=heads),
            Graph(name="decode", takes=("resized", *heads), gives=("boxes", "scores"), exact=True),
        ),
        layout=Layout(boxes="boxes", scores="scores", one_class_per_box=True, clip=True),
        recipe=detbench.Recipe("greedy", iou=0.6, score_floor=0.001, max_detections=300),
        notes=tuple(notes),
    )
    detector.use(
        card,
        Normalise(),
        model=lambda model, pixels: model(network_input(name, pixels)),
        decode=partial(_decode, name),
    )
    return detector


def train(name: str, job: detbench.TrainingJob) -> Path:
    """Train YOLOX or YOLOv7 with LibreYOLO's loss, and return the best checkpoint's path."""
    if job.backbone:
        raise detbench.DetbenchError(f"{name} takes no other backbone than its own")
    pretrained = restore(name, job.start)[0] if job.start.weights else None
    info = CheckpointInfo(list(job.start.class_names), name, job.start.size)
    with seeded(job.seed):
        wrapper = build(name, len(info.class_names), pretrained.size if pretrained else None)
    model = wrapper.model
    if name == "yolox-s":
        model.init_weights()
        head = model.head
        half_precision_parts = [model.backbone, *head.stems, *head.cls_convs, *head.reg_convs]
    else:
        model.initialize_biases()
        half_precision_parts = model.layers[:-1]
    if pretrained:
        take_what_fits(model, pretrained.model, CLASS_LAYERS)
    # Padding only to the stride's next multiple is faster than padding to a square.
    resize = replace(_resize_rule(name, wrapper, info.size), multiple=STRIDE_PX)
    device = torch.device(job.start.device)

    def loss(examples: Sequence[Example]) -> Tensor:
        """Return the batch's loss. Each target is a label, and then cxcywh in input pixels."""
        batch = letterboxed(resize, [example.image for example in examples], device)
        by_image = []
        for transform, example in zip(batch.transforms, examples, strict=True):
            xyxy = torch.tensor(transform.to_network(example.xyxy.numpy())).float()
            cxcywh = detbench.boxes.xyxy_to_cxcywh(xyxy)
            by_image.append(torch.cat([example.labels[:, None], cxcywh], 1))
        targets = pad_sequence(by_image, batch_first=True).to(device)
        total: Tensor = model(network_input(name, batch.inputs[0]), targets)["total_loss"]
        return total

    trainee = Trainee(
        model=model,
        loss=loss,
        reduced=half_precision_parts,
        save=partial(checkpoints.save_checkpoint, model, info),
        load=partial(load, name),
        learning_rate=3e-4 if pretrained else 2e-3,
    )
    return fit(job, trainee)
