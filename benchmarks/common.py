"""What the benchmarks share: data of any size, clocks and a table."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import detbench

DETBENCH = str(Path(sys.executable).with_name("detbench"))


def median_seconds(contenders, rounds, calls=1):
    """Time each function in turn, round after round, so that all meet the same noise."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                work()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def run_command(arguments):
    """Seconds and peak MB of a command, started from a small parent whose memory cannot count."""
    meter = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(-1).ru_maxrss / 1024)"
    )
    output = subprocess.check_output([sys.executable, "-c", meter, *map(os.fspath, arguments)])
    return tuple(map(float, output.split()))


def show(rows):
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format), "\n", flush=True)


def synthetic_pair(folder, images, classes, objects, predictions, seed=0):
    """Write gt.json and predictions.json: jittered copies of the objects among stray boxes."""
    rng = np.random.default_rng(seed)
    frequency = 1 / np.arange(1, classes + 1)
    frequency /= frequency.sum()
    side = 200 * objects**0.5
    annotations, found = [], []
    for image in range(1, images + 1):
        boxes = np.hstack([rng.uniform(0, side, (objects, 2)), rng.uniform(12, 160, (objects, 2))])
        labels = rng.choice(classes, objects, p=frequency) + 1
        for box, label in zip(boxes.round(2).tolist(), labels.tolist(), strict=True):
            row = {"image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3]}
            annotations.append({"id": len(annotations) + 1, "iscrowd": 0, **row})
        source = rng.integers(0, objects, predictions)
        noise = rng.uniform(0.01, 0.4, (predictions, 1))
        jitter = np.tile(boxes[source, 2:], 2) * noise * rng.uniform(-1, 1, (predictions, 4))
        stray = rng.choice(classes, predictions, p=frequency) + 1
        guesses = np.where(rng.random(predictions) < 0.6, labels[source], stray)
        scores = (rng.random(predictions) * (1 - 2 * noise[:, 0])).round(5)
        rows = (boxes[source] + jitter).round(2).tolist(), guesses.tolist(), scores.tolist()
        for box, label, score in zip(*rows, strict=True):
            found.append({"image_id": image, "category_id": label, "bbox": box, "score": score})
    size = {"width": int(side) + 160, "height": int(side) + 160}
    truth = {
        "info": {},
        "images": [{"id": i, "file_name": f"{i}.jpg", **size} for i in range(1, images + 1)],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(1, classes + 1)],
        "annotations": annotations,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "gt.json").write_text(json.dumps(truth))
    (folder / "predictions.json").write_text(json.dumps(found))
    return folder


def scratch():
    return tempfile.TemporaryDirectory(prefix="detbench-benchmark-")


def clustered_boxes(count, classes=80, objects=40, seed=0):
    """Candidates as a dense head gives them: many near each object, most of its class."""
    rng = np.random.default_rng(seed)
    side = 100 * objects**0.5
    truth = np.hstack([rng.uniform(60, side, (objects, 2)), rng.uniform(20, 160, (objects, 2))])
    source = rng.integers(0, objects, count)
    cxcywh = truth[source] + np.tile(truth[source, 2:], 2) * rng.normal(0, 0.1, (count, 4))
    labels = np.where(rng.random(count) < 0.7, source % classes, rng.integers(0, classes, count))
    xyxy = detbench.boxes.cxcywh_to_xyxy(cxcywh).astype(np.float32)
    return detbench.Detections(xyxy, rng.random(count, np.float32) ** 3, labels)
