"""The ways to time one call, from decoded pixels to final boxes on the host."""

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

NO_STAGES = (math.nan,) * len(STAGES)


class Clock(NamedTuple):
    call: Callable[[Sequence[Pixels]], Call]
    has_candidates: bool = False


def choose_clock(detector: Detector, suppressors: Sequence[Suppressor], untrained: bool) -> Clock:
    """Time what `predict` does: stage by stage, unless the detector has a `predict` of its own."""
    if not isinstance(detector, StagedDetector):
        return Clock(partial(time_predict, detector))
    if untrained:
        return Clock(partial(time_network, detector, len(suppressors)))
    if getattr(detector.predict, "__func__", None) is not StagedDetector.predict:
        recipes = [suppressor.recipe for suppressor in suppressors]
        return Clock(partial(time_each_recipe, detector, recipes))
    return Clock(partial(run_stages, detector, suppressors=suppressors), has_candidates=True)


def load_kernels(recipes: Sequence[Recipe], has_tiles: bool) -> bool:
    """Have the kernels of these recipes ready. Says whether any had to be compiled."""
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
    start = perf_counter()
    found = detector.predict(images)
    total = perf_counter() - start
    return Call([found], [(*NO_STAGES, total)])


def time_each_recipe(
    detector: StagedDetector, recipes: Sequence[Recipe], images: Sequence[Pixels]
) -> Call:
    """Call a staged detector's own `predict` once for each recipe."""
    calls = []
    for recipe in recipes:
        detector.recipe = recipe
        calls.append(time_predict(detector, [image.copy() for image in images]))
    return Call([call.found[0] for call in calls], [call.seconds[0] for call in calls])


def time_network(detector: StagedDetector, rows: int, images: Sequence[Pixels]) -> Call:
    """Stop after the networks, since random weights say nothing about the later stages' cost."""
    start = perf_counter()
    batch = detector.preprocess(images)
    detector.synchronize()
    prepared = perf_counter()
    detector.forward(batch)
    detector.synchronize()
    seconds = (prepared - start, perf_counter() - prepared, *NO_STAGES[1:])
    return Call([[Detections.empty()] * len(images)] * rows, [seconds] * rows, inputs=batch.inputs)


def shapes_of(nest: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(tensor.shape) for tensor in _tensors_in(nest))


def has_nan(nest: Any) -> bool:
    # A maximum is NaN if any value is, and needs no array of its own.
    floats = (t for t in _tensors_in(nest) if "float" in str(t.dtype) and math.prod(t.shape))
    return any(math.isnan(tensor.max().item()) for tensor in floats)


def _tensors_in(nest: Any) -> Iterator[Any]:
    if isinstance(nest, Detections):
        yield from (nest.xyxy, nest.scores)
    elif isinstance(nest, Mapping | list | tuple):
        for part in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _tensors_in(part)
    elif all(hasattr(nest, member) for member in ("shape", "dtype", "max", "item")):
        yield nest
