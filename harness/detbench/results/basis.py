"""One footing for verdicts on rows of different runs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detbench.core.dataset import Dataset
from detbench.results.row import Row


def on_one_basis(rows: Sequence[Row]) -> list[Row]:
    """The same rows, all judged on the images and groups of the run that knew most about them.

    Runs on the same data can differ in that: one may be older, or have had no training split at
    hand. The rows must have the same data.
    """
    bases = list({id(row.basis): row.basis for row in rows}.values())
    if all(_are_same(bases[0], other) for other in bases[1:]):
        return list(rows)
    strictest = min(bases, key=lambda basis: (len(basis), _group_count(basis)))
    return [replace(row, shared_basis=strictest) for row in rows]


def _group_count(basis: Dataset) -> float:
    return basis.grouping.size if basis.grouping else np.inf


def _are_same(basis: Dataset, other: Dataset) -> bool:
    if basis.grouping is None or other.grouping is None:
        return False
    same_groups = np.array_equal(basis.grouping.groups, other.grouping.groups)
    return same_groups and list(basis.image_ids) == list(other.image_ids)
