"""Frameworks are imported only when a detector or runtime is used."""

import importlib
import re
from collections.abc import Callable
from typing import Any

import detbench

HEADLESS = "pip install --force-reinstall --no-deps opencv-python-headless"


def lazy(target: str, *first: Any) -> Callable[..., Any]:
    """Stand in for `module:function` of this package, with its first arguments."""

    def call(*rest: Any) -> Any:
        detbench.opt_out()
        module, _, function = target.partition(":")
        try:
            return getattr(importlib.import_module(f"{__package__}.{module}"), function)(
                *first, *rest
            )
        except ImportError as error:
            if lacking := re.match(r"lib(GL|glib|gthread|xcb)\S*(?=: cannot open)", str(error)):
                raise detbench.Unsupported(f"OpenCV needs {lacking[0]}. Run: {HEADLESS}") from None
            raise

    return call
