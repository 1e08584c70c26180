"""Convert the arguments of the public functions, which accept several forms, into one form.

An argument that takes several values accepts one value, a list, or a string with commas.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from detbench.core.errors import DetbenchError
from detbench.data.classes import parse_class_map

if TYPE_CHECKING:
    from detbench.models.setting import Axis

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])
PathLike: TypeAlias = str | os.PathLike[str]
Texts: TypeAlias = PathLike | Iterable[PathLike] | None
"""One name or path, several of them, or one string with commas between them."""
Numbers: TypeAlias = float | str | Iterable[float | str] | None
BudgetTerms: TypeAlias = str | Iterable[str] | None
ClassRules: TypeAlias = Mapping[str, Sequence[str] | str] | str | Iterable[str] | None


def as_list(argument: Any) -> list[Any]:
    """Return one value or several as a list. `None` gives an empty list."""
    if argument is None:
        return []
    is_single = isinstance(argument, str | os.PathLike) or not isinstance(argument, Iterable)
    return [argument] if is_single else list(argument)


def texts(argument: Texts) -> list[str]:
    """Return an argument's distinct, non-empty values in order, without surrounding spaces.

    A single string is split at commas. The items of a list are not, so they may contain commas.
    """
    items = argument.split(",") if isinstance(argument, str) else as_list(argument)
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise DetbenchError(f"Expected a name or a path, not {item!r}")
    stripped = (os.fspath(item).strip() for item in items)
    return list(dict.fromkeys(filter(None, stripped)))


def paths(argument: Texts) -> list[str]:
    """Return one path or several as strings. Commas do not split a path."""
    return [os.fspath(path) for path in as_list(argument)]


def numbers(argument: Numbers, kind: Callable[[str], Value], flag: str) -> list[Value]:
    """Return an argument's distinct values as `kind`, int or float. An error names `flag`."""
    items = texts(argument) if isinstance(argument, str) else list(map(str, as_list(argument)))
    try:
        return list(dict.fromkeys(map(kind, items)))
    except ValueError:
        raise DetbenchError(f"--{flag} takes numbers with commas between, not {items}") from None


def class_groups(rules: ClassRules) -> dict[str, list[str]]:
    """Return each group's classes, from `{"vehicle": ["car", "bus"]}` or `vehicle=car,bus`."""
    if isinstance(rules, Mapping):
        return {group: texts(members) for group, members in rules.items()}
    return parse_class_map(as_list(rules))


def documenting_axes(axes: Iterable[Axis]) -> Callable[[Function], Function]:
    """Return a decorator that lists the axes in a docstring, below its entry for `**axes`.

    An axis is a setting along which a run's rows can vary, such as `runtime` or `size`.
    """

    def document(function: Function) -> Function:
        entries = "".join(f"\n            {axis.flag}: {axis.help}" for axis in axes)
        function.__doc__ = re.sub(
            r"\*\*axes:.*", lambda line: line[0] + entries, function.__doc__ or ""
        )
        return function

    return document
