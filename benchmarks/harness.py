"""What the harness itself costs.

    python benchmarks/harness.py PHOTOS [overhead repeats share cluster large]

PHOTOS is a folder of real photos, which are used over and over.
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd

import detbench
from common import DETBENCH, run_command, scratch, show, synthetic_pair
from detbench.datasets.photos import list_files
from detbench.plugin.detector import Suppressor
from detbench.run.timing import time_plain, time_staged

PLUGIN = Path(__file__).with_name("stand_ins.py")


def dataset(folder, photos, count):
    """Synthetic labels and predictions over real photos."""
    synthetic_pair(folder, count, 80, 8, 100)
    truth = json.loads((folder / "gt.json").read_text())
    for image, path in zip(truth["images"], cycle(list_files(photos.absolute()))):
        image |= {"file_name": path, "width": None, "height": None}
    (folder / "gt.json").write_text(json.dumps(truth))
    return folder / "gt.json"


def run(data, out, *settings):
    return run_command(
        [DETBENCH, "run", "--plugin", PLUGIN, "--data", data, "--out", out, *settings]
    )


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


def overhead(folder, photos):
    detector, lines = Sleeper(), []
    method = detbench.NmsMethod("greedy", lambda found, recipe: detector.sleep(0.001, found))
    suppressors = [Suppressor(detector.recipe, detector.class_names, method)]
    for name, call in {
        "plain": lambda: time_plain(detector, [None]),
        "staged": lambda: time_staged(detector, [None], suppressors),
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


def repeats(folder, photos):
    data = dataset(folder, photos, 30)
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


def share(folder, photos):
    seconds, _ = run(dataset(folder, photos, 1000), folder / "run", "--detector", "sleeps-200ms")
    own = pd.read_csv(folder / "run/rows/1/timings.csv")["total_ms"].sum() / 1000
    show(
        [
            {
                "photos": 1000,
                "wall_s": seconds,
                "detector_s": own,
                "the_rest_percent": 100 * (1 - own / seconds),
            }
        ]
    )


def cluster(folder, photos):
    data, file, seconds = dataset(folder, photos, 768), folder / "cluster.json", []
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


def large(folder, photos):
    """Every command that reads runs, on 500 and on 5,000 photos with 1,000 candidates each."""
    lines = []
    for count in (500, 5000):
        data, out = dataset(folder, photos, count), folder / f"run{count}"
        recipes = ",".join(f"greedy:{iou:.2f}" for iou in np.linspace(0.3, 0.87, 20))
        timed = {"run, 20 rows": run(data, out, "--detector", "instant", "--nms", recipes)}
        grid = (
            "--iou",
            "0.4,0.5,0.6,0.7,0.8",
            "--method",
            "greedy,diou,merge,agnostic,soft-linear",
            "--cap",
            "100,300",
        )
        commands = {
            "report, 20 rows": ["report", out],
            "pick": ["pick", out],
            "compare two rows": ["compare", f"{out}:1", f"{out}:2"],
            "sweep, 50 recipes": ["sweep", f"{out}:1", *grid, "--plugin", PLUGIN],
        }
        timed |= {name: run_command([DETBENCH, *command]) for name, command in commands.items()}
        lines += [
            {"photos": count, "command": name, "s": s, "peak_mb": mb}
            for name, (s, mb) in timed.items()
        ]
        print(f"report.html on {count} photos: {(out / 'report.html').stat().st_size / 1e6:.1f} MB")
    show(lines)


def main():
    parts = {part.__name__: part for part in (overhead, repeats, share, cluster, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        with scratch() as folder:
            parts[name](Path(folder), arguments.photos)


if __name__ == "__main__":
    main()
