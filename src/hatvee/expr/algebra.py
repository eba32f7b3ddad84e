"""Linear algebra on nodes, under NumPy's names. It is written out, so it suits small matrices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hatvee.errors import InputError, TraceError
from hatvee.expr.functions import flat_root, traces, traces_newer, where
from hatvee.expr.nodes import FORMS, Node, as_node, literal, reshape, take
from hatvee.expr.reductions import Axis


@traces(np.trace)
def trace(x: Node, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    return np.sum(np.diagonal(x, offset, axis1, axis2), -1)


@traces(np.matmul)
def matmul(left: Any, right: Any) -> Node:
    a, b = as_node(left), as_node(right)
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)]):
        raise InputError(
            f"`@` cannot multiply shapes {a.shape} and {b.shape}; "
            "an argument that is a matrix needs its parameter annotated hv.Matrix"
        )
    rows = a.shape[-2:-1]
    columns = b.shape[-1:] if b.ndim > 1 else ()
    a = a if rows else reshape(a, (1, a.size))
    b = b if columns else reshape(b, (b.size, 1))
    return reshape(Node("matmul", (a, b), (2, 2), (a.shape[-2], b.shape[-1])), rows + columns, rank=2)


@traces(np.dot)
def dot(left: Any, right: Any) -> Node:
    a, b = as_node(left), as_node(right)
    if b.ndim > 2:
        raise TraceError(f"np.dot with shape {b.shape} cannot be traced; write `@`")
    return a @ b if a.ndim and b.ndim else a * b


traces_newer("vecdot")(lambda a, b: np.sum(as_node(a) * b, axis=-1))
traces_newer("matvec")(lambda a, b: (as_node(a) @ as_node(b)[..., None])[..., 0])
FORMS[np.vdot] = lambda a, b: np.ravel(as_node(a)) @ np.ravel(as_node(b))
FORMS[np.outer] = lambda a, b: reshape(a, (as_node(a).size, 1)) * reshape(b, (as_node(b).size,))


@traces(np.kron)
def kron(left: Any, right: Any) -> Node:
    a, b = as_node(left), as_node(right)
    rank = max(a.ndim, b.ndim)
    outer = (1,) * (rank - a.ndim) + a.shape
    inner = (1,) * (rank - b.ndim) + b.shape
    a = reshape(a, tuple(length for n in outer for length in (n, 1)))
    b = reshape(b, tuple(length for n in inner for length in (1, n)))
    return reshape(a * b, tuple(m * n for m, n in zip(outer, inner, strict=True)))


@traces(np.cross)
@traces_newer("linalg.cross")
def cross(left: Any, right: Any) -> Node:
    a, b = as_node(left), as_node(right)
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise InputError(f"np.cross has shapes {a.shape} and {b.shape}; both must end in 3 (in 2D, write ad - bc)")
    return take([a], [1, 2, 0]) * take([b], [2, 0, 1]) - take([a], [2, 0, 1]) * take([b], [1, 2, 0])


@traces(np.linalg.norm)
def norm(x: Node, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False) -> Node:
    """The derivative of the Euclidean norm at zero is taken to be zero."""
    of_vectors = (x.ndim if axis is None else np.size(axis)) == 1
    if of_vectors and ord in (1, np.inf):
        return (np.sum if ord == 1 else np.max)(abs(x), axis, keepdims=keepdims)
    if ord is not None and ord != (2 if of_vectors else "fro"):
        raise TraceError(f"np.linalg.norm with ord={ord!r} cannot be traced; write it with np.abs, sum and max")
    return flat_root(np.sum(x * x, axis, keepdims=keepdims))


@traces(np.linalg.solve)
def solve(matrix: Any, right: Any) -> Node:
    """Gauss-Jordan elimination with partial pivoting."""
    a, b = as_node(matrix), as_node(right)
    if a.shape != b.shape[:1] * 2 or b.ndim > 2:
        raise InputError(f"np.linalg.solve has shapes {a.shape} and {b.shape}; it needs (n, n) and (n,) or (n, k)")
    rows = list(np.column_stack([a, b]))
    for k in range(len(rows)):
        _pivot(rows, k)
        pivot = rows[k][1:] / rows[k][0]
        rows = [pivot if i == k else row[1:] - row[0] * pivot for i, row in enumerate(rows)]
    return reshape(rows, b.shape)


def _pivot(rows: list[Node], k: int) -> list[Node]:
    """Exchange row k with later ones until it starts with the largest number. Gives the condition of each exchange."""
    exchanges = []
    for i in range(k + 1, len(rows)):
        larger = abs(rows[i][0]) > abs(rows[k][0])
        rows[k], rows[i] = where(larger, rows[i], rows[k]), where(larger, rows[k], rows[i])
        exchanges.append(larger)
    return exchanges


FORMS[np.linalg.inv] = lambda a: solve(a, literal(np.eye(len(a))))


@traces(np.linalg.det)
def det(matrix: Any) -> Node:
    a = as_node(matrix)
    if a.shape == (2, 2):
        return a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0]
    if a.shape == (3, 3):
        return a[0] @ cross(a[1], a[2])
    return np.prod(_pivots(a), axis=-1)


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


@traces(np.linalg.slogdet)
def slogdet(matrix: Any) -> SlogdetResult:
    pivots = _pivots(as_node(matrix))
    return SlogdetResult(np.prod(np.sign(pivots), axis=-1), np.sum(np.log(abs(pivots)), axis=-1))


def _pivots(a: Node) -> Node:
    """Numbers whose product is the determinant: the pivots of Gaussian elimination, negated by each exchange."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or not a.size:
        raise InputError(f"the determinant has shape {a.shape}; it needs (n, n), and a parameter annotated hv.Matrix")
    if a.ndim > 2:
        return as_node([_pivots(matrix) for matrix in a])
    rows, pivots = list(a), []
    while rows:
        exchanges = _pivot(rows, 0)
        first, *rows = rows
        pivot = first[0]
        for exchanged in exchanges:
            pivot = where(exchanged, -pivot, pivot)
        pivots.append(pivot)
        divisor = where(first[0] == 0, 1.0, first[0])  # under a pivot of zero, the whole column is zero
        rows = [row[1:] - row[0] / divisor * first[1:] for row in rows]
    return as_node(pivots)


@traces(np.linalg.cholesky)
def cholesky(matrix: Any) -> Node:
    """The lower factor, which holds NaN if the matrix is not positive definite."""
    a = as_node(matrix)
    if a.shape != a.shape[:1] * 2:
        raise InputError(f"np.linalg.cholesky has shape {a.shape}; it needs (n, n)")
    columns = []
    for k in range(len(a)):
        column = a[:, 0] * (1 / np.sqrt(a[0, 0]))
        columns.append(np.concatenate([literal(np.zeros(k)), column]))
        a = a[1:, 1:] - np.outer(column[1:], column[1:])
    return as_node(np.column_stack(columns))
