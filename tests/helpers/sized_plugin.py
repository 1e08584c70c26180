"""Detectors whose time grows with size, and whose boxes are best at 384 pixels."""

import time
import zlib
from functools import partial

import numpy as np

import detbench

NAMES = ("red", "green", "blue")
BEST_SIZE, OWN_SIZE = 384, 320


class Sized(detbench.StagedDetector):
    class_names, recipe = NAMES, detbench.Recipe("greedy", 0.5, 0.05, 20)

    def __init__(self, looseness, copies, options):
        self.input_size, self.copies = options.size or OWN_SIZE, copies
        self.looseness = looseness + abs(self.input_size - BEST_SIZE) / 32
        self.networks = {"model": lambda: time.sleep((self.input_size / 256) ** 3 / 1000)}

    def preprocess(self, images):
        return detbench.Batch(tuple(images), [detbench.Transform(*i.shape[1::-1]) for i in images])

    def forward(self, batch):
        return self.networks["model"]()

    def decode(self, outputs, batch, score_floor):
        return [self.find(image) for image in batch.inputs]

    def find(self, image):
        rng, xyxy, labels = np.random.default_rng(zlib.crc32(image.tobytes())), [], []
        for label in range(3):
            rows, columns = np.nonzero(image[..., label] > 130)
            if len(rows):
                xyxy += [
                    [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
                ] * self.copies
                labels += [label] * self.copies
        xyxy = np.reshape(xyxy, (-1, 4)) + self.looseness * rng.uniform(-1, 1, (len(labels), 4))
        return detbench.Detections(xyxy, rng.uniform(0.5, 1, len(labels)), labels)


def crashes(options):
    raise RuntimeError("no luck")


class Fixed(detbench.Detector):
    class_names = NAMES

    def __init__(self, options):
        if options.size:
            raise detbench.Unsupported("It has one size")
        self.inner = Sized(3, 1, options)

    def predict(self, images):
        return [self.inner.find(image) for image in images]


@detbench.hookimpl
def detbench_detectors():
    spec = partial(detbench.DetectorSpec, runtime="sleep", licence="MIT")
    yield spec(name="sized", load=partial(Sized, 0.5, 1))
    yield spec(name="repeats", load=partial(Sized, 3, 8))
    yield spec(name="fixed", load=Fixed)
    yield spec(name="crashes", load=crashes)


@detbench.hookimpl
def detbench_runtimes():
    def prepare(detector, options):
        return detbench.Prepared(networks=detector.networks, provider="sleep", threads=1)

    return [detbench.RuntimeSpec(name="sleep", prepare=prepare)]
