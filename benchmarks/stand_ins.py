"""Detectors whose own cost is known, for measuring everything around them."""

import time
import zlib
from functools import partial

import numpy as np

import detbench


class StandIn(detbench.StagedDetector):
    """Spends a set time in its network, and proposes boxes in clusters."""

    recipe = detbench.Recipe("greedy", 0.7, 0.001, 100)

    def __init__(self, spend, candidates, options):
        self.class_names, self.networks, self.candidates = (
            options.class_names,
            {"model": spend},
            candidates,
        )

    def preprocess(self, images):
        self.seeds = [zlib.crc32(image[0].tobytes()) for image in images]
        return detbench.Batch((), [detbench.Transform(*image.shape[1::-1]) for image in images])

    def decode(self, outputs, batch, score_floor):
        return [self._propose(np.random.default_rng(seed)) for seed in self.seeds]

    def _propose(self, rng):
        source = rng.integers(0, 40, self.candidates)
        xywh = rng.uniform(20, 300, (40, 4))[source] * rng.uniform(0.85, 1.15, (self.candidates, 4))
        xyxy, scores = (
            detbench.boxes.xywh_to_xyxy(xywh),
            0.001 + rng.random(self.candidates) ** 4 * 0.99,
        )
        labels = rng.integers(0, len(self.class_names), 40)[source]
        return detbench.Detections(xyxy.astype("f4"), scores.astype("f4"), labels)


def compute():
    """About 100 ms of processor time."""
    end = time.thread_time() + 0.1
    while time.thread_time() < end:
        pass


@detbench.hookimpl
def detbench_detectors():
    kinds = {
        "sleeps-200ms": (partial(time.sleep, 0.2), 1000),
        "sleeps-20ms": (partial(time.sleep, 0.02), 100),
        "computes-100ms": (compute, 100),
        "instant": (tuple, 1000),
    }
    for name, settings in kinds.items():
        yield detbench.DetectorSpec(name=name, load=partial(StandIn, *settings), runtime="plain")


@detbench.hookimpl
def detbench_runtimes():
    def as_it_is(detector, options):
        return detbench.Prepared(networks=detector.networks, provider="", threads=options.threads)

    return [detbench.RuntimeSpec(name="plain", prepare=as_it_is)]
