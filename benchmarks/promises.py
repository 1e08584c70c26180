"""How often a proven term is true, and how often the gate fails a good model.

    python benchmarks/promises.py [COCO_VAL_150] [--trials 400]

The simulated detectors here share nothing with those in grids.py, on which the allowance for sparse
classes was measured. Each claim is judged against a population of 20,000 images. COCO_VAL_150 is a
folder with COCO labels and `detr-resnet-50.predictions.json`, which is cut into random halves.
"""

import argparse
import copy
import json
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import detbench
from common import show
from detbench.core.dataset import Grouping, Objects
from detbench.decide import comparison as compare
from detbench.decide.budget import Budget
from detbench.decide.gate import Gate
from detbench.decide.judging import judge_ap, judge_timing
from detbench.decide.operating_point import Goal, ThresholdFitter
from detbench.metrics.evaluation import evaluate
from detbench.metrics.latency import Timing
from detbench.runs.store.requirements import Requirements
from grids import as_dataset

POPULATION_IMAGES = 20_000
SEARCH_CALLS = 2700
BOX_SIDE = 50
BOX_PITCH = 200  # pixels between the objects of an image, so that none overlap


@dataclass(frozen=True)
class World:
    """A kind of data. Each group of images has a difficulty that all its objects share."""

    name: str
    images: int
    objects_per_image: float = 3
    classes: int = 3
    frames: int = 1
    """How many images form one group."""
    scene_spread: float = 0.7
    """The standard deviation of a group's difficulty, in logits."""

    def sample(self, rng, images=None, models=1, blind_share=0.0):
        """Draw labels, and the predictions of some equally good models on them."""
        images = images or self.images
        counts = rng.negative_binomial(4, 4 / (4 + self.objects_per_image), images)
        image = np.arange(images).repeat(counts)
        column = np.arange(len(image)) - (np.cumsum(counts) - counts).repeat(counts)
        frequency = 1 / np.arange(1, self.classes + 1) ** 1.5
        label = rng.choice(self.classes, len(image), p=frequency / frequency.sum())
        xywh = np.full((len(image), 4), float(BOX_SIDE))
        xywh[:, 0] = BOX_PITCH * column
        groups = np.arange(images) // self.frames
        dataset = as_dataset(
            images, tuple(map(str, range(self.classes))), Objects.plain(image, label, xywh)
        )
        dataset = replace(dataset, grouping=Grouping(groups))
        difficulty = rng.normal(0, self.scene_spread, images)[groups]
        ease = rng.normal(1.2, 0.9, len(image)) - difficulty[image]
        found = [self._detect(rng, dataset, difficulty, ease) for _ in range(models)]
        is_blind = rng.random(images) < blind_share
        return dataset, found, found[0].take(~is_blind[found[0].image])

    def _detect(self, rng, dataset, difficulty, ease):
        objects = dataset.objects
        logits = ease + rng.normal(0, 0.7, len(ease))
        is_seen = rng.random(len(ease)) < special.expit(logits + 2)
        xywh = objects.xywh + rng.normal(0, 2.5, objects.xywh.shape)
        alarms = rng.poisson(self.objects_per_image * np.exp(difficulty / 2))
        alarm_image = np.arange(len(dataset)).repeat(alarms)
        alarm_xywh = np.tile([0.0, 5 * BOX_PITCH, BOX_SIDE, BOX_SIDE], (len(alarm_image), 1))
        alarm_logits = rng.normal(-1.8, 1.2, len(alarm_image))
        return detbench.Predictions(
            image=np.append(objects.image[is_seen], alarm_image).astype(np.int32),
            label=np.append(objects.label[is_seen], rng.choice(objects.label, len(alarm_image))),
            xywh=np.vstack([xywh[is_seen], alarm_xywh]),
            scores=special.expit(np.append(logits[is_seen], alarm_logits)),
            dataset=dataset,
        )

    def evaluation(self, rng, images=None):
        dataset, [found], _ = self.sample(rng, images)
        return evaluate(dataset, found)

    @cache  # noqa: B019 (there are only a few worlds)
    def population(self):
        return self.evaluation(np.random.default_rng(0), POPULATION_IMAGES * min(self.frames, 5))


