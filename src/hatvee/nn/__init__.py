"""Elements in PyTorch's modules, data loaders and checkpoints. hatvee imports this as soon as PyTorch is imported."""

from hatvee.nn import attributes, loading
from hatvee.nn.element import Element

__all__ = ["Element"]

attributes.install()
loading.install()
