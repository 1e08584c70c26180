"""Detection models from transformers, with their own processors at both ends."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

import detbench
from detbench.models.card import ExtraInput, Graph, Layout, ModelCard
from detbench_plugins.detectors.transformers_models import box_frames, pads_to_a_size, takes_a_mask
from detbench_plugins.portable import decoding
from detbench_plugins.portable.detector import CardDetector, Feed
from detbench_plugins.portable.processors import resize_rule, scaling
from detbench_plugins.pytorch.detector import Normalise, TorchDetector, as_planes

LAYOUT = Layout(boxes="boxes", scores="logits", box_format="cxcywh", units="image")
SMALL_PROBE_SHAPES_PX = ((45, 70), (61, 33))  # chosen: both are enlarged, and a batch needs padding
PROBE_QUERIES = 1000  # chosen: more than any processor keeps


class TransformersDetector(TorchDetector):
    """Its processor makes its input. The card says the same for a reader without transformers."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, options)
        self.processor = processor

    def use_as_processed(
        self,
        class_names: list[str],
        layout: Layout,
        recipe: detbench.Recipe,
        network: Callable[..., Sequence[Tensor]],
        heads: Callable[..., Sequence[Tensor]] | None = None,
    ) -> None:
        """`network` gives logits and boxes; or states, which `heads` turn into those in fp32."""
        settings = self.processor.to_dict()
        rule, pads = resize_rule(settings), bool(settings.get("do_pad"))
        has_mask = pads and takes_a_mask(self.model)
        takes, gives = ("image", "mask") if has_mask else ("image",), ("logits", "boxes")
        graphs = [Graph(name="model", takes=takes, gives=("states",) if heads else gives)]
        if heads:
            graphs.append(Graph(name="heads", takes=("states",), gives=gives, exact=True))
        on_canvas = pads_to_a_size(self.processor) or (pads and not has_mask)
        card = ModelCard(
            class_names=class_names,
            resize=rule,
            extra_inputs=(ExtraInput(name="mask", role="mask", dtype="uint8"),) if has_mask else (),
            graphs=tuple(graphs),
            layout=replace(layout, units="canvas") if on_canvas else layout,
            recipe=recipe,
        )
        functions = {"model": network, "heads": heads} if heads else {"model": network}
        self.use(card, Normalise(*scaling(settings)), **functions)
        self.dynamic_axes = {"model": [[2, 3], [1, 2]][: len(takes)] if rule.multiple else []}

    @property
    def cannot_export(self) -> str:  # type: ignore[override]
        """Say why not, unless the card resizes as the processor does."""
        rule = self.card.resize
        # Antialiasing shows only in an image that is shrunk.
        large_shape = rule.height * 5 // 3, (rule.shorter or rule.width) * 4 // 3
        if self._card_matches(SMALL_PROBE_SHAPES_PX) and self._card_matches([large_shape]):
            return ""
        return f"{type(self.processor).__name__} resizes or pads in a way that no card describes"

    def _card_matches(self, shapes: Sequence[tuple[int, int]]) -> bool:
        """Whether the card and the processor resize noise alike, to a mean of one grey level."""
        rng = np.random.default_rng(0)
        images = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
        ours = CardDetector.feed(self, images)[0].tensors
        planes = self.normalise(torch.from_numpy(ours["image"]).to(self.device))
        planes *= torch.as_tensor(ours.get("mask", np.ones((1, 1, 1))), device=self.device)[:, None]
        theirs = self.feed(images)[0].tensors["image"]
        if planes.shape != theirs.shape:
            return False
        return bool(((planes - theirs) * self.normalise.std).abs().mean() < 1)

    def feed(self, images: Sequence[detbench.Pixels]) -> tuple[Feed, list[detbench.Transform]]:
        made = self.processor(
            images=[as_planes(image, self.device) for image in images],
            input_data_format="channels_first",
            return_tensors="pt",
        )
        rows, columns = made["pixel_values"].shape[2:]
        frames, transforms = self.frames(made, images), []
        for image, (across, down) in zip(images, frames, strict=True):
            scales = (columns / across, rows / down) if self.card.layout.units == "canvas" else ()
            transforms.append(detbench.Transform(*image.shape[1::-1], *scales))
        tensors = {"image": made["pixel_values"], "mask": made.get("pixel_mask")}
        return Feed(tensors, (rows, columns)), transforms

    def frames(self, made: Any, images: Sequence[detbench.Pixels]) -> list[tuple[float, float]]:
        return box_frames(self.model, self.processor, made, images)


def _whole(model: Any, pixels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
    outputs = model(pixels) if mask is None else model(pixels, pixel_mask=mask)
    return outputs.logits, outputs.pred_boxes


def _queries(model: Any, pixels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
    return (model.model(pixels, pixel_mask=mask).last_hidden_state,)


def _detr_heads(model: Any, states: Tensor) -> tuple[Tensor, ...]:
    return model.class_labels_classifier(states), model.bbox_predictor(states).sigmoid()


class SetPredictor(TransformersDetector):
    """Any model with logits and boxes per query. DETR's two small heads stay in fp32."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, processor, options)
        config = model.config
        names = [config.id2label.get(label, "") for label in range(config.num_labels)]
        names = ["" if name == "N/A" else name for name in names]
        parts = (_queries, _detr_heads) if config.model_type == "detr" else (_whole, None)
        layout = _layout_of(processor, getattr(config, "num_queries", PROBE_QUERIES), len(names))
        if layout.limit:
            layout = replace(layout, limit=max(layout.limit, options.max_detections or 0))
        self.use_as_processed(names, layout, detbench.Recipe("none", score_floor=0.0), *parts)


def _layout_of(processor: Any, queries: int, classes: int) -> Layout:
    """The layout that scores made-up outputs as the processor does."""
    rng, columns = np.random.default_rng(0), classes + 1
    parts = {"scores": rng.normal(size=(queries, columns)), "boxes": rng.random((queries, 4))}
    logits, boxes = (torch.from_numpy(values)[None].float() for values in parts.values())
    [theirs] = processor.post_process_object_detection(
        SimpleNamespace(logits=logits, pred_boxes=boxes), threshold=-1, target_sizes=[(1, 1)]
    )
    expected = np.sort(theirs["scores"].numpy())
    for layout in (
        replace(LAYOUT, activation="softmax", one_class_per_box=True),
        replace(LAYOUT, activation="sigmoid", limit=len(expected)),
    ):
        ours = decoding.decode(layout, parts, (1, 1), detbench.Transform(1, 1), 0).scores
        if len(ours) == len(expected) and np.allclose(np.sort(ours), expected, atol=1e-5):
            return layout
    raise detbench.Unsupported(f"{type(processor).__name__} scores boxes in an unknown way")
