"""Manifolds and groups: the interface, what it derives, and one file for each group."""

import lazy_loader

# The names are listed in __init__.pyi. Each group is imported when first used, which shortens the command's start.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