WITH_300_OBJECTS = (
    World("100 images", 100),
    World("25 dense images", 25, objects_per_image=12),
    World("300 sparse images", 300, objects_per_image=1),
)
WORLDS = (
    *WITH_300_OBJECTS,
    World("500 images", 500),
    World("20 videos", 400, frames=20),
    World("very uneven images", 150, objects_per_image=6, scene_spread=1.8),
)
SPARSE_WORLD = World("40 classes", 150, objects_per_image=5, classes=40)
TERMS = ("recall>=0.6", "recall>=0.8", "precision>=0.7", "precision>=0.9", "recall[class=2]>=0.6")


def fit(evaluation, text):
    return ThresholdFitter(evaluation).operating_point(Goal(Budget.parse([text])))


def holds(point, fitter):
    """Whether an operating point's terms are met by its thresholds on other images."""
    kept = fitter.kept(point)
    for term in point.goal.terms:
        successes, trials = fitter.scope_of(term, kept).counts(term.metric.name)
        if successes.sum() < term.limit * trials.sum():
            return False
    return True


def threshold_trials(world, trials, rng):
    """For each term: how often it is proven, and how often a proven one is true."""
    population = ThresholdFitter(world.population())
    lines = []
    for _ in range(trials):
        evaluation = world.evaluation(rng)
        for text in TERMS:
            point = fit(evaluation, text)
            is_proven = point.results[0].status == "proven"
            is_true = float(holds(point, population)) if is_proven else np.nan
            lines.append({"world": world.name, "term": text, "proven": is_proven, "true": is_true})
    return lines


def power_trials(world, trials, rng):
    """How often terms are proven that the population could meet with 10 points to spare."""
    population = world.population()
    most_recall = fit(population, "recall>=1").recall.value
    balanced = ThresholdFitter(population).operating_point(Goal())
    budgets = {
        "recall": [f"recall>={most_recall - 0.1:.3f}"],
        "precision": ["precision>=0.85"],  # half of the objects are found at a precision of 0.95
        "both": [
            f"recall>={balanced.recall.value - 0.1:.3f}",
            f"precision>={balanced.precision.value - 0.1:.3f}",
        ],
    }
    lines = []
    for _ in range(trials):
        fitter = ThresholdFitter(world.evaluation(rng))
        for name, texts in budgets.items():
            results = fitter.operating_point(Goal(Budget.parse(texts))).results
            is_proven = all(result.status == "proven" for result in results)
            lines.append({"world": world.name, "term": name, "proven": is_proven})
    return lines


def ap_trials(world, trials, rng):
    """How often an AP that is half a point above the population's seems met, and is proven."""
    [term] = Budget.parse([f"AP>={100 * world.population().metrics['AP'] + 0.5:.3f}"])
    statuses = [judge_ap(term, world.evaluation(rng)).status for _ in range(trials)]
    return [
        {"world": world.name, "seems met": status != "missed", "proven": status == "proven"}
        for status in statuses
    ]


def tail_is_proven(rng, images, slow_images=0.0, slow_time=0.0, burst_calls=1):
    """Time an 8 ms model under `p95<=13ms`, for as long as a search would at first.

    Some images, or some stretches of time, are 2 to 3 times as slow. Bursts last log-normally.
    """
    calls = SEARCH_CALLS
    image = np.arange(calls) % images
    is_slow = (rng.random(images) < slow_images)[image]
    if slow_time:
        bursts = burst_calls * rng.lognormal(-0.125, 0.5, 2 * calls)
        calm = rng.exponential(burst_calls * (1 - slow_time) / slow_time, 2 * calls)
        ends = np.cumsum(np.column_stack([calm, bursts]))
        is_slow |= np.searchsorted(ends, calls + np.arange(calls)) % 2 == 1
    call_ms = 8 * np.where(is_slow, rng.uniform(2, 3), 1) * rng.lognormal(0, 0.06, calls)
    [term] = Budget.parse(["p95<=13ms"])
    timing = Timing(call_ms, image, np.arange(calls) * 3 // calls)
    return judge_timing(term, timing).status == "proven"


TAILS = {
    "6% of images are slow": {"slow_images": 0.06},
    "5.2% of images are slow": {"slow_images": 0.052},
    **{
        f"6% of the time, in bursts of {calls} calls": {"slow_time": 0.06, "burst_calls": calls}
        for calls in (4, 12, 25, 100)
    },
    "true: 1% of images are slow": {"slow_images": 0.01},
}


def tail_trials(trials, rng):
    return [
        {"case": name, "images": images, "proven": tail_is_proven(rng, images, **case)}
        for name, case in TAILS.items()
        for images in (96, 700)
        for _ in range(trials)
    ]


@cache
def template_row():
    """A stored row of a predictions file, whose labels and boxes each trial replaces."""
    folder = Path(tempfile.mkdtemp())
    box = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9]}
    labels = {"images": [{"id": 1}], "annotations": [box], "categories": [{"id": 1, "name": "0"}]}
    (folder / "labels.json").write_text(json.dumps(labels))
    (folder / "found.json").write_text(json.dumps([box | {"score": 1}]))
    detector = f"predictions={folder / 'found.json'}"
    return detbench.run(detector=detector, data=folder / "labels.json", out=folder / "run").rows[0]


