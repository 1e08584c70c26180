"""Recognise split names such as `train` and `val2017`, and choose which split to read."""

import re
from collections.abc import Sequence
from pathlib import Path

from detbench.core.errors import DetbenchError

_SYNONYMS = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}
_SPLIT = re.compile(r"(?<![a-z])(trainval|train(ing)?|val(id(ation)?)?|test(ing)?)\d*(?![a-z])")


class NoSuchSplit(DetbenchError):
    """The dataset lacks the split that was asked for."""


def split_kind(name: str) -> str:
    """Return the standard form of a split's name: "val" for `val`, `valid`, `val2017` and so on."""
    bare = re.sub(r"\d+$", "", name.lower())
    return _SYNONYMS.get(bare, bare)


def split_of(path: Path) -> str:
    """Return the split that appears in a path's name, or else in its parent's name, or else ""."""
    for name in (path.stem, path.absolute().parent.name):
        if found := _SPLIT.search(name.lower()):
            return found[0]
    return ""


def only_split(path: Path, wanted: str | None) -> str:
    """Return the split of labels that hold only one. Raise an error if another one is `wanted`."""
    split = split_of(path)
    if wanted and split_kind(wanted) != split_kind(split) and wanted != path.stem:
        holds = f"the split {split!r}" if split else "no named split"
        raise NoSuchSplit(f"{path}: holds {holds}. For {wanted!r}, give the folder of all splits.")
    return split


def choose_split(wanted: str | None, offered: Sequence[str], source: Path) -> str:
    """Return the offered split that is `wanted`, matching exactly or else by `split_kind`.

    If none is wanted, prefer a validation split, then a test split, then the only one offered.
    """
    if wanted in offered:
        return str(wanted)
    for kind in [split_kind(wanted)] if wanted else ["val", "test"]:
        matches = [name for name in offered if split_kind(name) == kind]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise DetbenchError(f"{source}: choose {' or '.join(matches)} with --split")
    if not wanted and len(offered) == 1:
        return offered[0]
    problem = f"no split {wanted!r}" if wanted else "no val or test split"
    choices = f"Choose from {', '.join(offered)} with --split." if offered else "It names none."
    raise NoSuchSplit(f"{source}: {problem}. {choices}")
