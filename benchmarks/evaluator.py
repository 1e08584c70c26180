"""The evaluator beside five peers.

    python benchmarks/evaluator.py [FOLDER...] [--slow-peers] [--command]

Each folder holds gt.json and predictions.json. Without one, it makes dense scenes, 1,200 classes
and three sizes of an ordinary set.
"""

import argparse
import contextlib
import importlib
import io
import sys
import time
from pathlib import Path

import vernier.instance

import detbench
from common import DETBENCH, median_seconds, run_command, scratch, show, synthetic_pair

SHAPES = {  # images, classes, objects and predictions per image
    "500": (500, 80, 8, 100),
    "5000": (5000, 80, 8, 100),
    "50000": (50000, 80, 8, 100),
    "dense": (500, 2, 500, 1000),
    "1200-classes": (5000, 1200, 12, 100),
}
PYCOCOTOOLS_SCRIPT = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
scorer = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
scorer.evaluate(); scorer.accumulate(); scorer.summarize()
"""


def ours():
    def load(truth, found):
        dataset = detbench.load_dataset(truth)
        return dataset, detbench.load_predictions(found, dataset)

    # The peers keep this cap on dense images too, where our default raises it.
    return load, lambda *loaded: detbench.evaluate(*loaded, max_detections=100).metrics["AP"]


def coco_api(reader, scorer, scorer_name="COCOeval"):
    def load(truth, found):
        coco = importlib.import_module(reader).COCO(str(truth))
        return coco, coco.loadRes(str(found))

    def score(truth, found):
        run = getattr(importlib.import_module(scorer), scorer_name)(truth, found, "bbox")
        run.evaluate()
        run.accumulate()
        run.summarize()
        return run.stats[0]

    return load, score


def vernier_api():
    def load(truth, found):  # it parses predictions while scoring
        return vernier.instance.CocoDataset.from_json(truth.read_bytes()), found.read_bytes()

    return (
        load,
        lambda *loaded: vernier.instance.Evaluator().evaluate(*loaded, num_threads=0).stats[0],
    )


FAST = {
    "detbench": ours(),
    "ultrafast-pycocotools": coco_api("ultrafast_pycocotools", "ultrafast_pycocotools"),
    "hotcoco": coco_api("hotcoco", "hotcoco"),
    "vernier": vernier_api(),
}
SLOW = {
    "faster-coco-eval": coco_api("faster_coco_eval", "faster_coco_eval", "COCOeval_faster"),
    "pycocotools": coco_api("pycocotools.coco", "pycocotools.cocoeval"),
}


def once(tool, files):
    load, score = tool
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        loaded = load(*files)
        middle = time.perf_counter()
        ap = score(*loaded)
        end = time.perf_counter()
    return {"score_s": end - middle, "files_to_metrics_s": end - start, "AP": ap}


def measure(folder, arguments):
    files = folder / "gt.json", folder / "predictions.json"
    rounds = [
        {name: once(tool, files) for name, tool in FAST.items()}
        for _ in range(arguments.rounds + 1)
    ]
    results = {
        name: {
            key: sorted(r[name][key] for r in rounds[1:])[arguments.rounds // 2] for key in figures
        }
        for name, figures in rounds[0].items()
    }
    if arguments.slow_peers:
        results |= {name: once(tool, files) for name, tool in SLOW.items()}
    show([{"data": folder.name, "tool": name, **figures} for name, figures in results.items()])
    if arguments.command:
        commands = {"detbench evaluate": [DETBENCH, "evaluate", *files]}
        if arguments.slow_peers:
            commands["pycocotools script"] = [sys.executable, "-c", PYCOCOTOOLS_SCRIPT, *files]
        timed = {name: run_command(command) for name, command in commands.items()}
        show([{"command": name, "s": s, "peak_mb": mb} for name, (s, mb) in timed.items()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--shapes", nargs="*", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--slow-peers", action="store_true", help="one round of the two slow ones")
    parser.add_argument("--command", action="store_true", help="also time whole commands")
    arguments = parser.parse_args()
    for folder in arguments.folders:
        measure(folder, arguments)
    for shape in [] if arguments.folders else arguments.shapes:
        with scratch() as folder:
            measure(synthetic_pair(Path(folder, shape), *SHAPES[shape]), arguments)
    if arguments.command:
        starts = {
            "detbench --help": lambda: run_command([DETBENCH, "--help"]),
            "import typer, rich": lambda: run_command(
                [sys.executable, "-c", "import typer, rich.console"]
            ),
        }
        show([{"command": name, "s": s} for name, s in median_seconds(starts, 7).items()])


if __name__ == "__main__":
    main()
