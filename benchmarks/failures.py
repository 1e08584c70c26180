"""Slices: how often one is named by chance, and how long they take.

python benchmarks/failures.py [--trials 1000]
"""

import argparse
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np

import detbench
from common import median_seconds, scratch, show, synthetic_pair
from detbench.core.dataset import Grouping, Slicing
from detbench.metrics.evaluation import evaluate
from detbench.metrics.slice_scores import Gaps, slices_of
from grids import labels
from promises import verdict

SLICES = 10


def scene(seed, images, classes, frames=1, looser=1.0):
    """An evaluation with slices of uneven size. The first one's boxes are `looser` times as loose.

    The `frames` of a video share their slice, and how hard they are.
    """
    rng, video = np.random.default_rng([seed, images, classes, frames]), np.arange(images) // frames
    shares = 1 / np.arange(2, SLICES + 2)
    codes = rng.choice(SLICES, images, p=shares / shares.sum())[video]
    cameras = Slicing(tuple(map(str, range(SLICES))), codes)
    dataset = replace(
        labels(rng, images, classes), slices={"camera": cameras}, grouping=Grouping(video, ())
    )
    objects, hardness = (
        dataset.objects,
        rng.lognormal(0, 0.4, images)[video] * np.where(codes, 1, looser),
    )
    error = rng.normal(0, 1, (2 * len(objects), 4))
    error[1::2] *= 6
    spread = 0.06 * hardness[objects.image, None] * np.tile(objects.xywh[:, 2:], 2)
    found = detbench.Predictions(
        image=objects.image.repeat(2),
        label=objects.label.repeat(2),
        xywh=np.abs(objects.xywh.repeat(2, 0) + error * spread.repeat(2, 0)),
        scores=rng.normal(0, 1, len(error)) - np.abs(error).mean(1),
        dataset=dataset,
    )
    return evaluate(dataset, found)


def any_named(evaluation):
    gaps, slices = Gaps(evaluation), slices_of(evaluation.dataset)
    return any(gaps.of(part.images, len(slices))[1] for part in slices)


def comparison_cost(images, classes, slices):
    """Time `compare` on two rows with so many slices, and trace the memory that it allocates."""
    rng = np.random.default_rng(0)
    sites = Slicing(tuple(map(str, range(slices))), rng.integers(0, slices, images))
    first = scene(0, images, classes).predictions
    first = replace(first, dataset=replace(first.dataset, slices={"site": sites}))
    second = replace(first, xywh=first.xywh * rng.normal(1, 0.005, first.xywh.shape))

    def work():
        return verdict(first, second, "fail")

    seconds = median_seconds({"seconds": work}, 2)
    tracemalloc.start()
    work()
    peak_mb = tracemalloc.get_traced_memory()[1] >> 20
    tracemalloc.stop()
    return {"images": images, "classes": classes, "slices": slices, **seconds, "MB": peak_mb}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    seeds = range(1000, 1000 + parser.parse_args().trials)
    show(
        {"images": images, "classes": classes, "frames": frames}
        | {
            name: np.mean(
                [any_named(scene(seed, images, classes, frames, looser)) for seed in seeds]
            )
            for name, looser in (("named by chance", 1), ("named if planted", 1.5))
        }
        for images, classes, frames in ((150, 80, 1), (500, 3, 1), (500, 80, 1), (1000, 3, 10))
    )
    show([comparison_cost(5_000, 120, 100), comparison_cost(50_000, 1_200, 1_000)])
    for images in 5_000, 50_000:
        with scratch() as folder:
            synthetic_pair(Path(folder), images, 80, 7, 100)
            found = detbench.evaluate(
                Path(folder, "gt.json"), Path(folder, "predictions.json"), group="none"
            )
        for fields in 1, 5:
            columns = np.random.default_rng(0).integers(0, 100 // fields, (fields, images)).tolist()
            dataset = replace(
                found.dataset, fields={f"f{n}": column for n, column in enumerate(columns)}
            )
            result = replace(found, predictions=replace(found.predictions, dataset=dataset))
            work = {"seconds": lambda r=result: detbench.slices(r, by=list(r.dataset.fields))}
            show([{"images": images, "slices": 100, "fields": fields, **median_seconds(work, 2)}])


if __name__ == "__main__":
    main()
