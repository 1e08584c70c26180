"""The two base classes that a detector plugin implements, and the code that runs their stages.

A plain `Detector` has only `predict`. A `StagedDetector` exposes preprocessing, the networks,
decoding and NMS separately. Its candidates are the boxes before NMS, and its recipe is an NMS
method with its parameters, such as the score floor below which candidates are dropped.
"""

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
    """The least that a plugin must provide: class names and `predict`."""

    class_names: Sequence[str]
    """The name of each label. An empty name marks a slot that stands for nothing."""
    parameters: int | None = None
    input_size: int | None = None
    """The longer side of the network's input, if it is the same for every image."""
    cannot_export: str = "It has no model card, which says how to feed and read its graphs"
    """Why the detector cannot be exported as a bundle. It is empty if it can be."""
    notes: Sequence[str] = ()
    """Remarks on how the detector was loaded, which are shown with its results."""

    @abstractmethod
    def predict(self, images: Sequence[Pixels]) -> list[Detections]:
        """Return the final boxes of each RGB uint8 (height, width, 3) image, in its own pixels."""

    def count_flops(self, image: Pixels) -> int | None:
        """Return the floating-point operations for an image, two per multiply-add, if known."""
        return None

    def save(self, folder: Path) -> None:
        """Write the detector into a folder that `--detector` can open, or raise `Unsupported`."""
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
        """Resize, normalise and pad the images, and move them to the device."""

    def forward(self, batch: Batch) -> Any:
        """Run the networks. A two-stage model puts its proposal step between them."""
        [network] = self.networks.values()
        return network(*batch.inputs)

    @abstractmethod
    def decode(self, outputs: Any, batch: Batch, score_floor: float) -> list[Detections]:
        """Return each image's candidates before NMS, in network-input pixels, in CPU memory."""

    def finish(self, kept: Detections, outputs: Any, batch: Batch, index: int) -> Detections:
        """Postprocess the boxes that NMS kept for the image at `index` in the batch.

        By default, this maps the boxes from the network's input back to the image's pixels.
        """
        xyxy = batch.transforms[index].to_image(kept.xyxy)
        return Detections.unchecked(xyxy, kept.scores, kept.labels, kept.masks)

    def synchronize(self) -> None:
        """Wait until the device has finished its queued work, so that timings are right."""

    def predict(self, images: Sequence[Pixels]) -> list[Detections]:
        if not len(images):
            return []
        require_pixels(images)
        return run_stages(self, images, [self.suppressor(self.recipe)]).found[0]

    def suppressor(self, recipe: Recipe) -> Suppressor:
        """Return a callable that applies a recipe to this detector's candidates."""
        return Suppressor(recipe, self.class_names, self.nms_methods, self.merged_labels)


class Call(NamedTuple):
    """The results and timings of one call of a detector on one batch, under several recipes."""

    found: list[list[Detections]]
    """The final boxes, as `found[recipe][image]`."""
    seconds: Sequence[tuple[float, ...]]
    """For each recipe: the time of each of `STAGES`, and then the total."""
    candidates: Sequence[Detections] = ()
    """Each image's boxes before NMS, at the lowest score floor among the recipes."""
    transforms: Sequence[Transform] = ()
    inputs: Any = ()
    outputs: Any = ()
    """What the networks returned for `inputs`."""


def run_stages(
    detector: StagedDetector, images: Sequence[Pixels], suppressors: Sequence[Suppressor]
) -> Call:
    """Run and time the stages. `predict` and the benchmark share this code, so they cannot differ.

    The networks run once. Each recipe decodes at its own score floor, as it would when deployed. A
    recipe's total time is the shared preprocessing and network time plus its own later stages.
    """
    start = perf_counter()
    batch = detector.preprocess(images)
    detector.synchronize()
    prepared = perf_counter()
    outputs = detector.forward(batch)
    detector.synchronize()
    computed = perf_counter()

    found = []
    seconds = []
    lowest_floor = math.inf
    lowest_floor_candidates = []
    for suppress in suppressors:
        recipe_start = perf_counter()
        candidates = detector.decode(outputs, batch, suppress.recipe.score_floor)
        decoded = perf_counter()
        kept = [suppress(boxes) for boxes in candidates]
        suppressed = perf_counter()
        found.append([detector.finish(boxes, outputs, batch, i) for i, boxes in enumerate(kept)])
        detector.synchronize()
        end = perf_counter()
        stages = prepared - start, computed - prepared, decoded - recipe_start, suppressed - decoded
        seconds.append((*stages, end - suppressed, computed - start + end - recipe_start))
        if suppress.recipe.score_floor < lowest_floor:
            lowest_floor = suppress.recipe.score_floor
            lowest_floor_candidates = candidates
    return Call(found, seconds, lowest_floor_candidates, batch.transforms, batch.inputs, outputs)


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
    """Refuse the result of `predict` unless it is a list of one `Detections` per image."""
    is_list_of_detections = isinstance(found, list | tuple) and all(
        isinstance(boxes, Detections) for boxes in found
    )
    if not is_list_of_detections or len(found) != len(images):
        raise DetbenchError("predict must return a list with one detbench.Detections per image")
