"""What the harness itself costs.

    python benchmarks/harness.py IMAGES [overhead repeats share cluster large sizes]

IMAGES is a folder of real images, which are used over and over.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import detbench
from common import DETBENCH, run_command, scratch, show, synthetic_pair
from detbench.data.image_files import list_files
from detbench.models.detector import run_stages
from detbench.runs.workers.clocks import time_predict
from detbench.suppression.suppressor import Suppressor
from detbench_plugins.cpu import has_bf16

PLUGIN = Path(__file__).with_name("stand_ins.py")


def dataset(folder, images, count):
    """Synthetic labels and predictions over real images."""
    synthetic_pair(folder, count, 80, 8, 100)
    truth = json.loads((folder / "gt.json").read_text())
    for image, path in zip(truth["images"], cycle(list_files(images.absolute()))):
        image |= {"file_name": path, "width": None, "height": None}
    (folder / "gt.json").write_text(json.dumps(truth))
    return folder / "gt.json"


def run(data, out, *settings):
    common = "--plugin", PLUGIN, "--data", data, "--out", out
    return run_command([DETBENCH, "run", *common, *settings])


class Sleeper(detbench.StagedDetector):
    """Every stage sleeps and keeps its own account, so the rest is the harness's."""

    class_names, recipe = ["thing"], detbench.Recipe()

    def sleep(self, seconds, result):
        start = time.perf_counter()
        time.sleep(seconds)
        self.slept += time.perf_counter() - start
        return result

    def preprocess(self, images):
        return self.sleep(0.001, detbench.Batch((), [None]))

    def forward(self, batch):
        return self.sleep(0.005, None)

    def decode(self, outputs, batch, score_floor):
        return self.sleep(0.001, [NOTHING])

    def finish(self, kept, outputs, batch, index):
        return self.sleep(0.001, kept)

    def predict(self, images):
        return self.sleep(0.005, [NOTHING])


NOTHING = detbench.Detections.empty()


def overhead(folder, images):
    detector, lines = Sleeper(), []
    method = detbench.NmsMethod("greedy", lambda found, recipe: detector.sleep(0.001, found))
    suppressors = [Suppressor(detector.recipe, detector.class_names, {"greedy": method})]
    for name, call in {
        "plain": lambda: time_predict(detector, [None]),
        "staged": lambda: run_stages(detector, [None], suppressors),
    }.items():
        extra, gaps = [], []
        for _ in range(300):
            detector.slept = 0
            *stages, total = call().seconds[0]
            extra.append(total - detector.slept)
            gaps.append(abs(total - sum(stages)))
        lines.append(
            {
                "detector": name,
                "overhead_us": 1e6 * np.median(extra),
                "total_less_stages_us": 1e6 * max(gaps),
            }
        )
    show(lines)


def repeats(folder, images):
    data = dataset(folder, images, 30)
    settings = (
        "--detector",
        "detr-r50",
        "--size",
        "320",
        "--map",
        "class 1=person",
        "--repeats",
        "3",
    )
    for name in "ab":
        run(data, folder / name, *settings)
    show(
        pd.concat(detbench.read_results(folder / name) for name in "ab")[
            ["p50_low_ms", "p50_ms", "p50_high_ms", "flags"]
        ]
    )


def share(folder, images):
    seconds, _ = run(dataset(folder, images, 1000), folder / "run", "--detector", "sleeps-200ms")
    own = pd.read_csv(folder / "run/rows/1/timings.csv")["total_ms"].sum() / 1000
    show(
        [
            {
                "images": 1000,
                "wall_s": seconds,
                "detector_s": own,
                "the_rest_percent": 100 * (1 - own / seconds),
            }
        ]
    )


def cluster(folder, images):
    data, file, seconds = dataset(folder, images, 768), folder / "cluster.json", []
    local = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        file,
    ]

    def start(*arguments):
        return subprocess.Popen(
            [sys.executable, "-m", "dask", *arguments, *local], stderr=subprocess.DEVNULL
        )

    processes = [start("scheduler", "--port", "0")]
    try:
        for workers in (1, 2):
            processes.append(start("worker", "--nthreads", "1", "--no-nanny"))
            time.sleep(8)
            settings = (
                "--detector",
                "computes-100ms",
                "--threads",
                "1",
                "--no-timing",
                "--cluster",
                file,
            )
            seconds.append(run(data, folder / f"run{workers}", *settings)[0])
    finally:
        for process in processes:
            process.kill()
    show(
        [
            {
                "one_worker_s": seconds[0],
                "two_workers_s": seconds[1],
                "ratio": seconds[0] / seconds[1],
            }
        ]
    )


def large(folder, images):
    """Every command on runs, at ten times the size and more, with 1,000 candidates an image."""
    lines = []
    grid = "--iou", "0.4,0.5,0.6,0.7,0.8", "--cap", "100,300"
    methods = "--method", "greedy,diou,merge,agnostic,soft-linear"
    for rows, count in (5, 500), (50, 500), (5, 5000), (200, 5000):
        data, out = dataset(folder, images, count), folder / f"run-{rows}-{count}"
        recipes = ",".join(f"greedy:{iou:.3f}" for iou in np.linspace(0.3, 0.87, rows))
        timed = {"run": run(data, out, "--detector", "instant", "--nms", recipes)}
        commands = {
            "report": ["report", out],
            "pick": ["pick", out],
            "compare two rows": ["compare", f"{out}:1", f"{out}:2"],
            "sweep, 50 recipes": ["sweep", f"{out}:1", *grid, *methods],
            "add a row": ["run", "--add-to", out, "--nms", "merge"],
        }
        timed |= {name: run_command([DETBENCH, *command]) for name, command in commands.items()}
        lines += [
            {"command": name, "rows": rows, "images": count, "s": seconds, "peak_mb": peak_mb}
            for name, (seconds, peak_mb) in timed.items()
        ]
        print(f"report.html, {rows} rows: {(out / 'report.html').stat().st_size / 1e6:.1f} MB")
    show(sorted(lines, key=lambda line: line["command"]))


def sizes(folder, images):
    """Five sizes of DETR on OpenVINO, from an empty cache."""
    data, cache = dataset(folder, images, 150), folder / "cache"
    settings = "--detector", "detr-r50", "--runtime", "openvino", "--map", "class 1=person"
    precision = "--precision", "bf16" if has_bf16() else "fp32"
    with mock.patch.dict(os.environ, DETBENCH_CACHE=str(cache)):
        seconds, _ = run(
            data, folder / "run", *settings, *precision, "--size", "384,512,640,800,1066"
        )
    calls = [pd.read_csv(file)["total_ms"].sum() for file in folder.glob("run/rows/*/timings.csv")]
    exports = len(list(cache.glob("exports/*/*.onnx")))
    show([{"wall_s": seconds, "detector_s": sum(calls) / 1000, "exports": exports}])


def main():
    parts = {part.__name__: part for part in (overhead, repeats, share, cluster, large, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        with scratch() as folder:
            parts[name](Path(folder), arguments.images)


if __name__ == "__main__":
    main()
