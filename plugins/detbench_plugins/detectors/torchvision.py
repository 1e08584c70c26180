"""Run torchvision's one-stage detectors, and preprocess images for all of its detectors.

Each detector is split into graphs, which are functions from named tensors to named tensors, and a
`ModelCard` lists them. A runtime may run the network's graph at low precision, while an `exact`
graph, such as box decoding, stays in fp32. The graphs call the model's own layers, but they stop
before the final NMS, which the harness does.

The canvas is the padded batch that the network sees. A level is one map of the feature pyramid.
Deltas are a box's regression values, relative to its anchor. Their tensors are named `codes`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList

import detbench
from detbench.models.card import ExtraInput, Graph, ImageInput, Layout, ModelCard, Resize
from detbench_plugins.detectors.torchvision_models import (
    raise_candidate_limits,
    restore,
    set_input_size,
)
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

# Both are (images, 2) tensors of width and height: of each resized image, and of the canvas.
SIZE_INPUTS = (
    ExtraInput(name="resized", role="resized_wh"),
    ExtraInput(name="canvas", role="canvas_wh"),
)
# A detector's graphs, the layout of their final outputs, and each graph's function by name.
Pipeline = tuple[tuple[Graph, ...], Layout, dict[str, Any]]


def load(builder: str, options: detbench.LoadOptions) -> TorchDetector:
    """Load the one-stage model that the torchvision function named `builder` makes."""
    adapter = SingleShotDetector if builder.startswith("ssd") else DenseDetector
    return adapter.load(builder, options)


class TorchvisionDetector(TorchDetector):
    """This base class loads a torchvision model and preprocesses images as the model would."""

    @classmethod
    def load(cls, builder: str, options: detbench.LoadOptions) -> Self:
        """Restore the model, and describe it with a card that has its own NMS settings."""
        model, info, notes = restore(builder, options)
        set_input_size(model, options.size or info.size)
        raise_candidate_limits(model, options.max_detections or 0)
        detector = cls(model, options)
        graphs, layout, functions = detector.pipeline()
        transform = model.transform
        heads = getattr(model, "roi_heads", model)
        card = ModelCard(
            class_names=info.class_names,
            resize=_resize_rule(transform),
            image=ImageInput(dtype="float32"),
            extra_inputs=() if transform.fixed_size else SIZE_INPUTS,
            graphs=graphs,
            layout=layout,
            recipe=detbench.Recipe(
                "greedy", heads.nms_thresh, heads.score_thresh, heads.detections_per_img
            ),
            notes=tuple(notes),
        )
        detector.use(card, Normalise(transform.image_mean, transform.image_std), **functions)
        return detector

    def pipeline(self) -> Pipeline:
        """Return the graphs, the layout of their final outputs, and each graph's function."""
        raise NotImplementedError

    def feed(self, images: Sequence[detbench.Pixels]) -> tuple[Feed, list[detbench.Transform]]:
        """Resize, normalise and pad the images on the model's device, as torchvision does.

        `pixels.draw` gives the same pixels, but only on the CPU. These models resize in float32, so
        on a GPU it would upload a float canvas, where this uploads bytes and resizes them there.
        """
        # The transforms need not clip boxes, because the decode graph does.
        placed = pixels.place(self.card.resize, images, clip=False)
        # `Normalise` holds its mean and std as (3, 1, 1) tensors, already scaled to 0-255 pixels.
        scale = 1 / self.normalise.std
        offset = -self.normalise.mean * scale
        channels_last = torch.zeros((len(images), *placed.canvas, 3), device=self.device)
        canvas = channels_last.permute(0, 3, 1, 2)
        # A span is (top, left, height, width). Images are not centred, so top and left are 0.
        for target, image, (_, _, height, width) in zip(canvas, images, placed.spans, strict=True):
            original = as_planes(image, self.device).unsqueeze(0).float()
            [resized] = torch.nn.functional.interpolate(original, (height, width), mode="bilinear")
            torch.addcmul(offset, resized, scale, out=target[:, :height, :width])
        sizes = {
            port.name: on_device(pixels.extra_input(port, placed), self.device)
            for port in self.card.extra_inputs
        }
        return Feed({"image": canvas, **sizes}, placed.canvas), placed.transforms


def _resize_rule(transform: Any) -> Resize:
    """Describe the resizing and padding that a `GeneralizedRCNNTransform` does."""
    if transform.fixed_size:
        width, height = transform.fixed_size
        return Resize(mode="stretch", width=width, height=height, interpolation="float")
    # torchvision pads with 0 after normalising, which is the mean colour before it.
    red, green, blue = (255 * mean for mean in transform.image_mean)
    return Resize(
        mode="fit",
        width=transform.max_size,
        height=transform.max_size,
        shorter=transform.min_size[-1],
        rounding="down",
        interpolation="float",
        multiple=transform.size_divisible,  # the canvas is padded up to a multiple of this
        padding=(red, green, blue),
        size_step=1,  # so any input size may be asked for
    )


def anchors_at(
    indices: Tensor, cell_anchors: Tensor, grid_shape: Sequence[int], canvas_wh: Tensor
) -> Tensor:
    """Return some of a level's anchors as xyxy in canvas pixels, without generating them all.

    Args:
        indices: Positions in the level's anchors, which are ordered by row, column and shape.
        cell_anchors: The (shapes, 4) anchors of the cell at the origin.
        grid_shape: The level's height and width in cells.
        canvas_wh: The canvas's width and height, as (images, 2).
    """
    cells = indices // len(cell_anchors)
    rows = cells // grid_shape[1]
    x = (cells - rows * grid_shape[1]) * (canvas_wh[0, 0] / grid_shape[1]).floor()
    y = rows * (canvas_wh[0, 1] / grid_shape[0]).floor()
    shapes = indices - cells * len(cell_anchors)
    return torch.stack([x, y] * 2, -1) + cell_anchors.to(indices.device)[shapes]


