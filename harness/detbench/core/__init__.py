"""Data types, box geometry, and file and machine helpers that every other package uses."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["boxes", "grid"])
