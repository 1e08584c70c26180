"""Frameworks are imported only when a detector or runtime is used."""

import importlib
from collections.abc import Callable
from typing import Any

import detbench


def lazy(target: str, *first: Any) -> Callable[..., Any]:
    """Stand in for `module:function` of this package, with its first arguments."""

    def call(*rest: Any) -> Any:
        detbench.opt_out()
        module, _, function = target.partition(":")
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*first, *rest)

    return call
