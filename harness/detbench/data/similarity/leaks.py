"""Scored images that a model may have learnt from."""

from collections.abc import Callable, Container
from typing import NamedTuple

from detbench.core.dataset import Dataset
from detbench.data.loading import Source, splits_learnt_from
from detbench.data.similarity.copies import find_copies

WORTH_SAYING = 5000  # images, which take some seconds to read the first time


class Leak(NamedTuple):
    """Where a scored image also is."""

    split: str
    path: str


def find_leaks(
    source: Source,
    scored: Dataset,
    log: Callable[[str], None],
    whole: Dataset | None = None,
) -> dict[int, Leak]:
    """By position: the scored images that have a copy in a split that training uses.

    `whole` is the split that they are a sample of, if they are.
    """
    leaks: dict[int, Leak] = {}
    for other in reversed(splits_learnt_from(source, whole or scored)):
        if len(other) >= WORTH_SAYING:
            log(f"Looking for scored images among the {len(other):,} of {other.split}.")
        copies = find_copies(scored, other).items()
        leaks |= {image: Leak(other.split, str(other.path_of(copy))) for image, copy in copies}
    return dict(sorted(leaks.items()))


def without(dataset: Dataset, images: Container[int]) -> Dataset:
    """The dataset less the images at the positions in this collection."""
    return dataset.select([image for image in range(len(dataset)) if image not in images])
