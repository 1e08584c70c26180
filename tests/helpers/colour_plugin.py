"""Detectors of coloured rectangles that need no framework, and some that misbehave on purpose."""

import os
import signal
import subprocess
import sys
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np

import detbench

NAMES = ("red", "green", "blue")


def rectangles(image):
    found = []
    for label in range(3):
        rows, columns = np.nonzero(image[..., label] > 130)
        if len(rows):
            box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            found.append((box, image[..., label].max() / 256, label))
    return detbench.Detections(*zip(*found, strict=True)) if found else detbench.Detections.empty()


class Colours(detbench.StagedDetector):
    """Doubles the image, and proposes each rectangle several times, less and less exactly."""

    recipe = detbench.Recipe("greedy", 0.5, 0.05, 20)
    parameters = 3

    def __init__(self, looseness, options):
        self.class_names = options.weights.read_text().splitlines() if options.weights else NAMES
        self.looseness, self.networks = looseness, {"model": self.propose}

    def preprocess(self, images):
        placed = [detbench.Transform(*image.shape[1::-1], 2, 2, clip=True) for image in images]
        return detbench.Batch(([image.repeat(2, 0).repeat(2, 1) for image in images],), placed)

    def propose(self, images):
        time.sleep(0.004 / self.looseness)
        for image in images:
            rng, exact = np.random.default_rng(zlib.crc32(image.tobytes())), rectangles(image)
            found = exact[np.arange(len(exact)).repeat(6)]
            fading = np.tile(0.6 ** np.arange(6), len(exact))
            xyxy = found.xyxy + rng.uniform(-1, 1, (len(found), 4)) * self.looseness * (
                2 - fading[:, None]
            )
            yield detbench.Detections(
                xyxy.astype("f4"), (found.scores * fading).astype("f4"), found.labels
            )

    def forward(self, batch):
        return list(super().forward(batch))

    def decode(self, outputs, batch, score_floor):
        return [each[each.scores >= score_floor] for each in outputs]


class Plain(detbench.Detector):
    class_names = NAMES

    def __init__(self, act, options):
        self.act, self.calls = act, 0
        print("Plugins may print.")

    def predict(self, images):
        self.calls += 1
        self.act(self.calls)
        return [rectangles(image) for image in images]


def later(misbehave):
    def act(calls):
        if calls == 8:
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
            Path("pids").write_text(f"{os.getpid()} {child.pid}")
            misbehave()

    return act


def threads_as_asked(calls):
    assert os.environ["OMP_NUM_THREADS"] == os.environ["EXPECTED_THREADS"]


ACTS = {
    "plain": lambda calls: None,
    "slow": lambda calls: time.sleep(0.03),
    "threads": threads_as_asked,
    "raises": later(lambda: 1 / 0),
    "segfaults": later(lambda: os.kill(os.getpid(), signal.SIGSEGV)),
    "killed": later(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "hangs": later(lambda: time.sleep(60)),
}


def as_it_is(detector, options):
    if options.precision != "fp32":
        raise detbench.Unsupported(f"NumPy has no {options.precision}")
    return detbench.Prepared(networks=detector.networks, provider="numpy", threads=options.threads)


@detbench.hookimpl
def detbench_detectors():
    for name, looseness, licence in (
        ("colours", 1, "AGPL-3.0"),
        ("blurry", 5, "MIT"),
        ("a|[red]b</script><b>x", 1, "=1+1"),
    ):
        load = partial(Colours, looseness)
        yield detbench.DetectorSpec(name=name, load=load, runtime="numpy", licence=licence)
    for name, act in ACTS.items():
        yield detbench.DetectorSpec(name=name, load=partial(Plain, act))
    yield detbench.DetectorSpec(name="absent", load=None, requires=("not_there",), extra="more")
    weights = detbench.Download("http://127.0.0.1:9/colours.txt")
    yield detbench.DetectorSpec(
        name="remote", load=partial(Colours, 1), runtime="numpy", weights=weights, default=True
    )


@detbench.hookimpl
def detbench_runtimes():
    return [detbench.RuntimeSpec(name="numpy", prepare=as_it_is)]


@detbench.hookimpl
def detbench_nms_methods():
    return [detbench.NmsMethod("best-only", lambda found, _: found[np.argsort(-found.scores)[:1]])]
