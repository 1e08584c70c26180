"""Take arguments in the forms that flags and Python both offer."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from detbench.core.errors import DetbenchError

if TYPE_CHECKING:
    from detbench.models.setting import Axis

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])
PathLike: TypeAlias = str | os.PathLike[str]
Texts: TypeAlias = PathLike | Iterable[PathLike] | None
"""One value, several, or one text with commas between them."""
Numbers: TypeAlias = float | str | Iterable[float | str] | None
ClassRules: TypeAlias = Mapping[str, Sequence[str] | str] | str | Iterable[str] | None


def several(given: Any) -> list[Any]:
    """One value or several, as a list."""
    if given is None:
        return []
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def texts(given: Texts) -> list[str]:
    """The distinct values of an argument. Commas split a lone text, but not a list's items."""
    items = given.split(",") if isinstance(given, str) else several(given)
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise DetbenchError(f"Expected a name or a path, not {item!r}")
    return list(dict.fromkeys(filter(None, (os.fspath(item).strip() for item in items))))


def paths(given: Texts) -> list[str]:
    return [os.fspath(path) for path in several(given)]


def numbers(given: Numbers, kind: Callable[[str], Value], flag: str) -> list[Value]:
    items = texts(given) if isinstance(given, str) else [str(item) for item in several(given)]
    try:
        return list(dict.fromkeys(kind(item) for item in items))
    except ValueError:
        raise DetbenchError(f"--{flag} takes numbers with commas between, not {items}") from None


def documenting_axes(axes: Iterable[Axis]) -> Callable[[Function], Function]:
    """List the axes in a function's docstring, below its entry for `**axes`."""

    def document(function: Function) -> Function:
        entries = "".join(f"\n            {axis.flag}: {axis.help}" for axis in axes)
        function.__doc__ = re.sub(
            r"\*\*axes:.*", lambda line: line[0] + entries, function.__doc__ or ""
        )
        return function

    return document


def class_map(rules: ClassRules) -> dict[str, list[str]]:
    """Read `{"vehicle": ["car", "bus"]}`, or rules such as `vehicle=car,bus`."""
    from detbench.data.classes import parse_class_map

    if isinstance(rules, Mapping):
        return {group: texts(members) for group, members in rules.items()}
    return parse_class_map(several(rules))
