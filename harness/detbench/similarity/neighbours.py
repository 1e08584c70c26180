"""Find the few images that each could be a copy of, without comparing every pair."""

import numpy as np
from numpy.typing import NDArray

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.datasets.image_summaries import SIDE

FREQUENCIES = 8
LEAF, TREES = 512, 5
BLOCK = 4096  # thumbnails that are held as floats at once


def descriptors(thumbnails: NDArray[np.uint8]) -> Floats:
    """Unit vectors that brightness, contrast, flips and quarter turns leave unchanged.

    They are the sizes of a cosine transform's low frequencies, whose signs a flip would change.
    """
    waves = np.cos(np.pi / SIDE * np.outer(np.arange(FREQUENCIES), np.arange(SIDE) + 0.5))
    waves = waves.astype(np.float32)
    rows, columns = np.triu_indices(FREQUENCIES)
    parts = [np.zeros((0, FREQUENCIES, FREQUENCIES), np.float32)]
    for start in range(0, len(thumbnails), BLOCK):
        parts.append(np.abs(waves @ thumbnails[start : start + BLOCK].astype(np.float32) @ waves.T))
    spectrum = np.concatenate(parts)
    one_way, other_way = spectrum[:, rows, columns][:, 1:], spectrum[:, columns, rows][:, 1:]
    found = np.sqrt(np.hstack([np.maximum(one_way, other_way), np.minimum(one_way, other_way)]))
    unit: Floats = found / np.maximum(np.linalg.norm(found, axis=1, keepdims=True), 1e-6)
    return unit


def nearest(queries: Floats, corpus: Floats, count: int) -> Ints:
    """(queries, count) positions in `corpus`, the nearest first, or -1 where there are too few.

    A forest of random projection trees keeps the work near linear. It may miss a neighbour, but
    seldom a near copy.
    """
    best = np.full((len(queries), count), -1, np.int64)
    closeness = np.full((len(queries), count), -np.inf, np.float32)
    random = np.random.default_rng(0)
    for _ in range(1 if len(corpus) <= LEAF else TREES):
        pending = [(np.arange(len(queries)), np.arange(len(corpus)))]
        while pending:
            asking, members = pending.pop()
            if not len(asking) or not len(members):
                continue
            if len(members) <= LEAF:
                _keep_best(queries[asking] @ corpus[members].T, asking, members, best, closeness)
                continue
            direction = np.subtract(*corpus[random.choice(members, 2, replace=False)])
            along = corpus[members] @ direction
            order, half = np.argsort(along), len(members) // 2
            is_low = queries[asking] @ direction < along[order[half - 1 : half + 1]].mean()
            pending += [
                (asking[is_low], members[order[:half]]),
                (asking[~is_low], members[order[half:]]),
            ]
    return best


@kernel
def _keep_best(scores: Floats, asking: Ints, members: Ints, best: Ints, closeness: Floats) -> None:
    for row, query in enumerate(asking):
        held, held_scores = best[query], closeness[query]
        for column, member in enumerate(members):
            score = scores[row, column]
            if score <= held_scores[-1] or member in held:
                continue
            place = len(held) - 1
            while place and held_scores[place - 1] < score:
                held[place], held_scores[place] = held[place - 1], held_scores[place - 1]
                place -= 1
            held[place], held_scores[place] = member, score
