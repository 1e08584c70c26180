"""Full grids, real and simulated, and a measurer that replays one and counts a search's cost."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np

import detbench
from detbench.core.dataset import Grouping, Objects, numbered_categories
from detbench.decide.search.measurer import ROUNDING_LEVELS, Candidate
from detbench.metrics.evaluation import evaluate
from detbench.metrics.latency import Timing
from detbench.runs.store.measurement import CHUNK_IMAGES
from detbench.runs.workers.messages import mostly_over

WARM_UP_CALLS, PROCESSES = 4, 3
OTHER_SETS = 30
VARIANTS = {  # time against OpenVINO's fp32
    ("openvino", "fp32"): 1.0,
    ("openvino", "bf16"): 0.55,
    ("openvino", "int8"): 0.4,
    ("onnxruntime", "int8"): 0.6,
    ("torch", "fp32"): 1.3,
}


@dataclass
class Grid:
    """Every candidate's boxes and times on some images, which are in a random order."""

    dataset: detbench.Dataset
    candidates: list[Candidate]
    predictions: Callable[[Candidate], detbench.Predictions]
    calls: dict[Candidate, np.ndarray]
    """Milliseconds for each image."""
    process_noise: float
    true_ap: Callable[[Candidate], float] | None
    """The mean over other sets of this size. AP runs higher on a small set than on a large one."""

    def ap(self, candidate):
        return evaluate(self.dataset, self.predictions(candidate)).metrics["AP"]

    def true_ms(self, candidate, percent):
        rng = np.random.default_rng(0)
        calls = rng.choice(self.calls[candidate], 20_000)
        return np.percentile(calls * rng.lognormal(0, self.process_noise, len(calls)), percent)


