"""Run transformers' detectors: DETR and its relatives, OWL-ViT and Grounding DINO.

A model's own image processor prepares its input. Each adapter also writes a `ModelCard`, which
describes the same preprocessing, so that an export can run without transformers. The card's
`Layout` says how the network's outputs become boxes and scores. None of these models needs NMS.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

import detbench
from detbench.models.card import ExtraInput, Graph, Layout, ModelCard
from detbench_plugins.detectors.transformers_models import (
    box_reference_sizes,
    load_tokenizer,
    pads_to_fixed_size,
    process_images,
    restore,
    set_input_size,
    takes_pixel_mask,
)
from detbench_plugins.portable import decoding
from detbench_plugins.portable.detector import CardDetector, Feed
from detbench_plugins.portable.processors import resize_rule, scaling
from detbench_plugins.pytorch.detector import Normalise, TorchDetector

BASE_LAYOUT = Layout(boxes="boxes", scores="logits", box_format="cxcywh", units="image")
# Set by judgement: images of these shapes test the card against the processor. Both are enlarged,
# and a batch of them needs padding.
SMALL_PROBE_SHAPES_PX = ((45, 70), (61, 33))
# Set by judgement: the query count to probe a processor with if the config has none. It is more
# than any processor keeps.
PROBE_QUERIES = 1000
# Set by judgement: an open-vocabulary model keeps this many boxes per image by default.
OPEN_VOCABULARY_MAX_DETECTIONS = 300
GraphFunction = Callable[..., Sequence[Tensor]]


def load(name: str, options: detbench.LoadOptions) -> TorchDetector:
    """Load a transformers model, with the adapter for its model type."""
    model, processor = restore(name, options)
    set_input_size(model, processor, options.size)
    adapters = {"owlvit": OwlVit, "owlv2": OwlVit, "grounding-dino": GroundingDino}
    return adapters.get(model.config.model_type, SetPredictor)(model, processor, options)


class TransformersDetector(TorchDetector):
    """This base class feeds a model through its processor. A subclass must call `describe`."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, options)
        self.processor = processor

    def describe(
        self,
        class_names: list[str],
        layout: Layout,
        recipe: detbench.Recipe,
        network: GraphFunction,
        heads: GraphFunction | None = None,
    ) -> None:
        """Build the card from the processor's settings, and register the network's functions.

        `network(model, pixels[, mask])` returns logits and boxes. If `heads` is given, `network`
        returns hidden states instead, and `heads` turns those into logits and boxes in fp32.
        """
        settings = self.processor.to_dict()
        resize = resize_rule(settings)
        is_padded = bool(settings.get("do_pad"))
        has_mask = is_padded and takes_pixel_mask(self.model)
        inputs = ("image", "mask") if has_mask else ("image",)
        outputs = ("logits", "boxes")
        graphs = [Graph(name="model", takes=inputs, gives=("states",) if heads else outputs)]
        functions = {"model": network}
        if heads:
            graphs.append(Graph(name="heads", takes=("states",), gives=outputs, exact=True))
            functions["heads"] = heads
        boxes_span_padding = pads_to_fixed_size(self.processor) or (is_padded and not has_mask)
        card = ModelCard(
            class_names=class_names,
            resize=resize,
            extra_inputs=(ExtraInput(name="mask", role="mask", dtype="uint8"),) if has_mask else (),
            graphs=tuple(graphs),
            layout=replace(layout, units="canvas") if boxes_span_padding else layout,
            recipe=recipe,
        )
        self.use(card, Normalise(*scaling(settings)), **functions)
        spatial_axes = [[2, 3], [1, 2]][: len(inputs)]  # of the image, and of the mask
        self.dynamic_axes = {"model": spatial_axes if resize.multiple else []}

    @property
    def cannot_export(self) -> str:  # type: ignore[override]
        """Return why an export would be wrong, or "" if the card resizes as the processor does."""
        resize = self.card.resize
        # Antialiasing shows only in an image that is shrunk.
        large_shape = resize.height * 5 // 3, (resize.shorter or resize.width) * 4 // 3
        if self._card_matches(SMALL_PROBE_SHAPES_PX) and self._card_matches([large_shape]):
            return ""
        return f"{type(self.processor).__name__} resizes or pads in a way that no card describes"

    def _card_matches(self, shapes: Sequence[tuple[int, int]]) -> bool:
        """Return whether the card and the processor resize noise alike, to a mean grey level."""
        rng = np.random.default_rng(0)
        images = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
        tensors = CardDetector.feed(self, images)[0].tensors
        mask = torch.as_tensor(tensors.get("mask", np.ones((1, 1, 1))), device=self.device)
        from_card = self.normalise(torch.from_numpy(tensors["image"]).to(self.device))
        from_card *= mask[:, None]  # the processor pads with 0 after normalising
        from_processor = self.feed(images)[0].tensors["image"]
        if from_card.shape != from_processor.shape:
            return False
        return bool(((from_card - from_processor) * self.normalise.std).abs().mean() < 1)

    def feed(self, images: Sequence[detbench.Pixels]) -> tuple[Feed, list[detbench.Transform]]:
        """Preprocess with the model's own processor, and say how to map boxes back to each image.

        `portable.pixels` is not used here, because a processor may resize in a way that no card
        describes, and because it resizes on the GPU.
        """
        inputs = process_images(self.processor, images, self.device)
        rows, columns = inputs["pixel_values"].shape[2:]
        sizes = self.reference_sizes(inputs, images)
        transforms = []
        for image, (width, height) in zip(images, sizes, strict=True):
            scales = (columns / width, rows / height) if self.card.layout.units == "canvas" else ()
            transforms.append(detbench.Transform(image.shape[1], image.shape[0], *scales))
        tensors = {"image": inputs["pixel_values"], "mask": inputs.get("pixel_mask")}
        return Feed(tensors, (rows, columns)), transforms

    def reference_sizes(
        self, inputs: Any, images: Sequence[detbench.Pixels]
    ) -> list[tuple[float, float]]:
        """Return the width and height, in each image's pixels, that its boxes are fractions of."""
        if self.model.config.model_type == "owlv2":  # its processor pads each image to a square
            return [(max(image.shape[:2]),) * 2 for image in images]
        return box_reference_sizes(self.model, self.processor, inputs, images)


