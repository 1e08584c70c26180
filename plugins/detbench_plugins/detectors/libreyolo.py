"""YOLOv1, v2, v4, v7 and YOLOX, from LibreYOLO's networks and decoders.

Only those are used: detbench fetches and opens the files itself, and nothing is sent anywhere.
"""

from functools import partial
from typing import Any

import libreyolo
import torch
from libreyolo.postprocess import darknet_yolo, yolo7, yolox
from torch import Tensor

import detbench
from detbench.models.card import ExtraInput, Graph, Layout, ModelCard, Resize
from detbench_plugins.pytorch import checkpoints
from detbench_plugins.pytorch.batch_norm import settle_batch_norms
from detbench_plugins.pytorch.detector import Normalise, TorchDetector, round_up, seeded
from detbench_plugins.pytorch.pickles import WHICH

KINDS = {  # name: its class, its size there, and a tensor that it has
    "yolov1": ("LibreYOLO1", "b", "yolo1.layers.0.conv.weight"),
    "yolov2": ("LibreYOLO2", "b", "yolo2.layers.0.conv.weight"),
    "yolov4": ("LibreYOLO4", "b", "yolo4.layers.0.conv.weight"),
    "yolov7": ("LibreYOLO7", "b", "layers.105.heads.0.head_conv.weight"),
    "yolox-s": ("LibreYOLOX", "s", "head.cls_preds.0.weight"),
}
STRIDE = 32


def build(name: str, classes: int, form: str | None = None) -> Any:
    """The library's wrapper, around a network with fresh weights."""
    kind, usual, _ = KINDS[name]
    return getattr(libreyolo, kind)(None, size=form or usual, nb_classes=classes, device="cpu")


def restore(
    name: str, options: detbench.LoadOptions
) -> tuple[Any, checkpoints.CheckpointInfo, list[str]]:
    kind, usual, landmark = KINDS[name]
    voc = getattr(getattr(libreyolo, kind), "DEFAULT_NAMES", None)  # YOLOv1 is older than COCO
    published = list(voc.values() if voc else detbench.COCO_CLASSES)
    if (path := options.weights) is None:
        with seeded():
            wrapper = build(name, len(published))
            if not voc:  # whose last layers fit one size alone
                settle_batch_norms(wrapper.model, wrapper.model)
        return wrapper, checkpoints.CheckpointInfo(published), []
    state, card, _, notes = checkpoints.read_checkpoint(path, landmark, options.options.get(WHICH))
    form, classes = (
        getattr(getattr(libreyolo, kind), f"detect_{what}")(state)
        for what in ("size", "nb_classes")
    )
    if not form or not classes:
        raise detbench.DetbenchError(f"{path}: is no {name} checkpoint of LibreYOLO's")
    if not card.class_names and classes == len(published):
        card.class_names = published
    checkpoints.require_names(path, classes, card.class_names)
    with seeded():
        wrapper = build(name, classes, form)
    checkpoints.load_state(wrapper.model, state, path, name)
    return (
        wrapper,
        card,
        notes if form == usual else [*notes, f"It is of size {form}, not {usual}."],
    )


def resize_rule(name: str, wrapper: Any, size: int | None) -> Resize:
    side = round_up(size or wrapper.input_size, STRIDE)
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


def as_trained(name: str, pixels: Tensor) -> Tensor:
    """YOLOX takes BGR from 0 to 255, and the others RGB from 0 to 1."""
    return 255 * pixels.flip(1) if name == "yolox-s" else pixels


def _decoded(name: str, model: Any, resized: Tensor, *heads: Tensor) -> list[Tensor]:
    """Corners within the image, and a score for each class."""
    maps, tensor = [head.contiguous() for head in heads], heads[0].new_tensor
    if name == "yolox-s":
        rows = yolox.decode_outputs(maps)
        xyxy, scores = detbench.boxes.cxcywh_to_xyxy(rows[..., :4]), rows[..., 4:5] * rows[..., 5:]
    else:
        if name == "yolov7":
            anchors = [tensor(level).view(-1, 2) for level in model.anchors]
            rows = yolo7.decode_export(maps, anchors, model.strides, model.num_classes).mT
        else:
            specs = model.net.detection_specs()
            rows = darknet_yolo.decode_export(maps, specs, [tensor(s.anchors) for s in specs]).mT
        xyxy, scores = rows[..., :4], rows[..., 4:]
    xyxy = torch.minimum(xyxy.clamp(min=0), torch.cat([resized, resized], 1)[:, None])
    has_area = (xyxy[..., 2:3] > xyxy[..., 0:1]) & (xyxy[..., 3:4] > xyxy[..., 1:2])
    return [xyxy, scores.where(has_area, -1)]


def load(name: str, options: detbench.LoadOptions) -> TorchDetector:
    wrapper, saved, notes = restore(name, options)
    detector = TorchDetector(model := wrapper.model, options)
    count = len(model.net.detection_specs()) if hasattr(model, "net") else 3
    heads = tuple(f"head_{number}" for number in range(count))
    card = ModelCard(
        class_names=saved.class_names,
        resize=resize_rule(name, wrapper, options.size or saved.size),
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
        model=lambda model, pixels: model(as_trained(name, pixels)),
        decode=partial(_decoded, name),
    )
    return detector
