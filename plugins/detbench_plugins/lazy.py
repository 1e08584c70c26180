"""Import a framework only when a detector or runtime needs it, and override its settings.

Importing torch or OpenVINO takes seconds, which a command such as `detbench list` should not pay.
"""

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import detbench

INSTALL_HEADLESS_OPENCV = "pip install --force-reinstall --no-deps opencv-python-headless"


def lazy(target: str, *bound_arguments: Any) -> Callable[..., Any]:
    """Return a function that imports `target` and calls it, with `bound_arguments` first.

    `target` is `module:name`, where the module's path is relative to this package.
    """

    def call(*arguments: Any) -> Any:
        detbench.opt_out()  # of the frameworks' telemetry, which they set up as they are imported
        module_name, _, name = target.partition(":")
        try:
            module = importlib.import_module(f"{__package__}.{module_name}")
            return getattr(module, name)(*bound_arguments, *arguments)
        except ImportError as error:
            # OpenCV's usual build links to desktop libraries, which servers often lack.
            if library := re.match(r"lib(GL|glib|gthread|xcb)\S*(?=: cannot open)", str(error)):
                raise detbench.Unsupported(
                    f"OpenCV needs {library[0]}. Run: {INSTALL_HEADLESS_OPENCV}"
                ) from None
            raise

    return call


@contextmanager
def overridden(module: Any, name: str, value: Any) -> Iterator[None]:
    """Set a module's attribute inside a `with` block, and restore the original afterwards.

    This is for behaviour that a framework offers no argument to change.
    """
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