def clip_boxes(xyxy: Tensor, sizes_wh: Tensor) -> Tensor:
    """Clip boxes to images of these widths and heights."""
    return torch.minimum(xyxy.clamp(min=0), torch.cat([sizes_wh, sizes_wh], -1))


def foreground_scores(logits: Tensor) -> Tensor:
    """Return softmax scores, with the background's (class 0) made negative so it is never kept."""
    scores = logits.softmax(-1)
    return torch.cat([scores[..., :1] - 2, scores[..., 1:]], -1)


class DenseDetector(TorchvisionDetector):
    """This adapter runs RetinaNet and FCOS, which score every anchor of every level."""

    # For each network and each of its inputs, this lists the axes whose length varies: here, the
    # image's height and width. `decode` needs no entry, because an exact graph is not in
    # `networks`.
    dynamic_axes = {"model": [[2, 3]]}

    def pipeline(self) -> Pipeline:
        level_count = len(self.model.anchor_generator.sizes)
        maps = tuple(f"{name}_{n}" for n in range(level_count) for name in ("logits", "codes"))
        graphs = (
            Graph(name="model", takes=("image",), gives=maps),
            Graph(
                name="decode",
                takes=("resized", "canvas", *maps),
                gives=("boxes", "scores", "labels"),
                exact=True,
            ),
        )
        layout = Layout(boxes="boxes", scores="scores", labels="labels")
        return graphs, layout, {"model": _dense_network, "decode": _dense_candidates}


def _dense_network(model: Any, image: Tensor) -> list[Tensor]:
    """Return each level's class logits and then its deltas, to which FCOS appends centre-ness.

    Each tensor is (images, height, width, anchors, values).
    """
    outputs = []
    for level in model.backbone(image).values():
        head = model.head([level])
        deltas = [head[name] for name in ("bbox_regression", "bbox_ctrness") if name in head]
        for values in (head["cls_logits"], torch.cat(deltas, 2)):
            outputs.append(values.unflatten(1, (*level.shape[2:], -1)))
    return outputs


def _dense_scores(deltas: Tensor, logits: Tensor, indices: Tensor | None) -> Tensor:
    """Turn class logits into scores. FCOS takes the geometric mean with its centre-ness.

    `best_pairs` calls this with `logits` already gathered at the anchors `indices` (`None` for
    all). `deltas` is (images, anchors, 4 or 5) for every anchor, so it is gathered here.
    """
    if deltas.shape[2] == 4:  # RetinaNet has no centre-ness
        return logits.sigmoid()
    return (logits.sigmoid() * rows_of(deltas, indices)[..., 4:].sigmoid()).sqrt()


def _dense_candidates(
    model: Any, resized_wh: Tensor, canvas_wh: Tensor, *maps: Tensor
) -> list[Tensor]:
    """Return xyxy boxes, scores and labels for each level's best (anchor, class) pairs.

    The top-k selection is done here and not by `portable.decoding`, because torchvision limits each
    level separately, and because this way only the selected anchors are decoded or leave the GPU.
    """
    # FCOS's box coder has no `decode_single`.
    decode = getattr(model.box_coder, "decode_single", model.box_coder.decode)
    by_level = []
    for logits, deltas, cell_anchors in zip(
        maps[::2], maps[1::2], model.anchor_generator.cell_anchors, strict=True
    ):
        deltas = deltas.flatten(1, 3)
        activate = partial(_dense_scores, deltas)
        indices, labels, scores = best_pairs(logits.flatten(1, 3), activate, model.topk_candidates)
        anchors = anchors_at(indices, cell_anchors, logits.shape[1:3], canvas_wh)
        xyxy = decode(rows_of(deltas, indices)[..., :4].flatten(0, 1), anchors.flatten(0, 1))
        by_level.append((clip_boxes(xyxy.view(anchors.shape), resized_wh[:, None]), scores, labels))
    return [torch.cat(column, 1) for column in zip(*by_level, strict=True)]


class SingleShotDetector(TorchvisionDetector):
    """This adapter runs SSD and SSDLite. Their input size is fixed, and so are their anchors."""

    def pipeline(self) -> Pipeline:
        shape = self.model.transform.fixed_size[::-1]
        blank = torch.zeros((1, 3, *shape), device=self.device)
        levels = list(self.model.backbone(blank).values())
        [anchors] = self.model.anchor_generator(ImageList(blank, [shape]), levels)
        graphs = (
            Graph(name="model", takes=("image",), gives=("logits", "codes")),
            Graph(name="decode", takes=("logits", "codes"), gives=("boxes", "scores"), exact=True),
        )
        layout = Layout(boxes="boxes", scores="scores", class_limit=self.model.topk_candidates)
        return graphs, layout, {"model": _ssd_network, "decode": partial(_ssd_decode, anchors)}


def _ssd_network(model: Any, image: Tensor) -> tuple[Tensor, ...]:
    head = model.head(list(model.backbone(image).values()))
    return head["cls_logits"], head["bbox_regression"]


def _ssd_decode(anchors: Tensor, model: Any, logits: Tensor, deltas: Tensor) -> list[Tensor]:
    """Return (images, anchors, 4) xyxy boxes and (images, anchors, classes) scores."""
    xyxy = torch.stack([model.box_coder.decode_single(of_image, anchors) for of_image in deltas])
    size_wh = xyxy.new_tensor(model.transform.fixed_size)
    return [clip_boxes(xyxy, size_wh), foreground_scores(logits)]