class SetPredictor(TransformersDetector):
    """This adapter runs any model that predicts class logits and a box for each query."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, processor, options)
        config = model.config
        names = [config.id2label.get(label, "") for label in range(config.num_labels)]
        names = ["" if name == "N/A" else name for name in names]
        layout = _find_layout(processor, getattr(config, "num_queries", PROBE_QUERIES), len(names))
        if layout.limit:
            layout = replace(layout, limit=max(layout.limit, options.max_detections or 0))
        recipe = detbench.Recipe("none", score_floor=0.0)
        if config.model_type == "detr":  # its two small heads stay in fp32
            self.describe(names, layout, recipe, _detr_states, _detr_heads)
        else:
            self.describe(names, layout, recipe, _whole_model)


def _whole_model(model: Any, pixels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
    outputs = model(pixels) if mask is None else model(pixels, pixel_mask=mask)
    return outputs.logits, outputs.pred_boxes


def _detr_states(model: Any, pixels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
    return (model.model(pixels, pixel_mask=mask).last_hidden_state,)


def _detr_heads(model: Any, states: Tensor) -> tuple[Tensor, ...]:
    return model.class_labels_classifier(states), model.bbox_predictor(states).sigmoid()


def _find_layout(processor: Any, queries: int, classes: int) -> Layout:
    """Return the layout that scores random logits as the processor's post-processing does.

    No setting says whether a model uses softmax or a sigmoid with top-k, so both are tried.
    """
    rng = np.random.default_rng(0)
    outputs = {"scores": rng.normal(size=(queries, classes + 1)), "boxes": rng.random((queries, 4))}
    logits, boxes = (torch.from_numpy(values)[None].float() for values in outputs.values())
    [processed] = processor.post_process_object_detection(
        SimpleNamespace(logits=logits, pred_boxes=boxes), threshold=-1, target_sizes=[(1, 1)]
    )
    expected = np.sort(processed["scores"].numpy())
    for layout in (
        replace(BASE_LAYOUT, activation="softmax", one_class_per_box=True),
        replace(BASE_LAYOUT, activation="sigmoid", limit=len(expected)),
    ):
        scores = decoding.decode(layout, outputs, (1, 1), detbench.Transform(1, 1), 0).scores
        if len(scores) == len(expected) and np.allclose(np.sort(scores), expected, atol=1e-5):
            return layout
    raise detbench.Unsupported(f"{type(processor).__name__} scores boxes in an unknown way")


class OpenVocabularyDetector(TransformersDetector):
    """This base class prompts a model with the dataset's class names, or else with COCO's."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, processor, options)
        names = list(dict.fromkeys(options.class_names or detbench.COCO_CLASSES))
        phrases = [re.sub(r"[\s_]+", " ", name).strip() for name in names]
        network, layout = self.prompt(load_tokenizer(options), phrases)
        limit = max(OPEN_VOCABULARY_MAX_DETECTIONS, options.max_detections or 0)
        recipe = detbench.Recipe(
            "none", score_floor=0.0, max_detections=OPEN_VOCABULARY_MAX_DETECTIONS
        )
        self.describe(names, replace(layout, limit=limit), recipe, network)

    def prompt(self, tokenizer: Any, phrases: list[str]) -> tuple[GraphFunction, Layout]:
        """Return a network that scores one class per phrase, and the layout of its outputs."""
        raise NotImplementedError


