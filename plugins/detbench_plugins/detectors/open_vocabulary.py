"""Detectors that are prompted with the dataset's class names."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

import detbench
from detbench.models.card import Layout
from detbench_plugins.detectors.transformers import LAYOUT, TransformersDetector
from detbench_plugins.detectors.transformers_models import tokenizer_of

KEPT = 300


class Prompted(TransformersDetector):
    """Its network gives a value for each class, and boxes."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, processor, options)
        self.class_names = list(dict.fromkeys(options.class_names or detbench.COCO_CLASSES))
        self.words = [re.sub(r"[\s_]+", " ", name).strip() for name in self.class_names]
        self._most = max(KEPT, options.max_detections or 0)

    def use_network(self, network: Callable[..., Sequence[Tensor]], layout: Layout) -> None:
        layout = replace(layout, limit=self._most)
        recipe = detbench.Recipe("none", score_floor=0.0, max_detections=KEPT)
        self.use_as_processed(list(self.class_names), layout, recipe, network)


def _owl(model: Any, pixels: Tensor) -> tuple[Tensor, ...]:
    grid = model.image_embedder(pixels)[0]
    patches = grid.flatten(1, 2)
    prompts = model.prompts.expand(len(pixels), -1, -1)
    return model.class_predictor(patches, prompts)[0], model.box_predictor(patches, grid)


class OwlVit(Prompted):
    """The prompts are encoded once, here, where the library would encode them on every call."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, processor, options)
        tokens = tokenizer_of(options)(
            [f"a photo of a {words}" for words in self.words],
            padding="max_length",
            truncation=True,
            max_length=model.config.text_config.max_position_embeddings,
            return_tensors="pt",
        ).to(self.device)
        clip = getattr(model, model.config.model_type)
        pooled = clip.text_model(tokens.input_ids, attention_mask=tokens.attention_mask)[1]
        model.register_buffer(
            "prompts", torch.nn.functional.normalize(clip.text_projection(pooled))
        )
        self.use_network(_owl, replace(LAYOUT, activation="sigmoid", one_class_per_box=True))

    def frames(self, made: Any, images: Sequence[detbench.Pixels]) -> list[tuple[float, float]]:
        if self.model.config.model_type == "owlv2":  # which pads each image to a square
            return [(max(image.shape[:2]),) * 2 for image in images]
        return super().frames(made, images)


def _dino(
    captions: list[tuple[Any, list[slice]]], model: Any, pixels: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    """A caption holds 256 tokens, so a long list of classes takes several passes."""
    scores, boxes, first = [], [], 0
    classes = sum(len(spans) for _, spans in captions)
    for tokens, spans in captions:
        text = {name: values.expand(len(pixels), -1) for name, values in tokens.items()}
        outputs = model(pixel_values=pixels, pixel_mask=mask, **text)
        chances = outputs.logits.sigmoid()
        by_class = torch.stack([chances[..., span].mean(-1) for span in spans], -1)
        around = first, classes - first - len(spans)
        scores.append(torch.nn.functional.pad(by_class, around, value=-1))
        boxes.append(outputs.pred_boxes)
        first += len(spans)
    return torch.cat(scores, 1), torch.cat(boxes, 1)


class GroundingDino(Prompted):
    """As behind its published AP: a class scores its tokens' mean, and a box may have several."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, processor, options)
        tokenizer, room = tokenizer_of(options), model.config.max_text_len
        groups: list[tuple[list[str], list[slice]]] = []
        used = room
        for words in self.words:
            phrase = re.sub(r"[.?]", " ", words.lower())  # both marks would end the phrase
            length = len(tokenizer.tokenize(phrase))
            if not 0 < length <= room - 3:
                raise detbench.DetbenchError(f"The class name {words!r} makes no usable prompt")
            if used + length + 2 > room:
                groups.append(([], []))
                used = 1
            groups[-1][0].append(f"{phrase}.")
            groups[-1][1].append(slice(used, used + length))
            used += length + 1
        captions = [
            (tokenizer(" ".join(phrases), return_tensors="pt").to(self.device), spans)
            for phrases, spans in groups
        ]
        self.use_network(partial(_dino, captions), LAYOUT)
