"""Find the splits that lie beside the one that is scored."""

import os
from collections.abc import Iterator
from pathlib import Path

from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.datasets.loading import BUILT_IN, Source
from detbench.datasets.splits import split_kind

PROBED = 5


def splits_learnt_from(source: Source, scored: Dataset) -> list[Dataset]:
    """The training split and, for a test split, the validation split, where they are at hand."""
    kinds = {"train": [], "trainval": [], "test": ["train", "val"]}
    wanted = kinds.get(split_kind(scored.split), ["train"])
    return [found for kind in wanted if (found := other_split(source, scored, kind))]


def other_split(source: Source, scored: Dataset, kind: str) -> Dataset | None:
    """The split of this kind, if its labels and images can be found.

    One that is only the scored split under another name, as in a config that was written for
    evaluation alone, is none.
    """
    if source.place in BUILT_IN:
        return None
    for place in _places(Path(source.place).expanduser().absolute(), scored):
        for images in (None, scored.image_root):
            try:
                found = source._replace(place=place).load(split=kind, images=images)
            except DetbenchError:
                continue
            paths = found.paths()
            if split_kind(found.split) == kind and any(map(os.path.isfile, paths[:PROBED])):
                is_alias = set(paths).issuperset(scored.paths()) and images is not None
                return None if is_alias or set(paths) == set(scored.paths()) else found
    return None


def _places(source: Path, scored: Dataset) -> Iterator[Path]:
    """The source, and for one split's own file or folder, the folders that hold all of them."""
    yield source
    if source.suffix.lower() in (".yaml", ".yml") or not scored.split:
        return
    folder = source if source.is_dir() else source.parent
    if source.is_file():
        yield folder
    if split_kind(folder.name) == split_kind(scored.split):
        yield folder.parent
    elif source.suffix.lower() == ".txt":
        yield from (up.parent for up in source.parents if up.name.lower() == "imagesets")
