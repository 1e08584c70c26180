"""torchvision's detectors. The models' own parts do the work; the final NMS is the harness's."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList

import detbench
from detbench.models.card import ExtraInput, Graph, ImageInput, Layout, ModelCard, Resize
from detbench_plugins.detectors.torchvision_models import make_room, restore, set_input_size
from detbench_plugins.portable import pixels
from detbench_plugins.portable.detector import Feed
from detbench_plugins.pytorch.detector import (
    Normalise,
    TorchDetector,
    as_planes,
    best_pairs,
    on_device,
    rows_of,
)

SIZES = (ExtraInput(name="resized", role="resized_wh"), ExtraInput(name="canvas", role="canvas_wh"))


def load(builder: str, options: detbench.LoadOptions) -> TorchDetector:
    return (SingleShotDetector if builder.startswith("ssd") else DenseDetector).load(
        builder, options
    )


class TorchvisionDetector(TorchDetector):
    """The preprocessing that all the families share."""

    @classmethod
    def load(cls, builder: str, options: detbench.LoadOptions) -> Self:
        model, saved, notes = restore(builder, options)
        set_input_size(model, options.size or saved.size)
        make_room(model, options.max_detections or 0)
        detector, rule = cls(model, options), model.transform
        graphs, layout, functions = detector.graphs()
        heads = getattr(model, "roi_heads", model)
        card = ModelCard(
            class_names=saved.class_names,
            resize=_resize_rule(rule),
            image=ImageInput(dtype="float32"),
            extra_inputs=() if rule.fixed_size else SIZES,
            graphs=graphs,
            layout=layout,
            recipe=detbench.Recipe(
                "greedy", heads.nms_thresh, heads.score_thresh, heads.detections_per_img
            ),
            notes=tuple(notes),
        )
        detector.use(card, Normalise(rule.image_mean, rule.image_std), **functions)
        return detector

    def graphs(self) -> tuple[tuple[Graph, ...], Layout, dict[str, Any]]:
        """The graphs, the layout of what they give, and each one's function."""
        raise NotImplementedError

    def feed(self, images: Sequence[detbench.Pixels]) -> tuple[Feed, list[detbench.Transform]]:
        """Resize on the device, as torchvision does."""
        placed = pixels.place(self.card.resize, images, clip=False)
        gain = 1 / self.normalise.std
        canvas = torch.zeros((len(images), *placed.canvas, 3), device=self.device)
        planes = canvas.permute(0, 3, 1, 2)
        for sheet, image, (_, _, height, width) in zip(planes, images, placed.spans, strict=True):
            whole = as_planes(image, self.device).unsqueeze(0).float()
            [small] = torch.nn.functional.interpolate(whole, (height, width), mode="bilinear")
            torch.addcmul(-self.normalise.mean * gain, small, gain, out=sheet[:, :height, :width])
        sizes = {
            port.name: on_device(pixels.extra_input(port, placed), self.device)
            for port in self.card.extra_inputs
        }
        return Feed({"image": planes, **sizes}, placed.canvas), placed.transforms


def _resize_rule(rule: Any) -> Resize:
    if rule.fixed_size:
        width, height = rule.fixed_size
        return Resize(mode="stretch", width=width, height=height, interpolation="float")
    red, green, blue = (255 * mean for mean in rule.image_mean)  # 0, once it is normalised
    return Resize(
        mode="fit",
        width=rule.max_size,
        height=rule.max_size,
        shorter=rule.min_size[-1],
        rounding="down",
        interpolation="float",
        multiple=rule.size_divisible,
        padding=(red, green, blue),
        size_step=1,
    )


def anchors_at(rows: Tensor, cell_anchors: Tensor, grid: Sequence[int], canvas: Tensor) -> Tensor:
    """The anchors in these rows of a level, which has this height and width in cells."""
    cells = rows // len(cell_anchors)
    down = cells // grid[1]
    across = (cells - down * grid[1]) * (canvas[0, 0] / grid[1]).floor()
    shifts = torch.stack([across, down * (canvas[0, 1] / grid[0]).floor()] * 2, -1)
    return shifts + cell_anchors.to(rows.device)[rows - cells * len(cell_anchors)]


def clipped(xyxy: Tensor, sizes: Tensor) -> Tensor:
    """Boxes cut off at these widths and heights: those of the resized images, before padding."""
    return torch.minimum(xyxy.clamp(min=0), torch.cat([sizes, sizes], -1))


