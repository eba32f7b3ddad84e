"""`np.einsum` on nodes, as products and sums of two operands at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hatvee.errors import InputError, TraceError
from hatvee.expr.functions import traces
from hatvee.expr.nodes import Node, as_node, reshape, total, transpose

_UNNAMED = "0123456789"  # labels for the axes that `...` stands for, counted from the last


class _Labelled(NamedTuple):
    """An array with a letter for each axis."""

    node: Node
    labels: str


@traces(np.einsum)
def einsum(subscripts: str, *operands: Any, optimize: object = False) -> Node:
    if not isinstance(subscripts, str):
        raise TraceError("einsum can be traced only with its subscripts in a string, such as 'ij,j->i'")
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    if given.count(",") + 1 != len(operands):
        raise InputError(f"einsum got {len(operands)} operands; {subscripts!r} names {given.count(',') + 1}")
    terms = [_labelled(as_node(x), labels) for x, labels in zip(operands, given.split(","), strict=True)]
    used = "".join(term.labels for term in terms)
    if not arrow:  # the labels that occur once, in alphabetical order
        output = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    output = output.replace("...", "".join(label for label in reversed(_UNNAMED) if label in used))
    if len(set(output)) != len(output) or not set(output) <= set(used):
        raise InputError(f"einsum got {subscripts!r}; each label of the result must occur once, and in an operand")

    result, *waiting = map(_without_repeats, terms)
    while waiting:
        factor = waiting.pop(0)
        labels = "".join(dict.fromkeys(result.labels + factor.labels))
        product = _Labelled(_aligned(result, labels) * _aligned(factor, labels), labels)
        result = _summed(product, output + "".join(term.labels for term in waiting))
    return _aligned(_summed(result, output), output)


def _labelled(node: Node, labels: str) -> _Labelled:
    unnamed = max(node.ndim - len(labels.replace("...", "")), 0)
    whole = labels.replace("...", _UNNAMED[:unnamed][::-1])
    if len(whole) != node.ndim:
        raise InputError(
            f"einsum has the labels {labels!r} for an operand of shape {node.shape}; the function sees one element, "
            "and an argument that is a matrix needs its parameter annotated hv.Matrix"
        )
    return _Labelled(node, whole)


def _without_repeats(term: _Labelled) -> _Labelled:
    """Take the diagonal wherever a label occurs twice."""
    node, labels = term
    for label in labels:
        first, last = labels.index(label), labels.rindex(label)
        if first != last:
            others = labels[:first] + labels[first + 1 : last] + labels[last + 1 :]
            return _without_repeats(_Labelled(as_node(np.diagonal(node, 0, first, last)), others + label))
    return term


def _summed(term: _Labelled, needed: str) -> _Labelled:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Labelled(total(term.node, axes), "".join(label for label in term.labels if label in needed))


def _aligned(term: _Labelled, labels: str) -> Node:
    """The array with its axes in this order, and an axis of length 1 for each label that it lacks."""
    lengths = dict(zip(term.labels, term.node.shape, strict=True))
    order = [term.labels.index(label) for label in labels if label in lengths]
    node = term.node if order == sorted(order) else transpose(term.node, order)
    return reshape(node, tuple(lengths.get(label, 1) for label in labels))
