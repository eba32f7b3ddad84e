"""Elements in a `DataLoader`, and in `torch.load` with its default, `weights_only=True`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map  # documented under `default_collate`

from hatvee import storage
from hatvee.errors import InputError
from hatvee.groups import Manifold
from hatvee.runtime import libraries

_ELEMENT_KINDS = ("Manifold", "Manifold.bytes", "Manifold.type")


def install() -> None:
    default_collate_fn_map[Manifold] = _collate
    torch.serialization.add_safe_globals([(_load_element, "hatvee.storage.load")])


def _collate(batch: Sequence[Manifold], **_: object) -> Manifold:
    """One batch of the samples. As with arrays, those on NumPy become tensors."""
    stacked = type(batch[0]).stack(batch)
    return stacked._of(libraries.to_tensor(stacked.params, "cpu"))


def _load_element(kind: str, version: int, fields: storage.Fields) -> Any:
    """`storage.load` for a file that is not trusted. It makes elements and groups only, which runs none of its code."""
    if kind not in _ELEMENT_KINDS:
        raise InputError(
            f"torch.load found a {kind!r:.80} of hatvee; with weights_only=True it takes only elements and groups, "
            "so pass weights_only=False if you trust the file"
        )
    return storage.load(kind, version, fields)
