"""Time one call of a detector, from decoded pixels to final boxes in the host's memory.

A staged detector exposes its preprocessing, network, decoding and NMS, so each can be timed and one
network pass can serve several recipes (NMS settings). A plain detector has only `predict`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numba.core import event

from detbench.core.arrays import Pixels
from detbench.core.detections import Detections
from detbench.models.detector import STAGES, Call, Detector, StagedDetector, run_stages
from detbench.suppression.methods import BUILT_IN_METHODS
from detbench.suppression.recipe import Recipe
from detbench.suppression.suppressor import Suppressor
from detbench.suppression.tiles import merge_views

NO_STAGES = (math.nan,) * len(STAGES)  # the stage times of a call that is timed only as a whole


class Clock(NamedTuple):
    """A function that runs and times one batch of images."""

    call: Callable[[Sequence[Pixels]], Call]
    has_candidates: bool = False
    """Whether its calls also return the boxes from before NMS."""


def choose_clock(detector: Detector, suppressors: Sequence[Suppressor], untrained: bool) -> Clock:
    """Return the clock for a detector: stage by stage, unless it has a `predict` of its own."""
    if not isinstance(detector, StagedDetector):
        return Clock(partial(time_predict, detector))
    if untrained:
        return Clock(partial(time_network, detector, len(suppressors)))
    if getattr(detector.predict, "__func__", None) is not StagedDetector.predict:
        recipes = [suppressor.recipe for suppressor in suppressors]
        return Clock(partial(time_each_recipe, detector, recipes))
    return Clock(partial(run_stages, detector, suppressors=suppressors), has_candidates=True)


def load_kernels(recipes: Sequence[Recipe], has_tiles: bool) -> bool:
    """Load the numba kernels that these recipes use, and return whether any was compiled."""
    if not recipes and not has_tiles:
        return False
    wanted = {"greedy", *(recipe.method for recipe in recipes)}  # proposal steps use greedy too
    with event.install_recorder("numba:compile") as compilations:
        for method, precision in product(BUILT_IN_METHODS, ("float32", "float64")):
            if method.name in wanted:
                box = np.array([[0, 0, 1, 1]], precision)
                method(Detections(box, box[:, 2], [0]), Recipe(method.name))
        if has_tiles:
            merge_views([Detections.empty()], np.ones((1, 4)), np.zeros(1, np.int64))
    return bool(compilations.buffer)


def time_predict(detector: Detector, images: Sequence[Pixels]) -> Call:
    """Time one call of `predict` as a whole."""
    start = perf_counter()
    found = detector.predict(images)
    total = perf_counter() - start
    return Call([found], [(*NO_STAGES, total)])


def time_each_recipe(
    detector: StagedDetector, recipes: Sequence[Recipe], images: Sequence[Pixels]
) -> Call:
    """Time a staged detector's own `predict` once for each recipe, on copies of the images."""
    calls = []
    for recipe in recipes:
        detector.recipe = recipe
        calls.append(time_predict(detector, [image.copy() for image in images]))
    return Call([call.found[0] for call in calls], [call.seconds[0] for call in calls])


def time_network(detector: StagedDetector, rows: int, images: Sequence[Pixels]) -> Call:
    """Time only preprocessing and the network, and repeat that result for each of `rows` rows.

    This is for random weights, which say nothing about the cost of the later stages.
    """
    start = perf_counter()
    batch = detector.preprocess(images)
    detector.synchronize()
    prepared = perf_counter()
    detector.forward(batch)
    detector.synchronize()
    # Only the first two stages have a time. The later ones and the total are NaN.
    seconds = (prepared - start, perf_counter() - prepared, *NO_STAGES[1:])
    return Call([[Detections.empty()] * len(images)] * rows, [seconds] * rows, inputs=batch.inputs)


def shapes_of(nested: Any) -> tuple[tuple[int, ...], ...]:
    """Return the shape of every tensor in a nested structure."""
    return tuple(tuple(tensor.shape) for tensor in _tensors_in(nested))


def has_nan(nested: Any) -> bool:
    """Return whether any floating-point tensor in a nested structure holds a NaN."""
    # The maximum is NaN if any value is, and unlike `isnan` it allocates no array.
    floats = (
        tensor
        for tensor in _tensors_in(nested)
        if "float" in str(tensor.dtype) and math.prod(tensor.shape)
    )
    return any(math.isnan(tensor.max().item()) for tensor in floats)


def _tensors_in(nested: Any) -> Iterator[Any]:
    """Yield the arrays and tensors inside any nesting of mappings, sequences and detections."""
    if isinstance(nested, Detections):
        yield from (nested.xyxy, nested.scores)
    elif isinstance(nested, Mapping | list | tuple):
        for part in nested.values() if isinstance(nested, Mapping) else nested:
            yield from _tensors_in(part)
    elif all(hasattr(nested, member) for member in ("shape", "dtype", "max", "item")):
        yield nested
