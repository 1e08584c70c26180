"""Match a detector's class names to a dataset's, and merge or select a dataset's classes.

A label is an index into `Dataset.class_names`, or `LEFT_OUT` for a class that is not scored. A
category is a name that stands for a label, and several categories may share a label. A class map
(`--map`) gives the name of each merged group and the names of its members.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from detbench.core.arrays import Ints
from detbench.core.dataset import LEFT_OUT, Category, Dataset
from detbench.core.errors import DetbenchError, some_of, suggestion

# COCO's 80 class names, indexed by category id (0 to 90). An unused id has an empty name.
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

# Pascal VOC's names for classes that COCO spells differently.
_VOC_SPELLINGS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def class_key(name: str) -> str:
    """Normalise a class name for comparison: drop case and separators, and use COCO's spelling."""
    key = re.sub(r"[\s_\-/]+", "", unicodedata.normalize("NFKC", name).casefold())
    return _VOC_SPELLINGS.get(key, key)


def match_classes(names: Sequence[str], dataset: Dataset) -> Ints:
    """Return the dataset's label for each name, or `LEFT_OUT` if the name is unknown or empty."""
    by_key = defaultdict(list)
    for category in dataset.categories:
        by_key[class_key(category.name)].append(category)
    labels_with_objects = dataset.labelled_classes()
    all_names = set(names)
    labels = [
        _choose_label(name, by_key[class_key(name)], labels_with_objects, all_names)
        if name
        else LEFT_OUT
        for name in names
    ]
    return np.array(labels, np.int32)


def _choose_label(
    name: str, candidates: list[Category], labels_with_objects: set[int], all_names: set[str]
) -> int:
    """Return the label for `name`, given the categories whose names have the same `class_key`.

    A category with objects is preferred, because an export may list an empty parent category
    beside the real class of the same name. After that, the exact spelling is preferred.
    """
    exact = [category for category in candidates if category.name == name]
    if exact:
        # If the detector has both "Cat" and "cat", neither may take the other's category.
        candidates = [c for c in candidates if c.name == name or c.name not in all_names]
    with_objects = [category for category in candidates if category.label in labels_with_objects]
    choices = with_objects or (exact or candidates)[:1]
    choices = [category for category in choices if category.name == name] or choices
    if len({category.label for category in choices}) > 1:
        options = " or ".join(f"{category.name!r} (id {category.id})" for category in choices)
        raise DetbenchError(
            f"The class name {name!r} could mean {options}, and each has objects. "
            f"Rename one, or merge them with --map '{name}={name}'."
        )
    return choices[0].label if choices else LEFT_OUT


def require_common_class(names: Sequence[str], dataset: Dataset, owner: str) -> Ints:
    """Return `match_classes(names, dataset)`. If none match, raise an error naming `owner`."""
    labels = match_classes(names, dataset)
    if len(labels) and (labels == LEFT_OUT).all():
        raise DetbenchError(
            f"No class in common: {owner} has {some_of([name for name in names if name])}, "
            f"while {dataset.name} has {some_of(dataset.class_names)}. "
            "Relate them with --map 'DATASET_CLASS=CLASS,CLASS'."
        )
    return labels


def unpredictable_classes_note(names: Sequence[str], labels: Ints, dataset: Dataset) -> str:
    """Return a note on the classes that have objects but that a detector cannot predict, or "".

    `names` are the detector's classes, and `labels` is what `match_classes` returned for them.
    """
    unmatched_names = [
        name for name, label in zip(names, labels, strict=True) if name and label == LEFT_OUT
    ]
    missing = np.setdiff1d(np.flatnonzero(dataset.objects_per_class()), labels)
    if not len(missing):
        return ""
    missing_names = [dataset.class_names[label] for label in missing]
    hints = [(name, suggestion(name, unmatched_names)) for name in missing_names[:6]]
    advice = "".join(f" For {name!r}:{hint.lower()}" for name, hint in hints if hint)
    missed = some_of(missing_names)
    return f"Cannot predict, and so scores 0 on: {missed}.{advice} See --map and --classes."


def parse_class_map(rules: Iterable[str]) -> dict[str, list[str]]:
    """Parse rules of the form `vehicle = car, bus, truck` into a class map."""
    class_map: dict[str, list[str]] = {}
    for rule in rules:
        group, _, members = (part.strip() for part in rule.partition("="))
        names = [name.strip() for name in members.split(",") if name.strip()]
        if not group or not names:
            raise DetbenchError(f"--map {rule!r}: write it as 'vehicle=car,bus,truck'")
        class_map.setdefault(group, []).extend(names)
    return class_map


def merge_classes(dataset: Dataset, class_map: ClassMap) -> Dataset:
    """Merge the members of each group into one class, at the position of the first member.

    Every member also becomes a category, so that predictions may still use the member's name.
    """
    members = [(name, group) for group in class_map for name in (group, *class_map[group])]
    group_of: dict[str, str] = {}
    for member, group in members:
        if (other := group_of.setdefault(class_key(member), group)) != group:
            raise DetbenchError(f"The class map puts {member!r} in {other!r} and in {group!r}")
    names: list[str] = []
    new_labels = []
    group_label: dict[str | None, int] = {}
    for name in dataset.class_names:
        its_group = group_of.get(class_key(name))
        if its_group is None or its_group not in group_label:
            group_label[its_group] = len(names)
            names.append(its_group or name)
        new_labels.append(group_label[its_group])
    for group in class_map:
        if group not in group_label:
            raise DetbenchError(
                f"The class map's {group!r} is no class of {dataset.name}, nor is any of its "
                f"members.{suggestion(group, dataset.class_names)}"
            )
    merged = _relabelled(dataset, names, np.array(new_labels, int))
    aliases = [Category(None, member, group_label[group]) for member, group in members]
    return replace(merged, categories=(*merged.categories, *aliases))


def merged_names(names: Sequence[str], class_map: ClassMap) -> list[str]:
    """Return a detector's class names, with each member of a group replaced by the group's name."""
    group_of = {
        class_key(member): group for group in class_map for member in (group, *class_map[group])
    }
    return [group_of.get(class_key(name), name) if name else "" for name in names]


def merged_labels(names: Sequence[str], class_map: ClassMap) -> Ints | None:
    """Map each of a detector's class indices to the first index that belongs to the same group.

    Return `None` if the class map merges none of the detector's classes with each other.
    """
    first: dict[str, int] = {}
    merged = [
        first.setdefault(name, label) if name in class_map else label
        for label, name in enumerate(merged_names(names, class_map) if class_map else ())
    ]
    return None if merged == list(range(len(merged))) else np.array(merged)


def narrow_classes(dataset: Dataset, wanted: Sequence[str]) -> Dataset:
    """Return the dataset with only the `wanted` classes, which keep the dataset's order."""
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
    """Return the dataset with the classes `names`. `lookup[old_label]` gives each new label."""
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
