"""detbench: choose an object detector for your own data and hardware.

`__init__.pyi` lists the public names. Each is imported on first use, so that
`import detbench` is quick.
"""

import lazy_loader

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name):
    """Import a public name, and keep it so that later uses skip this function."""
    globals()[name] = _import_name(name)
    return globals()[name]
