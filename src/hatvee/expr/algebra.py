"""Linear algebra on traced arrays, under NumPy's names. It is written out, so it suits small matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from hatvee.errors import InputError, TraceError
from hatvee.expr.functions import traces, where
from hatvee.expr.traced import FUNCTIONS, Traced, number, reshape, take


@traces(np.trace)
def trace(x: Traced, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    return np.sum(np.diagonal(x, offset, axis1, axis2), -1)


@traces(np.matmul)
def matmul(left: Any, right: Any) -> Traced:
    a, b = number(left), number(right)
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)]):
        raise InputError(
            f"`@` cannot multiply shapes {a.shape} and {b.shape}; "
            "an argument that is a matrix needs its parameter annotated hv.Matrix"
        )
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    a = a if rows else reshape(a, (1, a.size))
    b = b if columns else reshape(b, (b.size, 1))
    return reshape(Traced("matmul", (a, b), (2, 2), (a.shape[-2], b.shape[-1])), rows + columns, rank=2)


@traces(np.dot)
def dot(left: Any, right: Any) -> Traced:
    a, b = number(left), number(right)
    if b.ndim > 2:
        raise TraceError(f"np.dot with shape {b.shape} cannot be traced; write `@`")
    return a @ b if a.ndim and b.ndim else a * b


FUNCTIONS[np.vecdot] = lambda a, b: np.sum(number(a) * b, axis=-1)
FUNCTIONS[np.matvec] = lambda a, b: (number(a) @ number(b)[..., None])[..., 0]
FUNCTIONS[np.outer] = lambda a, b: reshape(a, (number(a).size, 1)) * reshape(b, (number(b).size,))


@traces(np.cross, np.linalg.cross)
def cross(left: Any, right: Any) -> Traced:
    a, b = number(left), number(right)
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise InputError(f"np.cross has shapes {a.shape} and {b.shape}; both must end in 3 (in 2D, write ad - bc)")
    return take([a], [1, 2, 0]) * take([b], [2, 0, 1]) - take([a], [2, 0, 1]) * take([b], [1, 2, 0])


@traces(np.linalg.norm)
def norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Traced:
    """The derivative of the Euclidean norm at zero is taken to be zero."""
    of_vectors = (x.ndim if axis is None else np.size(axis)) == 1
    if of_vectors and ord in (1, np.inf):
        return (np.sum if ord == 1 else np.max)(abs(x), axis, keepdims=keepdims)
    if ord is not None and ord != (2 if of_vectors else "fro"):
        raise TraceError(f"np.linalg.norm with ord={ord!r} cannot be traced; write it with np.abs, sum and max")
    square = np.sum(x * x, axis, keepdims=keepdims)
    return where(square == 0, 0.0, np.sqrt(where(square == 0, 1.0, square)))


@traces(np.linalg.solve)
def solve(matrix: Any, right: Any) -> Traced:
    """Gauss-Jordan elimination. Rows are exchanged by `where`, so that the pivot is the largest left."""
    a, b = number(matrix), number(right)
    if a.shape != b.shape[:1] * 2 or b.ndim > 2:
        raise InputError(f"np.linalg.solve has shapes {a.shape} and {b.shape}; it needs (n, n) and (n,) or (n, k)")
    rows = list(np.column_stack([a, b]))
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            larger = abs(rows[i][0]) > abs(rows[k][0])
            rows[k], rows[i] = where(larger, rows[i], rows[k]), where(larger, rows[k], rows[i])
        pivot = rows[k][1:] / rows[k][0]
        rows = [pivot if i == k else row[1:] - row[0] * pivot for i, row in enumerate(rows)]
    return reshape(rows, b.shape)


FUNCTIONS[np.linalg.inv] = lambda a: solve(a, np.eye(len(a)))


@traces(np.linalg.det)
def det(a: Traced) -> Traced:
    if a.shape == (2, 2):
        return a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0]
    if a.shape == (3, 3):
        return a[0] @ cross(a[1], a[2])
    raise TraceError(f"np.linalg.det has shape {a.shape}; only (2, 2) and (3, 3) can be traced")


@traces(np.linalg.cholesky)
def cholesky(a: Traced) -> Any:
    """The lower factor, which holds NaN if the matrix is not positive definite."""
    if a.shape != a.shape[:1] * 2:
        raise InputError(f"np.linalg.cholesky has shape {a.shape}; it needs (n, n)")
    columns = []
    for k in range(len(a)):
        column = a[:, 0] * (1 / np.sqrt(a[0, 0]))
        columns.append(np.concatenate([np.zeros(k), column]))
        a = a[1:, 1:] - np.outer(column[1:], column[1:])
    return np.column_stack(columns)
