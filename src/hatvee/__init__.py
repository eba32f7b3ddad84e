"""Lie theory for state estimation: write a formula once, compile it, differentiate it, minimise it."""

import lazy_loader

from hatvee.storage import old_paths as _old_paths

__version__ = "0.2.0.dev0"

# The public names are listed in __init__.pyi. Each layer is imported when one of its names is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_old_paths.install()
