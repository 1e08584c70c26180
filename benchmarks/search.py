"""How often `search` is right, and what it costs, on problems replayed from full grids.

    python benchmarks/search.py [RUN...] [--problems 25] [--seed 1000]

Each RUN is a full grid from `detbench run`. A budget admits about half of a problem's settings.
Random search scores settings in full until it has spent as much, and drops slow ones as quickly.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from common import show
from detbench.decide.budget import Budget
from detbench.decide.judging import judge_timing
from detbench.decide.search.strategy import find
from detbench.metrics.evaluation import evaluate
from grids import ReplayMeasurer, real, simulated

KINDS = ("rising", "peaked", "near ties", "noisy timing")
SPARE, NEAR = 0.9, 0.005


def at_random(grid, rng, percent, limit, most_ms):
    measurer, fitting = ReplayMeasurer(grid, rng), []
    for candidate in rng.permutation(grid.candidates):
        if measurer.spent_ms < most_ms:
            measurer.measure({candidate: 1.1 * limit}, measurer.image_count, math.inf)
            if (
                measurer.scored(candidate)
                and np.percentile(measurer.timing(candidate).call_ms, percent) <= limit
            ):
                fitting.append(candidate)
    return max(fitting, key=grid.ap, default=None)


def solve(grid, seed):
    rng = np.random.default_rng([seed, 1])
    percent = int(rng.choice([50, 95]))
    true_ms = {candidate: grid.true_ms(candidate, percent) for candidate in grid.candidates}
    limit = np.quantile(list(true_ms.values()), rng.uniform(0.4, 0.6))
    best = max(grid.ap(candidate) for candidate, ms in true_ms.items() if ms <= SPARE * limit)
    measurer = ReplayMeasurer(grid, rng)
    budget = Budget.parse([f"p{percent}<={limit:f}ms"])
    found = find(grid.candidates, budget, measurer)
    [winner], other = found.winners, at_random(grid, rng, percent, limit, measurer.spent_ms)
    _, low, high = evaluate(grid.dataset, grid.predictions(winner)).resampled().ap_interval()
    low -= found.selection_bias[winner][0]
    is_proven = judge_timing(budget[0], measurer.time_afresh(winner, 1)).status == "proven"
    return {
        "within 0.5": grid.ap(winner) >= best - NEAR,
        "proven": is_proven,
        "proven but breaks": is_proven and true_ms[winner] > limit,
        "unproven and breaks": not is_proven and true_ms[winner] > limit,
        "covers": float(low <= grid.true_ap(winner) <= high) if grid.true_ap else np.nan,
        "grid / cost": sum(calls.sum() for calls in grid.calls.values()) / measurer.spent_ms,
        "random within 0.5": other is not None and grid.ap(other) >= best - NEAR,
    }


def summary(lines, by):
    rules = dict.fromkeys(lines.columns[2:], "mean") | {"grid / cost": "median"}
    groups = lines.groupby(by, sort=False)
    return groups.agg(rules).assign(problems=groups.size()).reset_index()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*")
    parser.add_argument("--problems", type=int, default=25, help="of each kind and size")
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    makers = {}
    for models, sizes, images in (4, 5, 2000), (2, 4, 1000):
        size = f"{models * sizes * 5} settings, {images} images"
        for kind in KINDS:
            makers[size, kind] = partial(
                simulated, kind=kind, models=models, sizes=sizes, images=images
            )
    for folder in arguments.runs:
        makers[Path(folder).name, "as run"] = partial(real, folder=folder)
        makers[Path(folder).name, "1000 drawn"] = partial(real, folder=folder, images=1000)
    seeds = iter(range(arguments.seed, 10**9))
    lines = pd.DataFrame(
        {"grid": grid, "kind": kind, **solve(make(seed := next(seeds)), seed)}
        for (grid, kind), make in makers.items()
        for _ in range(arguments.problems)
    )
    show(summary(lines, ["grid", "kind"]))
    show(summary(lines, "grid"))
    show(summary(lines.assign(grid="all"), "grid"))


if __name__ == "__main__":
    main()
