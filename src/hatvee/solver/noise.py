"""Noise as the root R of the information, W = RᵀR, so that the cost eᵀWe is ‖Re‖².

A root is a vector, for all rows or for each. It holds the diagonal of R, or else its upper triangle by rows.
Where no noise is given it is empty, so that no formula multiplies by 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from hatvee import weights
from hatvee.errors import InputError, first_index, place, shown
from hatvee.expr import Shape
from hatvee.groups import Array
from hatvee.runtime import Formula, as_array, autodiff
from hatvee.runtime.libraries import alike, to_numpy
from hatvee.solver.variables import private_copy, spread
from hatvee.uncertainty.matrices import UNROLLED, cholesky, whitener
from hatvee.weights import NEGLIGIBLE, is_symmetric


def whiten(root: Array, x: Array) -> Array:
    """R x, for a residual (m,) or a Jacobian (m, D)."""
    if not len(root):
        return x
    if len(root) > len(x):
        return as_matrix(root, len(x)) @ x
    return root * x if x.ndim == 1 else root[:, None] * x


def as_matrix(root: Array, m: int) -> Array:
    """R itself, (..., m, m)."""
    if not root.shape[-1]:
        return np.eye(m)
    if root.shape[-1] == m:
        return root[..., None] * np.eye(m)
    index = np.zeros((m, m), int)
    index[np.triu_indices(m)] = np.arange(root.shape[-1])
    return np.triu(root[..., index])


def _upper(R: Array) -> Array:
    return R[..., *np.triu_indices(R.shape[-1])]


def noise_root(term: str, batch: Shape, m: int, tensors: bool = False, **options: ArrayLike | None) -> Array:
    """The root for `sigma`, `covariance` or `information`. With `tensors`, that of a tensor is one."""
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return np.empty(0)
    if len(given) > 1:
        raise InputError(f"the term {term!r} got {' and '.join(given)}; give only one of them")
    name, value = given.popitem()
    what = f"the {name} of the term {term!r}"
    array = as_array(value, what)
    if type(array) is np.ndarray or type(array) is float:
        array = np.asarray(array, np.float64)
    else:
        array = private_copy(array, what, of_element=False, tensors=tensors)
    item_shape = (m,) if name == "sigma" else (m, m)
    if m == 1 and array.shape in ((), batch):
        array = array.reshape(array.shape + item_shape)
    if not _broadcasts_to(array.shape, batch + item_shape) or (name != "sigma" and array.shape[-2:] != item_shape):
        forms = f"be a number or have shape {(*batch, 1)}," if name == "sigma" else "have shape"
        raise InputError(
            f"{what} has shape {tuple(array.shape)}; for residuals of length {m} in a batch of shape {batch}, "
            f"it must {forms} {item_shape} or {batch + item_shape}"
        )
    return _array_root(name, what, array, m) if type(array) is np.ndarray else _tensor_root(name, what, array, m)


def _array_root(name: str, what: str, array: np.ndarray, m: int) -> np.ndarray:
    if name == "sigma":
        return _sigma_root(what, array, m)
    if array.size and not any(array.strides[:-2]):  # one matrix that has been broadcast
        array = array[(0,) * (array.ndim - 2)]
    return _covariance_root(what, array) if name == "covariance" else _information_root(what, array)


def _tensor_root(name: str, what: str, tensor: Array, m: int) -> Array:
    """Only noise that is wrong, singular or very large is looked at in NumPy."""
    (tensor,) = alike([tensor])  # as floats
    if name == "sigma" and (tensor > 0).all():
        return spread(1 / tensor, (*tensor.shape[:-1], m))
    if name != "sigma" and m <= UNROLLED:
        root, sound = root_formula(name, m)(tensor)
        rows, columns = np.triu_indices(m)
        if sound.all() and root[..., np.flatnonzero(rows == columns)].all():
            return root
    root = _array_root(name, what, np.asarray(to_numpy(tensor), np.float64), m)
    if autodiff.needs_gradient(tensor):
        raise InputError(
            f"{what} has a gradient, so it must be positive definite and at most {UNROLLED} wide; "
            "for any other weights, multiply the residual by their root, given as data"
        )
    return alike([tensor, root])[1]


def _broadcasts_to(shape: Shape, whole: Shape) -> bool:
    if len(shape) > len(whole):
        return False
    end = whole[len(whole) - len(shape) :]
    return shape == end or all(own in (1, wanted) for own, wanted in zip(shape, end, strict=True))


def _sigma_root(what: str, sigma: np.ndarray, m: int) -> np.ndarray:
    if not sigma.min(initial=1.0) > 0:
        sigma = np.atleast_1d(sigma)
        _refuse(what, sigma, ~(sigma > 0).all(-1), "it must be positive")
    return np.divide(1, sigma, out=np.empty((*sigma.shape[:-1], m)))


def _covariance_root(what: str, C: np.ndarray) -> np.ndarray:
    root, sound = root_formula("covariance", C.shape[-1])(C)
    if not sound.all():
        _check_rules(what, C, sound == 0, weights.RULES[:-1])
        _refuse(what, C, sound == 0, "it must be positive definite")
    return root


def _information_root(what: str, W: np.ndarray) -> np.ndarray:
    root, sound = root_formula("information", W.shape[-1])(W)
    if not sound.all():
        # Without pivoting, Cholesky cannot tell some semidefinite matrices from indefinite ones. Eigenvalues can.
        doubtful = np.asarray(sound == 0)
        _check_rules(what, W, doubtful, weights.RULES)
        root[doubtful] = _upper(np.linalg.qr(weights.eigen_root(W[doubtful]), mode="r"))
    return root


def _check_rules(what: str, matrices: np.ndarray, doubtful: np.ndarray, rules: Sequence[str]) -> None:
    """Refuse the first of the doubtful matrices that breaks one of these, which are the first of `weights.RULES`."""
    broken = np.zeros((*matrices.shape[:-2], len(weights.RULES)), bool)
    broken[doubtful] = ~weights.batch_conditions(matrices[doubtful])
    for k, rule in enumerate(rules):
        if broken[..., k].any():
            _refuse(what, matrices, broken[..., k], rule)


def _refuse(what: str, array: np.ndarray, wrong: np.ndarray | np.bool_, rule: str) -> NoReturn:
    index = first_index(wrong)
    raise InputError(f"{what} is {shown(array[index])}{place(index, 'in row')}; {rule}")


# The formulas, each for one matrix. They give an upper triangular R, and whether it is sound: RᵀR is what it should be.


@cache
def root_formula(noise: str, m: int) -> Formula:
    """For a "covariance" or an "information" of shape (m, m)."""
    factorize: Callable[[Array], tuple[Array, Array]]
    if noise == "covariance":
        factorize = _inverse_root
    elif m <= UNROLLED:
        factorize = semidefinite_root
    else:
        factorize = _definite_root

    def root(A: Array) -> tuple[Array, Array]:
        R, sound = factorize(A)
        return _upper(R), sound

    return Formula(root, (m, m))


def semidefinite_root(W: Array) -> tuple[Array, Array]:
    """Cholesky's method, with a zero row for a zero pivot. It is sound if what that leaves out is zero too."""
    scale = np.sqrt(abs(np.diagonal(W)))
    negligible = NEGLIGIBLE * np.outer(scale, scale)
    sound = is_symmetric(W)
    rest = (W + W.T) / 2  # the Schur complement
    rows = []
    for k in range(len(W)):
        has_pivot = rest[0, 0] > negligible[k, k]
        row_is_zero = np.all(abs(rest[0]) <= negligible[k, k:])
        sound = sound & (negligible[k, k] < np.inf) & (has_pivot | row_is_zero)
        row = rest[0] * np.where(has_pivot, 1 / np.sqrt(rest[0, 0]), 0.0)
        rows.append(np.concatenate([np.zeros(k), row]))
        rest = rest[1:, 1:] - np.outer(row[1:], row[1:])
    return np.stack(rows), sound


def _inverse_root(C: Array) -> tuple[Array, Array]:
    """The whitener is lower triangular. That of the matrix in reverse order gives an upper one."""
    R = np.flip(whitener(np.flip((C + C.T) / 2)))
    pivots = 1 / np.diagonal(R) ** 2
    return R, is_symmetric(C) & np.all((pivots > NEGLIGIBLE * np.diagonal(C)) & (pivots < np.inf))


def _definite_root(W: Array) -> tuple[Array, Array]:
    R = cholesky((W + W.T) / 2).T
    return R, is_symmetric(W) & np.all(np.diagonal(R) ** 2 > NEGLIGIBLE * np.diagonal(W))
