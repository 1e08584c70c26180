"""detbench: choose an object detector for your own data and hardware.

`__init__.pyi` lists the public names. Each is imported on first use, to start quickly.
"""

import lazy_loader

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name):
    globals()[name] = _import_name(name)
    return globals()[name]
