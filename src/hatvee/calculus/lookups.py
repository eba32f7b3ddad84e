"""Reading an image, or any grid of values, between its samples."""

from __future__ import annotations

import itertools

import numpy as np

from hatvee.calculus.compiled import Compiled
from hatvee.calculus.parameters import Parameter
from hatvee.errors import InputError, TraceError
from hatvee.expr import Traced
from hatvee.expr.inputs import numpy_array
from hatvee.expr.nodes import Node, as_node, literal
from hatvee.expr.tables import Table
from hatvee.groups import Array
from hatvee.runtime import as_array
from hatvee.runtime.autodiff import needs_gradient


def lookup(grid: np.ndarray, index: Array) -> Array:
    """`grid[i, j]` for a fractional `index` (i, j), interpolated linearly along each axis. It can be traced.

    The index is in the grid's own order, so for an image it is (row, column). It may have any length, and the grid's
    further axes, such as colours, come out whole. Outside the grid, the value is that at the nearest edge.

    >>> image = np.array([[0, 10], [20, 30]], np.uint8)
    >>> hv.lookup(image, [[0.5, 0.5], [0, 0.25]])
    array([15. ,  2.5])
    >>> hv.jacobian(lambda pixel: hv.lookup(image, pixel[::-1]))([0.5, 0.5])
    array([10., 20.])
    """
    if type(grid) is Traced:
        raise TraceError("lookup got a traced grid; let the function capture it, or give it by functools.partial")
    if needs_gradient(grid):
        raise InputError(
            "lookup got a grid that needs a gradient, and it gives none for its grid; "
            "sample that tensor in its own library, and pass the samples as data"
        )
    samples = numpy_array(grid, "lookup")
    index = as_array(index, "lookup")
    axes = index.shape[-1] if np.ndim(index) else 0
    if samples.dtype.kind not in "biuf" or not samples.size or not 0 < axes <= samples.ndim:
        raise InputError(
            f"lookup got a grid of {samples.dtype} with shape {samples.shape}, and an index of shape "
            f"{tuple(np.shape(index))}; the grid must hold numbers, and have an axis for each of the index's last"
        )
    if type(index) is Traced:
        return Traced(_interpolated(samples, as_node(index)))
    return Compiled(lambda index: lookup(samples, index), [Parameter("index", 1)])(index)


def _interpolated(samples: np.ndarray, index: Node) -> Node:
    axes = index.shape[-1]
    lengths = np.array(samples.shape[:axes])
    inside = np.clip(index, 0.0, literal(lengths - 1))
    corner = np.where(inside == inside, np.minimum(np.floor(inside), literal(np.maximum(lengths - 2, 0))), 0.0)
    fraction = inside - corner

    # The samples at the corners of the cell, with an axis of length 2 for each axis of the grid
    table = Table(samples.copy(), axes=axes)
    steps = np.array(list(itertools.product((0, 1), repeat=axes))) * (lengths > 1)
    corners = table.read(as_node(corner[..., None, :] + literal(steps)))
    values = Node.dispatch(np.moveaxis, corners, index.ndim - 1, 0)
    values = values.reshape((2,) * axes + index.shape[:-1] + samples.shape[axes:])
    for axis in range(axes):
        weight = fraction[..., axis].reshape(index.shape[:-1] + (1,) * (samples.ndim - axes))
        values = values[0] + weight * (values[1] - values[0])
    return values
