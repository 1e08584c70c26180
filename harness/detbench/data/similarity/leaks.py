"""Find leaks: scored images that have a copy in a split that a model may have learnt from."""

from collections.abc import Callable, Container
from typing import NamedTuple

from detbench.core.dataset import Dataset
from detbench.data.loading import Source, splits_seen_in_training
from detbench.data.similarity.copies import find_copies

SLOW_SPLIT_IMAGES = 5000  # measured: so many take seconds to read the first time, so that is logged


class Leak(NamedTuple):
    """The split and the path of a scored image's copy."""

    split: str
    path: str


def find_leaks(
    source: Source,
    scored: Dataset,
    log: Callable[[str], None],
    whole: Dataset | None = None,
) -> dict[int, Leak]:
    """Return the leak of each scored image that has one, by the image's position.

    If the scored images are a sample, `whole` is the split that they were taken from.
    """
    leaks: dict[int, Leak] = {}
    for other in reversed(splits_seen_in_training(source, whole or scored)):
        if len(other) >= SLOW_SPLIT_IMAGES:
            log(f"Looking for scored images among the {len(other):,} of {other.split}.")
        copies = find_copies(scored, other).items()
        leaks |= {image: Leak(other.split, str(other.path_of(copy))) for image, copy in copies}
    return dict(sorted(leaks.items()))


def without(dataset: Dataset, images: Container[int]) -> Dataset:
    """Return a dataset without the images at these positions."""
    return dataset.select([image for image in range(len(dataset)) if image not in images])
