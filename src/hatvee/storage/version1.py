"""Reads the pickles of version 1, which hold each object's attributes as they were."""

from __future__ import annotations

from typing import Any


def upgrade(instance: object, state: Any) -> None:
    """The `__setstate__` of a class whose instances version 1 stored by their attributes."""
    attributes = state[1] if isinstance(state, tuple) else state  # a class with slots stores a pair
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
