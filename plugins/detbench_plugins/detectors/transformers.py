"""Detection models from transformers, with their own processors at both ends."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import detbench
from detbench import Batch, Detections
from detbench_plugins.detectors.transformers_models import (
    box_frames,
    input_size,
    pads_to_a_size,
    takes_a_mask,
)
from detbench_plugins.pytorch.detector import Network, TorchDetector, as_planes


class TransformersDetector(TorchDetector):
    """The networks give fractions, so candidates are those times the image's own size."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, options)
        self.processor = processor
        keeps_shape = not (processor.size.get("height") or pads_to_a_size(processor))
        self._inputs = ["pixel_values", "pixel_mask"] if takes_a_mask(model) else ["pixel_values"]
        self.dynamic_axes = {"model": [[2, 3], [1, 2]][: len(self._inputs)] if keeps_shape else []}
        self.input_size = input_size(processor)
        self.networks_ignore_size = keeps_shape
        self.recipe = detbench.Recipe("none", score_floor=0.0)

    def preprocess(self, images: Sequence[detbench.Pixels]) -> Batch:
        made = self.processor(
            images=[as_planes(image, self.device) for image in images],
            input_data_format="channels_first",
            return_tensors="pt",
        )
        inputs = tuple(made[name] for name in self._inputs if name in made)
        transforms = []
        for image, frame in zip(
            images, box_frames(self.model, self.processor, made, images), strict=True
        ):
            height, width = image.shape[:2]
            transforms.append(
                detbench.Transform(width, height, width / frame[0], height / frame[1])
            )
        return Batch(inputs, transforms)


def _whole(model: Any, pixels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
    outputs = model(pixels) if mask is None else model(pixels, pixel_mask=mask)
    return outputs.logits, outputs.pred_boxes


class SetPredictor(TransformersDetector):
    """Any model with logits and boxes per query, such as RT-DETR."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, processor, options)
        names = [model.config.id2label.get(label, "") for label in range(model.config.num_labels)]
        self.class_names = ["" if name == "N/A" else name for name in names]
        self.use_networks(model=Network(model, _whole))

    def decode(self, outputs: Any, batch: Batch, score_floor: float) -> list[Detections]:
        logits, boxes = outputs
        if logits.isnan().any():
            raise detbench.DetbenchError("The network gave NaN scores")
        found = self.processor.post_process_object_detection(
            SimpleNamespace(logits=logits, pred_boxes=boxes),
            threshold=-1,
            target_sizes=[(transform.height, transform.width) for transform in batch.transforms],
        )
        everything = [
            Detections(image["boxes"], image["scores"], image["labels"]) for image in found
        ]
        return [scored[scored.scores >= score_floor] for scored in everything]


def _queries(model: Any, pixels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
    return (model.model(pixels, pixel_mask=mask).last_hidden_state,)


class Detr(SetPredictor):
    """The two small heads stay outside the network, so boxes keep fp32's precision."""

    def __init__(self, model: Any, processor: Any, options: detbench.LoadOptions) -> None:
        super().__init__(model, processor, options)
        self.use_networks(model=Network(model, _queries))

    def decode(self, outputs: Any, batch: Batch, score_floor: float) -> list[Detections]:
        logits = self.model.class_labels_classifier(outputs[0])
        boxes = torch.sigmoid(self.model.bbox_predictor(outputs[0]))
        return super().decode((logits, boxes), batch, score_floor)
