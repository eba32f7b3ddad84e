"""What `torch.compile` calls in place of reading hatvee's Python. Imported only while it compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from hatvee.runtime.formulas import Formula
from hatvee.runtime.libraries import pytorch


@torch.compiler.allow_in_graph
def run(key: str, *tensors: Any) -> Any:
    return pytorch.run(Formula.living[key], list(tensors))


@torch.compiler.assume_constant_result
def constant(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)
