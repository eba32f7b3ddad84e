"""Reads the pickles of version 1, which name the classes of their day and hold each object's attributes.

`old_paths` makes the old names resolve. An inner object arrives as a stand-in, or as the class that has that name
today, and is only a holder of the old attributes. The public object around it then calls `upgrade`, which turns
them into the fields of version 2. So this file depends on no other code's layout, and need never change.
"""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np

from hatvee.storage import Fields, load, public_name

# What the old names stand for


class _Attributes:
    """Stands in for any class that was stored by its attributes."""


def _element(group: Any, params: Any) -> Any:
    """A group that a function had made was stored as that function and its arguments."""
    if isinstance(group, tuple):
        function, arguments = group
        group = function(*arguments)
    return load("Manifold", 2, {"manifold": group, "params": params})


def _product(*parts: tuple[str, type]) -> Any:
    return public_name("Product")(**dict(parts))


def _gaussian(mean: Any, cov: Any, side: str) -> Any:
    return load("Gaussian", 2, {"mean": mean, "cov": cov, "side": side})


_FUNCTIONS = {"_rebuild": _element, "_product": _product, "joined": _gaussian}
_CLASSES = ["GraphFile", "Kept", "Network", "Notes", "Posterior", "Records", "Source", "Space", "Unknowns"]
_TUPLES = {
    "Kind": ["manifold", "plain"],
    "Measurements": ["kind", "ids", "value", "offset", "information", "positions", "trusted"],
    "Point": ["values", "cost", "squares", "weights"],
    "Setting": ["network", "source", "start", "cost"],
    "State": ["poses", "points"],
}


def stand_in(name: str) -> Any:
    """What to use for a name that is no longer where version 1 had it."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if name in _TUPLES:
        return namedtuple(name, _TUPLES[name])
    return _Attributes if name in _CLASSES else public_name(name)


def upgrade(instance: object, state: Any) -> None:
    """The `__setstate__` of each public class that version 1 stored by its attributes."""
    old = state[1] if isinstance(state, tuple) else state  # a class with slots stored a pair
    kind = next(cls.__name__ for cls in type(instance).__mro__ if cls.__name__ in _FIELDS)
    vars(instance).update(vars(load(kind, 2, _FIELDS[kind](old))))


# Solutions and their handles


def _declaration(unknowns: object) -> Any:
    old = vars(unknowns)
    manifold, plain = old["kind"]
    fields = {"name": old["name"], "manifold": manifold, "plain": plain, "shape": old["shape"], "key": old["key"]}
    return load("Variable.declaration", 2, fields)


def _variable(old: Fields) -> Fields:
    return {"declarations": [_declaration(old["unknowns"])], "positions": old["positions"], "sources": None}


def _solution(old: Fields) -> Fields:
    space = vars(old["_space"])
    posterior = vars(old["_posterior"])
    values, _, _, weights = old["_point"]

    manifolds = []
    for manifold, (moving, coordinates) in space["_moving"].items():
        fixed = np.ones((len(values[manifold]), manifold.dof), bool)
        fixed[moving] = space["fixed"][coordinates].reshape(-1, manifold.dof)
        manifolds.append({"manifold": manifold, "params": values[manifold], "fixed": fixed})

    groups: list[Fields] = [
        {
            "terms": [],
            "residuals": residuals,
            "whitened": whitened,
            "jacobians": posterior["linearized"][k][1],
            "weights": weights[k],
            "blocks": posterior["_cliques"][k],
            "widths": posterior["_widths"][k],
        }
        for k, (residuals, whitened) in enumerate(old["_residuals"])
    ]
    for term, (k, _) in old["_terms"].items():  # they come in the order of their rows
        groups[k]["terms"].append(term)

    return _picked(old, "cost", "converged", "reason", "history") | {
        "declarations": [_declaration(unknowns) for unknowns in space["unknowns"].values()],
        "manifolds": manifolds,
        "groups": groups,
    }


# Pose graphs and their results


def _graph(old: Fields) -> Fields:
    return _picked(old, "group", "objective") | {
        "ids": old["_ids"]["pose"],
        "landmark_ids": old["_ids"]["landmark"],
        "fixed_ids": old["_fixed"],
        "values": [(role, ids, rows) for role, batches in old["_values"].items() for ids, rows in batches],
        "file": _file(old["_file"]),
        "added": [_measurements(batch) for batch in old["_added"]],
        "losses": [],
    }


def _result(old: Fields) -> Fields:
    setting_network, setting_source, start, initial_cost = old["_setting"]
    network = vars(setting_network)
    source = vars(setting_source)
    outcome = _picked(old, "cost", "history", "converged", "reason", "outliers", "certificate", "notes")
    return (
        outcome
        | _picked(network, "group", "objective", "ids", "fixed")
        | {
            "landmark_ids": network["point_ids"],
            "given_ids": source["given"],
            "file": _file(source["file"]),
            "added": [_measurements(batch) for batch in source["added"]],
            "losses": [],
            "start": tuple(start),
            "initial_cost": initial_cost,
            "end": tuple(old["_state"]),
        }
    )


def _measurements(batch: tuple[Any, ...]) -> Fields:
    return dict(zip(_TUPLES["Measurements"], batch, strict=False)) | {"loss": None}


def _file(file: object) -> Fields | None:
    if file is None:
        return None
    old = vars(file)
    kept = vars(old["kept"])
    return {
        "edges": [_records(records) for records in old["edges"]],
        "vertices": [_records(records) for records in old["vertices"]],
        "parameters": _records(old["parameters"]),
        "first_lines": kept["first"],
        "attached_lines": kept["attached"],
        "last_lines": kept["last"],
        "notes": vars(old["notes"]),
    }


def _records(records: object) -> Fields:
    old = vars(records)
    numbers = _picked(old, "tag", "ids", "values", "information", "positions")
    return numbers | {"dialect": "g2o", "from_radians": False, "text": old["source"]}


def _picked(old: Fields, *names: str) -> Fields:
    return {name: old[name] for name in names}


_FIELDS: dict[str, Callable[[Fields], Fields]] = {
    "Term": dict,
    "Variable": _variable,
    "Solution": _solution,
    "PoseGraph": _graph,
    "PoseGraphResult": _result,
}
