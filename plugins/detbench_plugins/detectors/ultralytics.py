"""ultralytics models under their validation recipe, which is the one behind their published AP."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import detbench
from detbench.models.card import Graph, Layout, ModelCard, Resize
from detbench_plugins.detectors.ultralytics_models import DEFAULT_SIZE, input_channels, restore
from detbench_plugins.pytorch.detector import Normalise, TorchDetector, round_up

SCORE_FLOOR, NMS_IOU, KEPT, CANDIDATES = 0.001, 0.7, 300, 30_000
GREY = (114, 114, 114)
PADDING = "padding"  # the option
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # of red, green and blue: ITU-R BT.601, as OpenCV has them


def load(name: str, options: detbench.LoadOptions) -> TorchDetector:
    model, checkpoint, notes = restore(name, options)
    options = replace(options, size=options.size or checkpoint.size or DEFAULT_SIZE)
    kind = RtDetr if type(model.model[-1]).__name__ == "RTDETRDecoder" else Yolo
    return kind(model, options, checkpoint.class_names, notes)


def letterbox(size: int, stride: int, is_tight: bool = False) -> Resize:
    """The validator's: sides round up, with half a stride to spare. Or the predictor's, tight."""
    side = round_up(size, stride)
    return Resize(
        mode="fit",
        width=side,
        height=side,
        rounding="nearest" if is_tight else "up",
        multiple=stride,
        spare=0 if is_tight else stride // 2,
        centred=True,
        padding=GREY,
        size_step=stride,
    )


class _NormaliseToGrey(Normalise):
    """For a model that was trained with `channels: 1`."""

    luma: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("luma", torch.tensor(LUMA_WEIGHTS)[:, None, None])

    def forward(self, canvas: Tensor) -> Tensor:
        return (super().forward(canvas) * self.luma).sum(1, keepdim=True)


def _normaliser(model: Any) -> Normalise:
    return _NormaliseToGrey() if input_channels(model) == 1 else Normalise()


def _raw_head(model: Any, pixels: Tensor) -> tuple[Tensor, ...]:
    raw = model(pixels)
    raw = raw.get("one2one", raw)
    return raw["scores"], raw["boxes"]


class Yolo(TorchDetector):
    """Boxes are decoded outside the network: only for candidates, and always in fp32."""

    preprocess_options = (PADDING,)

    def __init__(
        self, model: Any, options: detbench.LoadOptions, class_names: list[str], notes: list[str]
    ) -> None:
        if (padding := options.options.get(PADDING, "val")) not in ("val", "tight"):
            raise detbench.DetbenchError(f"--option {PADDING} is val or tight, not {padding!r}")
        head = model.model[-1]
        nms_free = getattr(head, "one2one_cv2", None) is not None
        if nms_free:
            model.end2end = True  # before fuse(), which deletes the head that is not in use
        super().__init__(model.eval().fuse(verbose=False), options)
        head.training = True  # this flag alone makes the head return its raw outputs
        strides = tuple(int(stride) for stride in head.stride)
        layout = Layout(
            boxes="distances",
            scores="logits",
            transposed=True,
            box_format="distances",
            strides=strides,
            activation="sigmoid",
            limit=max(KEPT if nms_free else CANDIDATES, options.max_detections or 0),
            clip=True,
        )
        card = ModelCard(
            class_names=class_names,
            resize=letterbox(options.size or DEFAULT_SIZE, max(strides), padding == "tight"),
            graphs=(Graph(name="model", takes=("image",), gives=("logits", "distances")),),
            layout=layout,
            recipe=detbench.Recipe("none" if nms_free else "greedy", NMS_IOU, SCORE_FLOOR, KEPT),
            notes=tuple(notes),
        )
        self.use(card, _normaliser(model), model=_raw_head)
        self.dynamic_axes = {"model": [[2, 3]]}


class RtDetr(TorchDetector):
    def __init__(
        self, model: Any, options: detbench.LoadOptions, class_names: list[str], notes: list[str]
    ) -> None:
        super().__init__(model.eval().fuse(verbose=False), options)
        side = round_up(options.size or DEFAULT_SIZE, 32)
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
            recipe=detbench.Recipe("none", NMS_IOU, SCORE_FLOOR, KEPT),
            notes=tuple(notes),
        )
        self.use(card, _normaliser(model), model=lambda model, pixels: (model(pixels)[0],))
