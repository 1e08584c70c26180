"""The two detector contracts."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from detbench.core.arrays import Ints, Pixels
from detbench.core.detections import Detections, Transform
from detbench.core.errors import DetbenchError, Unsupported
from detbench.suppression.methods import BUILT_IN_METHODS
from detbench.suppression.recipe import NmsMethod, Recipe
from detbench.suppression.suppressor import Suppressor

STAGES = ("preprocess", "network", "decode", "nms", "finish")


class Detector(ABC):
    """All that a plugin needs: class names and `predict`."""

    class_names: Sequence[str]
    """The name of each label. An empty name marks a slot that stands for nothing."""
    parameters: int | None = None
    input_size: int | None = None
    """The longer side of the network's input, if it is the same for every image."""
    cannot_export: str = "It has no model card, which says how to feed and read its graphs"
    """Empty if it can be a bundle."""
    notes: Sequence[str] = ()
    """What its rows should say of how it was loaded."""

    @abstractmethod
    def predict(self, images: Sequence[Pixels]) -> list[Detections]:
        """From RGB uint8 (height, width, 3) arrays to final boxes in each one's own pixels."""

    def count_flops(self, image: Pixels) -> int | None:
        """Floating-point operations for this image, two per multiply-add, if known."""
        return None

    def save(self, folder: Path) -> None:
        """Write all that runs it into a folder that `--detector` opens. Raises `Unsupported`."""
        raise Unsupported(self.cannot_export)


class Batch(NamedTuple):
    """The network's inputs, and how each image was placed in them."""

    inputs: tuple[Any, ...]
    transforms: Sequence[Transform]


class StagedDetector(Detector):
    """A detector in stages, so that they are timed apart and runtimes and NMS can be swapped."""

    recipe: Recipe
    networks: dict[str, Any] = {}
    """Modules from tensors to a tuple of tensors. A runtime replaces the values."""
    dynamic_axes: Mapping[str, Sequence[Sequence[int]]] = {}
    """Per network and input: the axes whose length changes from image to image."""
    networks_ignore_size: bool = False
    """Whether the input size changes only `preprocess`, so that all sizes can share an export."""
    preprocess_options: Sequence[str] = ()
    """The options that likewise change only `preprocess`."""
    nms_methods: Mapping[str, NmsMethod] = {method.name: method for method in BUILT_IN_METHODS}
    """What `recipe.method` may name. Loading adds the plugins' methods."""
    merged_labels: Ints | None = None
    """Each label's group in NMS. Loading sets it if a class map makes some classes one."""

    @abstractmethod
    def preprocess(self, images: Sequence[Pixels]) -> Batch:
        """Resize, normalise, pad and move to the device."""

    def forward(self, batch: Batch) -> Any:
        """Run the networks. A two-stage model puts its proposal step between them."""
        [network] = self.networks.values()
        return network(*batch.inputs)

    @abstractmethod
    def decode(self, outputs: Any, batch: Batch, score_floor: float) -> list[Detections]:
        """Each image's candidates before NMS, in network pixels, on the host."""

    def finish(self, kept: Detections, outputs: Any, batch: Batch, index: int) -> Detections:
        """What the vendor does after NMS, for the image at `index`."""
        xyxy = batch.transforms[index].to_photo(kept.xyxy)
        return Detections.unchecked(xyxy, kept.scores, kept.labels, kept.masks)

    def synchronize(self) -> None:
        """Wait until the device has done all that it was asked."""

    def predict(self, images: Sequence[Pixels]) -> list[Detections]:
        if not len(images):
            return []
        require_pixels(images)
        return run_stages(self, images, [self.suppressor(self.recipe)]).found[0]

    def suppressor(self, recipe: Recipe) -> Suppressor:
        """A recipe, made ready for this detector's labels."""
        return Suppressor(recipe, self.class_names, self.nms_methods, self.merged_labels)


class Call(NamedTuple):
    """What one call gave, and how long it took."""

    found: list[list[Detections]]
    """Per recipe, per image."""
    seconds: Sequence[tuple[float, ...]]
    """Per recipe: each of `STAGES`, and then the total."""
    candidates: Sequence[Detections] = ()
    """Per image, at the lowest score floor of the recipes."""
    transforms: Sequence[Transform] = ()
    inputs: Any = ()
    outputs: Any = ()
    """Of the networks."""


def run_stages(
    detector: StagedDetector, images: Sequence[Pixels], suppressors: Sequence[Suppressor]
) -> Call:
    """Run and time the stages. `predict` and a benchmark both come here, so they cannot differ.

    The networks run once. Each recipe decodes at its own floor, as it would when deployed.
    """
    start = perf_counter()
    batch = detector.preprocess(images)
    detector.synchronize()
    prepared = perf_counter()
    outputs = detector.forward(batch)
    detector.synchronize()
    computed = perf_counter()

    found, seconds, lowest_floor, stored = [], [], math.inf, []
    for suppress in suppressors:
        resumed = perf_counter()
        candidates = detector.decode(outputs, batch, suppress.recipe.score_floor)
        decoded = perf_counter()
        kept = [suppress(boxes) for boxes in candidates]
        suppressed = perf_counter()
        found.append([detector.finish(boxes, outputs, batch, i) for i, boxes in enumerate(kept)])
        detector.synchronize()
        end = perf_counter()
        stages = prepared - start, computed - prepared, decoded - resumed, suppressed - decoded
        seconds.append((*stages, end - suppressed, computed - start + end - resumed))
        if suppress.recipe.score_floor < lowest_floor:
            lowest_floor, stored = suppress.recipe.score_floor, candidates
    return Call(found, seconds, stored, batch.transforms, batch.inputs, outputs)


def require_pixels(images: Sequence[Any]) -> None:
    """Refuse anything but a sequence of RGB uint8 arrays."""
    for image in images:
        if getattr(image, "dtype", None) != np.uint8 or image.shape[2:] != (3,) or not image.size:
            raise DetbenchError(
                "predict takes a list of RGB uint8 arrays of shape (height, width, 3), such as "
                f"[detbench.read_image(path)]; got an item of type {type(image).__name__}, "
                f"shape {getattr(image, 'shape', None)}, dtype {getattr(image, 'dtype', None)}"
            )


def require_detections(found: Any, images: Sequence[object]) -> None:
    """Refuse what `predict` gave unless it is one `Detections` per image."""
    listed = isinstance(found, list | tuple) and all(
        isinstance(boxes, Detections) for boxes in found
    )
    if not listed or len(found) != len(images):
        raise DetbenchError("predict must return a list with one detbench.Detections per image")
