"""COCO's 80 classes, in the 91 numbered slots that its annotation files use."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.dataset import LEFT_OUT, Category, Dataset
from detbench.core.errors import DetbenchError, some_of, suggestion

COCO_SLOTS = tuple(
    (
        ",person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,"
        "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,"
        "backpack,umbrella,,,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,"
        "baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,,wine glass,cup,"
        "fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,"
        "cake,chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,"
        "cell phone,microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,teddy bear,"
        "hair drier,toothbrush"
    ).split(",")
)
COCO_CLASSES = tuple(name for name in COCO_SLOTS if name)


ClassMap = Mapping[str, Sequence[str]]

_VOC_SPELLINGS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def class_key(name: str) -> str:
    """A name without its case and separators, in COCO's spelling."""
    key = re.sub(r"[\s_\-/]+", "", unicodedata.normalize("NFKC", name).casefold())
    return _VOC_SPELLINGS.get(key, key)


def match_classes(names: Sequence[str], dataset: Dataset) -> Ints:
    """The dataset's label for each name, or `LEFT_OUT`. An empty name is an unused slot."""
    by_key = defaultdict(list)
    for category in dataset.categories:
        by_key[class_key(category.name)].append(category)
    labelled, given = dataset.labelled_classes(), set(names)
    labels = [
        _best(name, by_key[class_key(name)], labelled, given) if name else LEFT_OUT
        for name in names
    ]
    return np.array(labels, np.int32)


def _best(name: str, alike: list[Category], labelled: set[int], given: set[str]) -> int:
    """Choose among categories of like names: one with objects first, then the exact spelling.

    An export may list an empty parent category beside the real class of the same name.
    """
    exact = [category for category in alike if category.name == name]
    if exact:  # another of the names may claim its own spelling
        alike = [c for c in alike if c.name == name or c.name not in given]
    choices = [category for category in alike if category.label in labelled] or (exact or alike)[:1]
    choices = [category for category in choices if category.name == name] or choices
    if len({category.label for category in choices}) > 1:
        which = " or ".join(f"{category.name!r} (id {category.id})" for category in choices)
        raise DetbenchError(
            f"The class name {name!r} could mean {which}, and each has objects. "
            f"Rename one, or merge them with --map '{name}={name}'."
        )
    return choices[0].label if choices else LEFT_OUT


def require_common_class(names: Sequence[str], dataset: Dataset, owner: str) -> Ints:
    """`match_classes`, but no class in common is an error."""
    labels = match_classes(names, dataset)
    if len(labels) and (labels == LEFT_OUT).all():
        raise DetbenchError(
            f"No class in common: {owner} has {some_of([name for name in names if name])}, "
            f"while {dataset.name} has {some_of(dataset.class_names)}. "
            "Relate them with --map 'DATASET_CLASS=CLASS,CLASS'."
        )
    return labels


def unpredictable_note(names: Sequence[str], labels: Ints, dataset: Dataset) -> str:
    """List the classes with objects that none of `names` stands for."""
    spare = [name for name, label in zip(names, labels, strict=True) if name and label == LEFT_OUT]
    missing = np.setdiff1d(np.flatnonzero(dataset.objects_per_class()), labels)
    if not len(missing):
        return ""
    absent = [dataset.class_names[label] for label in missing]
    hints = [(name, suggestion(name, spare)) for name in absent[:6]]
    advice = "".join(f" For {name!r}:{hint.lower()}" for name, hint in hints if hint)
    return (
        f"Cannot predict, and so scores 0 on: {some_of(absent)}.{advice} See --map and --classes."
    )


def parse_class_map(rules: Iterable[str]) -> dict[str, list[str]]:
    """Read rules of the form `vehicle = car, bus, truck`."""
    class_map: dict[str, list[str]] = {}
    for rule in rules:
        group, _, members = (part.strip() for part in rule.partition("="))
        names = [name.strip() for name in members.split(",") if name.strip()]
        if not group or not names:
            raise DetbenchError(f"--map {rule!r}: write it as 'vehicle=car,bus,truck'")
        class_map.setdefault(group, []).extend(names)
    return class_map


def merge_classes(dataset: Dataset, class_map: ClassMap) -> Dataset:
    """Let each group stand for its members, in the labels and in whatever is predicted."""
    group_of: dict[str, str] = {}
    for group, members in class_map.items():
        for member in (group, *members):
            if (other := group_of.setdefault(class_key(member), group)) != group:
                raise DetbenchError(f"The class map puts {member!r} in {other!r} and in {group!r}")
    names: list[str] = []
    lookup, group_label = [], {}
    for name in dataset.class_names:
        home = group_of.get(class_key(name))
        if home not in group_label:
            if home is not None:
                group_label[home] = len(names)
            names.append(home or name)
        lookup.append(len(names) - 1 if home is None else group_label[home])
    for group in class_map:
        if group not in group_label:
            raise DetbenchError(
                f"The class map's {group!r} is no class of {dataset.name}, nor is any of its "
                f"members.{suggestion(group, dataset.class_names)}"
            )
    merged = _relabelled(dataset, names, np.array(lookup, int))
    aliases = [
        Category(None, name, group_label[group])
        for group, members in class_map.items()
        for name in (group, *members)
    ]
    return replace(merged, categories=(*merged.categories, *aliases))


def merged_names(names: Sequence[str], class_map: ClassMap) -> list[str]:
    """A detector's class names, with each member of a group named as the group."""
    group_of = {
        class_key(member): group for group in class_map for member in (group, *class_map[group])
    }
    return [group_of.get(class_key(name), name) if name else "" for name in names]


def merged_labels(names: Sequence[str], class_map: ClassMap) -> Ints | None:
    """For each of a detector's labels, the first label of its group. `None` if none share one."""
    first: dict[str, int] = {}
    merged = [
        first.setdefault(name, label) if name in class_map else label
        for label, name in enumerate(merged_names(names, class_map) if class_map else ())
    ]
    return None if merged == list(range(len(merged))) else np.array(merged)


def narrow_classes(dataset: Dataset, wanted: Sequence[str]) -> Dataset:
    """Score these classes only."""
    labels = match_classes(wanted, dataset)
    for name, label in zip(wanted, labels, strict=True):
        if label == LEFT_OUT:
            hint = (
                suggestion(name, dataset.class_names) or f" It has {some_of(dataset.class_names)}."
            )
            raise DetbenchError(f"{dataset.name} has no class {name!r}.{hint}")
    kept = np.unique(labels)
    lookup = np.full(len(dataset.class_names), LEFT_OUT)
    lookup[kept] = np.arange(len(kept))
    return _relabelled(dataset, [dataset.class_names[label] for label in kept], lookup)


def _relabelled(dataset: Dataset, names: Sequence[str], lookup: Ints) -> Dataset:
    categories = [
        category._replace(label=int(lookup[category.label]))
        for category in dataset.categories
        if category.label != LEFT_OUT
    ]
    return replace(
        dataset,
        class_names=tuple(names),
        categories=tuple(categories),
        objects=dataset.objects.renumbered(labels=lookup),
    )