def _dense_network(model: Any, image: Tensor) -> list[Tensor]:
    """Per level, (images, height, width, anchors, values) of classes, and then of boxes."""
    outputs = []
    for level in model.backbone(image).values():
        head = model.head([level])
        codes = [head[name] for name in ("bbox_regression", "bbox_ctrness") if name in head]
        for values in (head["cls_logits"], torch.cat(codes, 2)):
            outputs.append(values.unflatten(1, (*level.shape[2:], -1)))
    return outputs


def _dense_scores(codes: Tensor, logits: Tensor, rows: Tensor | None) -> Tensor:
    if codes.shape[2] == 4:
        return logits.sigmoid()
    return (logits.sigmoid() * rows_of(codes, rows)[..., 4:].sigmoid()).sqrt()  # FCOS's centreness


def _dense_candidates(model: Any, resized: Tensor, canvas: Tensor, *levels: Tensor) -> list[Tensor]:
    decode = getattr(model.box_coder, "decode_single", model.box_coder.decode)  # FCOS has no first
    found, shapes = [], model.anchor_generator.cell_anchors
    for logits, codes, cell_anchors in zip(levels[::2], levels[1::2], shapes, strict=True):
        codes = codes.flatten(1, 3)
        activate = partial(_dense_scores, codes)
        rows, labels, scores = best_pairs(logits.flatten(1, 3), activate, model.topk_candidates)
        anchors = anchors_at(rows, cell_anchors, logits.shape[1:3], canvas)
        xyxy = decode(rows_of(codes, rows)[..., :4].flatten(0, 1), anchors.flatten(0, 1))
        found.append((clipped(xyxy.view(anchors.shape), resized[:, None]), scores, labels))
    return [torch.cat(column, 1) for column in zip(*found, strict=True)]


class DenseDetector(TorchvisionDetector):
    """RetinaNet and FCOS."""

    dynamic_axes = {"model": [[2, 3]]}

    def graphs(self) -> tuple[tuple[Graph, ...], Layout, dict[str, Any]]:
        count = len(self.model.anchor_generator.sizes)
        levels = tuple(f"{name}_{level}" for level in range(count) for name in ("logits", "codes"))
        takes, gives = ("resized", "canvas", *levels), ("boxes", "scores", "labels")
        graphs = (
            Graph(name="model", takes=("image",), gives=levels),
            Graph(name="decode", takes=takes, gives=gives, exact=True),
        )
        layout = Layout(boxes="boxes", scores="scores", labels="labels")
        return graphs, layout, {"model": _dense_network, "decode": _dense_candidates}


def _single_shot_network(model: Any, image: Tensor) -> tuple[Tensor, ...]:
    head = model.head(list(model.backbone(image).values()))
    return head["cls_logits"], head["bbox_regression"]


def _single_shot_boxes(anchors: Tensor, model: Any, logits: Tensor, codes: Tensor) -> list[Tensor]:
    xyxy = torch.stack([model.box_coder.decode_single(of_image, anchors) for of_image in codes])
    return [clipped(xyxy, xyxy.new_tensor(model.transform.fixed_size)), without_background(logits)]


def without_background(logits: Tensor) -> Tensor:
    """Each class's chance, and a score below 0 for class 0."""
    chances = logits.softmax(-1)
    return torch.cat([chances[..., :1] - 2, chances[..., 1:]], -1)


class SingleShotDetector(TorchvisionDetector):
    """SSD and SSDLite."""

    def graphs(self) -> tuple[tuple[Graph, ...], Layout, dict[str, Any]]:
        shape = self.model.transform.fixed_size[::-1]
        blank = torch.zeros((1, 3, *shape), device=self.device)
        levels = list(self.model.backbone(blank).values())
        [anchors] = self.model.anchor_generator(ImageList(blank, [shape]), levels)
        graphs = (
            Graph(name="model", takes=("image",), gives=("logits", "codes")),
            Graph(name="decode", takes=("logits", "codes"), gives=("boxes", "scores"), exact=True),
        )
        layout = Layout(boxes="boxes", scores="scores", class_limit=self.model.topk_candidates)
        decode = partial(_single_shot_boxes, anchors)
        return graphs, layout, {"model": _single_shot_network, "decode": decode}
