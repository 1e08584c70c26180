"""Which split to read."""

import re
from collections.abc import Sequence
from pathlib import Path

from detbench.core.errors import DetbenchError

_SYNONYMS = {"valid": "val", "validation": "val", "training": "train"}


class NoSuchSplit(DetbenchError):
    """The dataset lacks the split that was asked for."""


def split_kind(name: str) -> str:
    """`val` for val, valid, val2017 and so on."""
    bare = re.sub(r"\d+$", "", name.lower())
    return _SYNONYMS.get(bare, bare)


def choose_split(wanted: str | None, offered: Sequence[str], source: Path) -> str:
    """The split asked for; by default `val`, else `test`, else the only one."""
    if wanted in offered:
        return str(wanted)
    for kind in [split_kind(wanted)] if wanted else ["val", "test"]:
        alike = [name for name in offered if split_kind(name) == kind]
        if len(alike) == 1:
            return alike[0]
        if alike:
            raise DetbenchError(f"{source}: choose {' or '.join(alike)} with --split")
    if not wanted and len(offered) == 1:
        return offered[0]
    problem = f"no split {wanted!r}" if wanted else "no val or test split"
    choices = f"Choose from {', '.join(offered)} with --split." if offered else "It names none."
    raise NoSuchSplit(f"{source}: {problem}. {choices}")
