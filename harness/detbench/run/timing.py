"""One timed call: from decoded pixels to final boxes on the host."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from detbench.core.arrays import Pixels
from detbench.core.detections import Detections, Transform
from detbench.plugin.detector import Detector, StagedDetector, Suppressor
from detbench.run.chunks import STAGES


class Call(NamedTuple):
    found: list[list[Detections]]
    """Per recipe, per photo."""
    seconds: Sequence[tuple[float, ...]]
    """Per recipe: each stage, and then the total."""
    candidates: Sequence[Detections] = ()
    transforms: Sequence[Transform] = ()


def time_plain(detector: Detector, images: Sequence[Pixels]) -> Call:
    start = perf_counter()
    found = detector.predict(images)
    total = perf_counter() - start
    return Call([found], [(*[math.nan] * len(STAGES), total)])


def time_staged(
    detector: StagedDetector, images: Sequence[Pixels], suppressors: Sequence[Suppressor]
) -> Call:
    """The networks run once. Each recipe decodes at its own floor, as it would when deployed."""
    start = perf_counter()
    batch = detector.preprocess(images)
    detector.synchronize()
    prepared = perf_counter()
    outputs = detector.forward(batch)
    detector.synchronize()
    computed = perf_counter()

    found, seconds, lowest, stored = [], [], math.inf, []
    for suppress in suppressors:
        resumed = perf_counter()
        candidates = detector.decode(outputs, batch, suppress.recipe.score_floor)
        decoded = perf_counter()
        kept = [suppress(each) for each in candidates]
        suppressed = perf_counter()
        found.append([detector.finish(each, outputs, batch, i) for i, each in enumerate(kept)])
        detector.synchronize()
        end = perf_counter()
        stages = prepared - start, computed - prepared, decoded - resumed, suppressed - decoded
        seconds.append((*stages, end - suppressed, computed - start + end - resumed))
        if suppress.recipe.score_floor < lowest:
            lowest, stored = suppress.recipe.score_floor, candidates
    return Call(found, seconds, stored, batch.transforms)


def time_network(detector: StagedDetector, images: Sequence[Pixels], rows: int) -> Call:
    """For seeded weights, whose boxes say nothing about the cost of the later stages."""
    start = perf_counter()
    batch = detector.preprocess(images)
    detector.synchronize()
    prepared = perf_counter()
    detector.forward(batch)
    detector.synchronize()
    seconds = (prepared - start, perf_counter() - prepared, *[math.nan] * (len(STAGES) - 1))
    return Call([[Detections.empty()] * len(images)] * rows, [seconds] * rows)