class ReplayMeasurer:
    def __init__(self, grid, rng):
        self.grid, self.image_count, self.spent_ms, self._rng = grid, len(grid.dataset), 0.0, rng
        self._scored, self._calls, self._fresh = (
            defaultdict(int),
            defaultdict(list),
            defaultdict(list),
        )
        self.timing_image_count = self.image_count
        self._prefix = cache(lambda images: grid.dataset.select(np.arange(images)))

    def _process(self, calls, give_up_ms=math.inf):
        calls = calls * self._rng.lognormal(0, self.grid.process_noise)
        counts = (n for n in range(1, CHUNK_IMAGES + 1) if mostly_over(calls[:n], give_up_ms))
        calls = calls[: next(counts, None)]
        self.spent_ms += calls.sum() + WARM_UP_CALLS * calls[0]
        return calls.tolist()

    def measure(self, give_up_ms, images, seconds):
        for candidate, most in give_up_ms.items():
            wanted = self.grid.calls[candidate][self._scored[candidate] : images]
            if len(wanted):
                calls = self._process(wanted, math.inf if self._scored[candidate] else most)
                self._calls[candidate] = self._calls[candidate][: self._scored[candidate]] + calls
                self._scored[candidate] += len(calls) if len(calls) == len(wanted) else 0

    def time_afresh(self, candidate, calls):
        """Each process goes on to images that no earlier one has timed."""
        fresh = self._fresh[candidate]
        each = len(fresh[0]) if fresh else math.ceil(calls / PROCESSES)
        while len(fresh) * each < calls:
            images = (len(fresh) * each + np.arange(each)) % self.image_count
            fresh.append(self._process(self.grid.calls[candidate][images]))
        numbers = np.arange(len(fresh) * each)
        return Timing(np.concatenate(fresh), numbers % self.image_count, numbers // each)

    def forget_doubtful_timing(self, candidate):
        return False

    def scored(self, candidate):
        return self._scored[candidate]

    def evaluation(self, candidate, images):
        assert images <= self._scored[candidate]
        return evaluate(self._prefix(images), self.grid.predictions(candidate))

    def timing(self, candidate):
        calls = np.array(self._calls[candidate])
        return Timing(calls, np.arange(len(calls)), np.zeros(len(calls), int))

    def refusal(self, candidate):
        return None

    def input_size(self, candidate):
        return candidate.setting.size

    def better_recipe(self, candidate):
        return None

    def seconds_left(self):
        return math.inf

    def show(self, leader, left):
        pass


def as_candidate(number, setting):
    return Candidate(number, setting, setting.runtime != "torch", setting.runtime == "openvino")


def labels(rng, images, classes):
    frequency = 1 / np.arange(1, classes + 1)
    image = np.arange(images).repeat(rng.poisson(7, images))
    xywh = np.hstack([rng.uniform(0, 500, (len(image), 2)), rng.uniform(30, 90, (len(image), 2))])
    label = rng.choice(classes, len(image), p=frequency / frequency.sum())
    return as_dataset(images, tuple(map(str, range(classes))), Objects.plain(image, label, xywh))


def as_dataset(images, names, objects):
    return detbench.Dataset(
        name="replayed",
        image_ids=range(images),
        files=[""] * images,
        image_root=Path(),
        sizes=np.zeros((images, 2), int),
        class_names=names,
        categories=numbered_categories(names),
        objects=objects,
        grouping=Grouping.independent(images),
    )


def boxes_of(dataset, seed, looseness, candidate):
    """Errors are partly the image's own, partly the model's, the size's and the rounding's."""
    objects, setting = dataset.objects, candidate.setting
    model, rounding = int(setting.detector), ROUNDING_LEVELS[setting.precision]
    quantiser = setting.is_int8 and setting.runtime == "openvino"
    shares = {
        (0,): 0.4,
        (1, model): 0.3,
        (2, model, setting.size): 0.3,
        (3, model, setting.size, rounding, quantiser): 0.004 * rounding**3,
    }
    error, hardness = 0, 0
    for key, share in shares.items():
        rng = np.random.default_rng([seed, len(dataset), *key])
        error += share**0.5 * rng.standard_normal((2 * len(objects), 5), np.float32)
        hardness += share**0.5 * rng.standard_normal(len(dataset))
    error[1::2, :4] *= 6  # each object also draws a poor box
    spread = (
        looseness * np.exp(0.4 * hardness[objects.image, None]) * np.tile(objects.xywh[:, 2:], 2)
    )
    return detbench.Predictions(
        image=objects.image.repeat(2),
        label=objects.label.repeat(2),
        xywh=np.abs(objects.xywh.repeat(2, 0) + error[:, :4] * spread.repeat(2, 0)),
        scores=(error[:, 4] - np.abs(error[:, :4]).mean(1)).astype(float),
        dataset=dataset,
    )


def simulated(seed, kind, models, sizes, images):
    """`kind` is `rising` or `peaked`, as AP is in size, `near ties`, or `noisy timing`."""
    rng, is_noisy = np.random.default_rng(seed), kind == "noisy timing"
    classes, looseness, calls = int(rng.choice([3, 10, 80])), {}, {}
    ladder = np.geomspace(320, 1024, sizes).astype(int).tolist()
    for model in range(models):
        weight = rng.uniform(0, 1)  # heavier models are slower, and mostly better
        base = 0.07 * np.exp(rng.normal(-0.3 * weight, 0.08))
        peak, bend = rng.choice(ladder[:-1]) if kind == "peaked" else 1300, rng.uniform(0.1, 0.4)
        if kind == "near ties":
            base, peak, bend = 0.07 * rng.lognormal(0, 0.01), rng.choice(ladder), 0.02
        gains = {variant: share * rng.lognormal(0, 0.15) for variant, share in VARIANTS.items()}
        losses = {variant: rng.exponential(0.006) for variant in VARIANTS}
        for size, variant in product(ladder, VARIANTS):
            runtime, precision = variant
            setting = detbench.Setting(
                detector=str(model), size=size, runtime=runtime, precision=precision
            )
            candidate = as_candidate(len(calls) + 1, setting)
            loss = losses[variant] * candidate.rounding**2
            looseness[candidate] = base * (1 + bend * np.log(size / peak) ** 2 + loss)
            usual = 10 * 4**weight * gains[variant] * (0.1 + (size / 640) ** 2)
            spikes = np.where(rng.random(images) < (0.02 if is_noisy else 0.003), 1.6, 1)
            calls[candidate] = usual * spikes * rng.lognormal(0, 0.12 if is_noisy else 0.05, images)

    def true_ap(candidate):
        others = {rng.integers(2**32): labels(rng, images, classes) for _ in range(OTHER_SETS)}
        found = (
            boxes_of(other, key, looseness[candidate], candidate) for key, other in others.items()
        )
        return np.mean([evaluate(boxes.dataset, boxes).metrics["AP"] for boxes in found])

    dataset = labels(rng, images, classes)
    predictions = cache(lambda candidate: boxes_of(dataset, seed, looseness[candidate], candidate))
    return Grid(dataset, list(calls), predictions, calls, 0.04 if is_noisy else 0.02, true_ap)


@cache
def stored(folder):
    rows = [row for row in detbench.open_run(folder).rows if row.is_scored]
    return {
        as_candidate(row.number, row.setting): (
            row.stored.predictions(),
            row.stored.calls().groupby("image")["total_ms"].first().to_numpy(),
        )
        for row in rows
    }


def on_draws(draws, boxes):
    """The boxes of each drawn image, under its place among the draws."""
    order = np.argsort(boxes.image, kind="stable")
    starts, stops = np.searchsorted(boxes.image[order], [draws, draws + 1])
    taken = boxes.take(order[np.concatenate(list(map(np.arange, starts, stops)))])
    return replace(
        taken, image=np.arange(len(draws), dtype=boxes.image.dtype).repeat(stops - starts)
    )


def real(seed, folder, images=None):
    """A run's rows on its images in a new order; or on this many, drawn from them."""
    rng, rows = np.random.default_rng(seed), stored(folder)
    source = next(iter(rows.values()))[0].dataset
    draws = rng.integers(0, len(source), images) if images else rng.permutation(len(source))
    drawn = partial(on_draws, draws)
    dataset = as_dataset(len(draws), source.class_names, drawn(source.objects))
    predictions = cache(lambda candidate: replace(drawn(rows[candidate][0]), dataset=dataset))
    calls = {candidate: times[draws] for candidate, (_, times) in rows.items()}

    def true_ap(candidate):
        seeds = rng.integers(2**32, size=OTHER_SETS)
        return np.mean([real(other, folder, images).ap(candidate) for other in seeds])

    return Grid(dataset, list(rows), predictions, calls, 0.02, true_ap if images else None)