def as_row(predictions, budget=()):
    stored = copy.copy(template_row().stored)
    stored.run = copy.copy(stored.run)
    stored.run.dataset = stored.run.judged_dataset = predictions.dataset
    stored.run.requirements = Requirements(budget=list(budget))
    stored.predictions = lambda is_swept=False: predictions
    return replace(template_row(), stored=stored, shared_images=predictions.dataset)


def verdict(before, after, if_unsure, budget=()):
    gate = Gate(max_ap_drop=0.5, if_unsure=if_unsure)
    rows = [as_row(before, budget)], [as_row(after)]
    return compare.compare(*rows, gate, lambda dataset: dataset).verdict


def gate_trials(world, trials, rng):
    """How often the gate fails an equally good model, and passes one that is blind on 2%."""
    lines = []
    for trial in range(trials):
        _, (first, second), blind = world.sample(rng, models=2, blind_share=0.02)
        budget = [(), ["recall>=0.7"], ["precision>=0.8"]][trial % 3]
        has_lost = len(blind) < len(first)  # or else the two files are the same
        lines.append(
            {
                "world": world.name,
                "equal model fails": verdict(first, second, "pass", budget) != "pass",
                "blind model passes": has_lost and verdict(first, blind, "fail") == "pass",
            }
        )
    return lines


def halves_trials(folder, trials, rng):
    """How often a term that one half of some real images proves holds on the other half."""
    [labels] = folder.glob("**/instances*.json")
    dataset = detbench.load_dataset(labels)
    dataset = replace(dataset, grouping=Grouping.independent(len(dataset)))
    found = detbench.load_predictions(folder / "detr-resnet-50.predictions.json", dataset)
    texts = "recall>=0.4", "recall>=0.6", "precision>=0.6", "precision>=0.8"
    lines = []
    for _ in range(trials):
        halves = np.array_split(rng.permutation(len(dataset)), 2)
        first, second = (evaluate(dataset.select(half), found) for half in halves)
        for text in (*texts, "recall[class=person]>=0.6", "precision[class=person]>=0.7"):
            point = fit(first, text)
            is_proven = point.results[0].status == "proven"
            is_true = float(holds(point, ThresholdFitter(second))) if is_proven else np.nan
            lines.append({"term": text, "proven": is_proven, "holds": is_true})
    return lines


def show_means(lines, *keys):
    show(pd.DataFrame(lines).groupby(list(keys), sort=False).mean(numeric_only=True).reset_index())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", nargs="?", type=Path)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rng, trials = np.random.default_rng(arguments.seed), arguments.trials

    def over(worlds, simulate):
        return [line for world in worlds for line in simulate(world, trials, rng)]

    show_means(over(WORLDS, threshold_trials), "world", "term")
    show_means(over(WITH_300_OBJECTS, power_trials), "world", "term")
    show_means(over([WORLDS[0], SPARSE_WORLD], ap_trials), "world")
    show_means(tail_trials(trials, rng), "case", "images")
    show_means(over([WORLDS[0], *WORLDS[3:5], SPARSE_WORLD], gate_trials), "world")
    if arguments.coco:
        show_means(halves_trials(arguments.coco, trials, rng), "term")


if __name__ == "__main__":
    main()
