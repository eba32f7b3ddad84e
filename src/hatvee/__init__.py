"""Lie theory for state estimation: write a formula once, compile it, differentiate it, minimise it."""

import importlib as _importlib

import lazy_loader

from hatvee.imports import after_import as _after_import
from hatvee.storage import old_paths as _old_paths

__version__ = "0.2.0.dev0"

# The public names are listed in __init__.pyi. Each layer is imported when one of its names is first used.
_public, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """`nn` is not among those names, or `from hatvee import *` would import PyTorch."""
    return _importlib.import_module("hatvee.nn") if name == "nn" else _public(name)


_old_paths.install()
_after_import("torch", lambda: _importlib.import_module("hatvee.nn"))  # so that its loaders know elements
