"""What `torch.compile` calls in place of reading hatvee's Python and native code. Importing this loads its compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from hatvee.runtime.libraries import registry
from hatvee.runtime.libraries.interface import Runnable

_substituted: set[Callable[..., Any]] = set()
_formulas: dict[str, Any] = {}  # theirs, by key; `torch.compile` cannot read the registry's weak references


@torch.compiler.allow_in_graph
def run(key: str, *tensors: Any) -> Any:
    results = registry.formulas[key].dispatch(*tensors)
    return results if isinstance(results, tuple) else (results,)


@torch.compiler.assume_constant_result
def constant(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _substitute(formula: Runnable) -> None:
    """Give each native function a form in Python. Only `torch.compile` uses it, so NumPy's calls stay as fast."""
    for function, makes_element in formula.native_functions():
        if function not in _substituted:
            _substituted.add(function)
            _formulas[formula.key] = formula
            register = torch.compiler.substitute_in_graph(function, skip_signature_check=True)
            register(_in_python(formula.key, makes_element))


def _in_python(key: str, makes_element: bool) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        formula = _formulas[key]
        result = formula.dispatch(*args)
        return formula.holder._of(result) if makes_element else result

    return call


registry.for_each_compiled(_substitute)
