"""Elements that are plain attributes of a module, as entries of its `state_dict`.

PyTorch saves parameters and buffers only, and skips all else without a word. It has no hook for other types, so the
two methods in which a module saves and loads its own entries are wrapped. A module without elements sees no change.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from hatvee.groups import Manifold
from hatvee.runtime import libraries

_DEEPEST = 4  # lists, tuples and dicts within each other. It bounds the search of one that contains itself.
_CONTAINERS = (list, tuple, dict)
_PYTORCHS_OWN = frozenset(vars(torch.nn.Module()))

Change = Callable[[str, Manifold], Manifold]  # gets an element with its key, and gives the one to put in its place


def install() -> None:
    module = torch.nn.Module
    module._save_to_state_dict = _saving_elements(module._save_to_state_dict)
    module._load_from_state_dict = _loading_elements(module._load_from_state_dict)


def _saving_elements(save: Callable[..., None]) -> Callable[..., None]:
    @wraps(save)
    def save_all(module: torch.nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        def store(key: str, X: Manifold) -> Manifold:
            params = libraries.to_tensor(X.params)
            destination[key] = params if keep_vars else params.detach()
            return X

        save(module, destination, prefix, keep_vars)
        _change_attributes(module, prefix, store)

    return save_all


def _loading_elements(load: Callable[..., None]) -> Callable[..., None]:
    @wraps(load)
    def load_all(
        module: torch.nn.Module,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        def restore(key: str, X: Manifold) -> Manifold:
            if key not in state_dict:
                if strict:
                    missing_keys.append(key)
                return X
            if key in unexpected_keys:  # as PyTorch has just called it
                unexpected_keys.remove(key)
            saved = state_dict[key]
            if not isinstance(saved, torch.Tensor) or saved.shape != X.params.shape:
                found = f"shape {tuple(saved.shape)}" if isinstance(saved, torch.Tensor) else type(saved).__name__
                error_msgs.append(f"{key} has {found}; it must be {type(X)} params of shape {tuple(X.params.shape)}")
                return X
            return _with_numbers(X, saved)

        load(module, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        _change_attributes(module, prefix, restore)

    return load_all


def _with_numbers(X: Manifold, saved: torch.Tensor) -> Manifold:
    """An element like X in its kind of array, dtype and device, with a copy of the saved `params`."""
    like = libraries.to_tensor(X.params)
    device = saved.device if like.is_meta else like.device
    params = Manifold.to(X._of(saved.detach().clone()), device, like.dtype).params  # a Product may have a part `to`
    return X._of(params if isinstance(X.params, torch.Tensor) else libraries.to_numpy(params))


def _change_attributes(module: torch.nn.Module, prefix: str, change: Change) -> None:
    attributes = vars(module)
    for name in sorted(attributes.keys() - _PYTORCHS_OWN):
        attributes[name] = _changed(attributes[name], prefix + name, change, _DEEPEST)


def _changed(value: Any, key: str, change: Change, depth: int) -> Any:
    """The value with each element in it changed. If none is, it is the same object."""
    if isinstance(value, Manifold):
        return change(key, value)
    if not depth or not isinstance(value, _CONTAINERS):
        return value
    changes = {}
    for place, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, (Manifold, *_CONTAINERS)):
            new = _changed(item, f"{key}.{place}", change, depth - 1)
            if new is not item:
                changes[place] = new
    if not changes:
        return value
    result = list(value) if isinstance(value, tuple) else copy.copy(value)
    for place, new in changes.items():
        result[place] = new
    return getattr(value, "_make", type(value))(result) if isinstance(value, tuple) else result