class OwlVit(OpenVocabularyDetector):
    """This adapter runs OWL-ViT and OWLv2."""

    def prompt(self, tokenizer: Any, phrases: list[str]) -> tuple[GraphFunction, Layout]:
        """Encode the prompts once, where transformers would encode them again on every call."""
        model = self.model
        tokens = tokenizer(
            [f"a photo of a {phrase}" for phrase in phrases],  # CLIP's usual template
            padding="max_length",
            truncation=True,
            max_length=model.config.text_config.max_position_embeddings,
            return_tensors="pt",
        ).to(self.device)
        clip = getattr(model, model.config.model_type)
        pooled = clip.text_model(tokens.input_ids, attention_mask=tokens.attention_mask)[1]
        embeddings = torch.nn.functional.normalize(clip.text_projection(pooled))
        model.register_buffer("prompts", embeddings)
        return _owl_network, replace(BASE_LAYOUT, activation="sigmoid", one_class_per_box=True)


def _owl_network(model: Any, pixels: Tensor) -> tuple[Tensor, ...]:
    grid = model.image_embedder(pixels)[0]
    patches = grid.flatten(1, 2)
    prompts = model.prompts.expand(len(pixels), -1, -1)
    return model.class_predictor(patches, prompts)[0], model.box_predictor(patches, grid)


class GroundingDino(OpenVocabularyDetector):
    """This adapter runs Grounding DINO as it was run for its published AP.

    A class's score is the mean of its tokens' scores, and a box may have several classes.
    """

    def prompt(self, tokenizer: Any, phrases: list[str]) -> tuple[GraphFunction, Layout]:
        """Pack the phrases into as few captions as hold them, as in `[CLS] cat. dog. [SEP]`."""
        max_tokens = self.model.config.max_text_len
        groups: list[tuple[list[str], list[slice]]] = []  # each caption's phrases and token spans
        used_tokens = max_tokens  # so that the first phrase starts a caption
        for phrase in phrases:
            text = re.sub(r"[.?]", " ", phrase.lower())  # both marks would end the phrase
            length = len(tokenizer.tokenize(text))
            if not 0 < length <= max_tokens - 3:  # [CLS], the full stop and [SEP] must fit too
                raise detbench.DetbenchError(f"The class name {phrase!r} makes no usable prompt")
            if used_tokens + length + 2 > max_tokens:
                groups.append(([], []))
                used_tokens = 1
            texts, spans = groups[-1]
            texts.append(f"{text}.")
            spans.append(slice(used_tokens, used_tokens + length))
            used_tokens += length + 1
        captions = [
            (tokenizer(" ".join(texts), return_tensors="pt").to(self.device), spans)
            for texts, spans in groups
        ]
        return partial(_grounding_dino_network, captions), BASE_LAYOUT


def _grounding_dino_network(
    captions: list[tuple[Any, list[slice]]], model: Any, pixels: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    """Run the model once per caption, and return all the queries' class scores and boxes.

    A caption holds 256 tokens, so a long list of classes needs several. A query scores -1 for the
    classes of the other captions.
    """
    scores = []
    boxes = []
    first_class = 0
    class_count = sum(len(spans) for _, spans in captions)
    for tokens, spans in captions:
        text = {name: values.expand(len(pixels), -1) for name, values in tokens.items()}
        outputs = model(pixel_values=pixels, pixel_mask=mask, **text)
        by_token = outputs.logits.sigmoid()
        by_class = torch.stack([by_token[..., span].mean(-1) for span in spans], -1)
        padding = first_class, class_count - first_class - len(spans)
        scores.append(torch.nn.functional.pad(by_class, padding, value=-1))
        boxes.append(outputs.pred_boxes)
        first_class += len(spans)
    return torch.cat(scores, 1), torch.cat(boxes, 1)
