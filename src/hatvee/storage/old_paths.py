"""An import hook that lets `pickle.load` find the names that version 1 wrote, wherever their code has gone since.

Each module below gets a `__getattr__`, which Python asks only for names that the module lacks. If the module itself is
gone, an empty one stands in for it. So no trace of the old names is needed anywhere else.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OLD_NAMES = {
    "hatvee.formats.graph": ["GraphFile", "Kept", "Notes", "Records"],
    "hatvee.groups.manifold": ["_rebuild"],
    "hatvee.groups.product": ["_product"],
    "hatvee.groups.rn": ["Rn"],
    "hatvee.groups.se2": ["SE2"],
    "hatvee.groups.se23": ["SE23"],
    "hatvee.groups.se3": ["SE3"],
    "hatvee.groups.sim3": ["Sim3"],
    "hatvee.groups.so2": ["SO2"],
    "hatvee.groups.so3": ["SO3"],
    "hatvee.groups.son": ["SE", "SO"],
    "hatvee.groups.sphere": ["Sphere"],
    "hatvee.motion.evaluation": ["Alignment", "PoseErrors"],
    "hatvee.motion.imu": ["ImuLog", "Preintegrated"],
    "hatvee.motion.spline": ["Segment", "Spline"],
    "hatvee.motion.trajectory": ["Trajectory"],
    "hatvee.posegraph.certificate": ["Certificate"],
    "hatvee.posegraph.files": ["Source"],
    "hatvee.posegraph.graph": ["PoseGraph"],
    "hatvee.posegraph.network": ["Measurements", "Network", "State"],
    "hatvee.posegraph.result": ["PoseGraphResult", "Setting"],
    "hatvee.solver.covariance": ["Posterior"],
    "hatvee.solver.minimize": ["Minimum"],
    "hatvee.solver.solution": ["Solution"],
    "hatvee.solver.space": ["Space"],
    "hatvee.solver.system": ["Point"],
    "hatvee.solver.terms": ["Term"],
    "hatvee.solver.variables": ["Kind", "Unknowns", "Variable"],
    "hatvee.uncertainty.gaussian": ["joined"],
    "hatvee.uncertainty.kalman": ["Innovation"],
}


def install() -> None:
    """Called once, before any of those modules is imported."""
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _OLD_NAMES:
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        found = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, found), None) or ModuleSpec(name, None)
        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Adds the `__getattr__`, and leaves all else to the module's own loader, if it has one."""

    def __init__(self, own: Any):
        self._own = own

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # an ordinary module

    def exec_module(self, module: ModuleType) -> None:
        def old_name(name: str) -> Any:
            if name not in _OLD_NAMES[module.__name__]:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return importlib.import_module("hatvee.storage.version1").stand_in(name)

        if self._own is not None:
            module.__loader__ = self._own
            self._own.exec_module(module)
        vars(module)["__getattr__"] = old_name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)
