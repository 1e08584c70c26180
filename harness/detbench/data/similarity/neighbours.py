"""Find each image's nearest neighbours, under flips and quarter turns, in near-linear time.

`spectra` are the (images, 12, 12) descriptors of length 1 that `views` computes.
"""

from collections.abc import Iterator

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.data.similarity.views import FREQUENCY_COUNT, TURN_COUNT, turned

BUCKET_IMAGES = 512  # Set by judgement: all pairs within a bucket are compared.
TREE_COUNT = 5  # Set by judgement: each tree is another chance for two copies to share a bucket.


def _buckets(spectra: Floats) -> Iterator[Ints]:
    """Yield overlapping sets of similar images: the leaves of random projection trees."""
    magnitudes = np.sqrt(np.abs(spectra))  # a flip changes only signs
    keys = (magnitudes + magnitudes.swapaxes(1, 2)).reshape(-1, FREQUENCY_COUNT**2)
    random = np.random.default_rng(0)
    pending = [np.arange(len(keys))] * (TREE_COUNT if len(keys) > BUCKET_IMAGES else 1)
    while pending:
        members = pending.pop()
        if len(members) <= BUCKET_IMAGES:
            yield members
        else:
            direction = np.subtract(*keys[random.choice(members, 2, replace=False)])
            pending += np.array_split(members[np.argsort(keys[members] @ direction)], 2)


def _correlations(first: Floats, second: Floats) -> Floats:
    """Return the (first, second) matrix of correlations, each under the turn that fits best."""
    columns = second.reshape(len(second), -1).T
    best = np.full((len(first), len(second)), -np.inf, first.dtype)
    for turn in range(TURN_COUNT):
        np.maximum(best, turned(first, turn).reshape(len(first), -1) @ columns, out=best)
    return best


def _precise(spectra: Floats) -> Floats:
    """Scale spectra to length 1 again, in float64."""
    unit: Floats = spectra / np.linalg.norm(spectra.astype(float), axis=(1, 2), keepdims=True)
    return unit


def nearest_pairs(spectra: Floats, query_count: int, count: int) -> Ints:
    """Pair each of the first `query_count` rows with `count` of the other rows, nearest first.

    The result has the shape (2, pairs), and is sorted by its first row.
    """
    found = [np.zeros((3, 0))]
    for members in _buckets(spectra):
        asking = members[members < query_count]
        others = members[members >= query_count]
        if len(asking) and len(others):
            # Look-alikes can differ by less than float32 resolves in a correlation.
            gaps = 1 - _correlations(_precise(spectra[asking]), _precise(spectra[others]))
            best = np.argsort(gaps)[:, :count]
            rows = np.indices(best.shape)[0]
            found.append(np.reshape([asking[rows], others[best], gaps[rows, best]], (3, -1)))
    table = np.hstack(found)
    table = table[:, np.unique(table[0] * len(spectra) + table[1], return_index=True)[1]]
    pairs = table[:2, np.lexsort((table[2], table[0]))].astype(np.int64)
    return pairs[:, np.arange(pairs.shape[1]) - np.searchsorted(pairs[0], pairs[0]) < count]


def spanning_pairs(spectra: Floats) -> Ints:
    """Return (2, pairs) images, among which are the edges of the minimum spanning tree."""
    edges = [
        [members[1:], members[_parents(_correlations(spectra[members], spectra[members]))[1:]]]
        for members in _buckets(spectra)
    ]
    return np.unique(np.sort(np.hstack(edges), axis=0), axis=1)


@kernel
def _parents(closeness: Floats) -> Ints:
    """Return each row's parent in the maximum spanning tree, by Prim's algorithm from row 0.

    SciPy's version needs a sparse graph, and sorts all its edges.
    """
    parents = np.zeros(len(closeness), np.int64)
    best = closeness[0].copy()
    best[0] = -np.inf  # marks the rows that are in the tree
    for _ in range(len(best) - 1):
        added = best.argmax()
        best[added] = -np.inf
        for row in range(len(best)):
            if -np.inf < best[row] < closeness[added, row]:
                best[row] = closeness[added, row]
                parents[row] = added
    return parents
