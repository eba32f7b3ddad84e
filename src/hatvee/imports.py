"""Acting on the import of a module that is too slow to import unasked."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> None:
    """Do the action once the module has been imported, or now if it has been."""
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """An import finder for one module. It leaves the finding and the loading to Python's own, and then retires."""

    def __init__(self, name: str, action: Callable[[], object]):
        self.name = name
        self.action = action
        self.waiting = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or not self.waiting:
            return None
        self.waiting = False
        spec = importlib.util.find_spec(name)
        self.waiting = True
        if spec is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                if module.__name__ == self.name:  # a loader may serve other modules too
                    self.waiting = False
                    self.action()

            loader.exec_module = load_and_act
        return spec
