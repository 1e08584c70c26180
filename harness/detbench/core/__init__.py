"""Types and geometry that every other layer shares."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["boxes", "grid"])
