"""Both back ends against dense NumPy, on graphs with every awkward feature."""

import numpy as np
import pytest

from hatvee.errors import InputError, SingularError
from hatvee.sparse import DENSE_LIMIT, Structure, dense


def random_problem(rng, n, choices):
    """Blocks of mixed sizes, with absent, repeated and isolated ones, and the dense J and r beside them."""
    sizes = rng.choice(choices, n)
    shapes = [(2 * n, 2), (n // 4, 3), (n // 2, 1), (0, 2), (n // 8, 5), (3, 0)]
    widths = [tuple(rng.choice(sizes, K).tolist()) for _, K in shapes]
    groups = []
    for (N, _), wide in zip(shapes, widths, strict=True):
        cliques = np.empty((N, len(wide)), int)
        for slot, width in enumerate(wide):
            cliques[:, slot] = rng.choice(np.append(np.flatnonzero(sizes == width), -1), N)
        cliques[1:2] = cliques[:1]
        if len(wide) > 1 and wide[0] == wide[1]:
            cliques[2:3, 1] = cliques[2:3, 0]
        groups.append(cliques)
    structure = Structure(sizes, groups)
    H, expected, gradient = structure.matrix(), np.zeros((structure.size,) * 2), np.zeros(structure.size)
    for g, (cliques, wide) in enumerate(zip(groups, widths, strict=True)):
        N, m = len(cliques), rng.integers(1, 8)
        J, r, w = rng.normal(size=(N, m, sum(wide))), rng.normal(size=(N, m)), rng.uniform(size=N)
        H.add_rows(g, wide, J, r, w if g % 2 else None)
        for row in range(N):
            full = spread(structure, cliques[row], wide, J[row])
            used = np.flatnonzero(full.any(axis=0))
            expected[np.ix_(used, used)] += (w[row] if g % 2 else 1) * full[:, used].T @ full[:, used]
            gradient += (w[row] if g % 2 else 1) * full.T @ r[row]
    return H, expected, gradient


def spread(structure, clique, widths, J):
    full = np.zeros((len(J), structure.size))
    for block, start, width in zip(clique, np.cumsum([0, *widths]), widths, strict=False):
        if block >= 0:
            full[:, structure.offsets[block] : structure.offsets[block + 1]] += J[:, start : start + width]
    return full


def close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=1))


CASES = [
    (1, [4]),
    (12, [1, 3, 6]),
    (20, [3]),
    (300, [1]),
    (150, [2]),
    (120, [3]),
    (90, [6]),
    (120, [1, 2, 5, 9]),
    (12, [37, 50]),
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("n", "choices"), CASES)
def test_matches_dense_algebra(n, choices, seed):
    rng = np.random.default_rng(seed)
    H, A, gradient = random_problem(rng, n, choices)
    structure, size = H.pattern, len(A)
    close(H @ np.eye(size), A)
    close(H.diagonal(), A.diagonal())
    close(H.gradient, gradient)

    factor, shift = H.cholesky(), rng.uniform(0.1, 1, size)
    for fixed, freeze in (None, False), (rng.random(size) < 0.2, False), (rng.random(size) < 0.2, True):
        assert factor.factorize(shift, fixed, freeze)
        assert len(factor.frozen) == 0
        kept = np.ix_(*[np.ones(size, bool) if fixed is None else ~fixed] * 2)
        inverse = np.zeros_like(A)
        inverse[kept] = np.linalg.inv((A + np.diag(shift))[kept])
        for shape in (), (0,), (1,), (2,), (3,), (6,), (41,):
            b = rng.normal(size=(size, *shape))
            close(factor.solve(b), inverse @ b)
        for width in np.unique(structure.sizes):
            every = np.flatnonzero(structure.sizes == width)
            for blocks in every, rng.choice(every, 2):
                index = structure.offsets[blocks, None] + np.arange(width)
                close(factor.inverse_blocks(blocks), inverse[index[:, :, None], index[:, None, :]])
        found = factor.inverse_entries(*np.indices((size, size), sparse=True))
        assert not np.isnan(found[A != 0]).any()
        close(np.where(np.isnan(found), inverse, found), inverse)
    close(H @ np.eye(size), A)
    H.zero()
    assert not (H @ np.ones(size)).any() and not H.gradient.any()


@pytest.mark.parametrize("choices", [[3, 9], [2, 3, 3, 2, 11]])
def test_mixed_sizes_that_are_compiled_in_match_dense_algebra(choices, monkeypatch):
    monkeypatch.setattr("hatvee.sparse.layout.MANY", 100)
    test_matches_dense_algebra(120, choices, seed=0)


@pytest.mark.parametrize("n", [10, 200])
def test_definiteness_turns_at_the_smallest_eigenvalue(rng, n):
    cliques = rng.integers(-1, n, (3 * n, 2))
    cliques[0] = 4
    structure = Structure(np.full(n, 2), [cliques])
    E = rng.normal(size=(3 * n, 4, 4))
    E += E.swapaxes(-1, -2)
    H = structure.matrix()
    H.add_elements(0, (2, 2), E)
    selections = [spread(structure, clique, (2, 2), np.eye(4)) for clique in cliques]
    A = sum(S.T @ element @ S for S, element in zip(selections, E, strict=True))
    close(H @ np.eye(2 * n), A)
    factor, lowest = H.cholesky(), np.linalg.eigvalsh(A)[0]
    assert factor.factorize(1e-8 - lowest)
    assert not factor.factorize(-1e-8 - lowest)
    with pytest.raises(SingularError, match="returned False"):
        factor.solve(np.ones(2 * n))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("entry", [(0, 0), (0, 1)])
@pytest.mark.parametrize("n", [5, 200])
def test_a_non_finite_matrix_is_reported(n, entry, bad, freeze):
    H = Structure(np.ones(n, int), [np.c_[: n - 1, 1:n]]).matrix()
    E = np.tile(np.eye(2), (n - 1, 1, 1))
    E[2][entry] = E[2][entry[::-1]] = bad
    H.add_elements(0, (1, 1), E)
    assert not H.cholesky().factorize(freeze=freeze)


def test_many_rows_on_few_blocks(rng):
    cliques = np.repeat([[0, 1], [1, -1], [2, 2]], 100, axis=0)
    structure = Structure([2, 2, 2], [cliques])
    J, r, w = rng.normal(size=(300, 3, 4)), rng.normal(size=(300, 3)), rng.random(300)
    H = structure.matrix()
    H.add_rows(0, (2, 2), J, r, w)
    full = np.array([spread(structure, c, (2, 2), rows) for c, rows in zip(cliques, J, strict=True)])
    close(H @ np.eye(6), np.einsum("n,nki,nkj->ij", w, full, full))
    close(H.gradient, np.einsum("n,nki,nk->i", w, full, r))


@pytest.mark.parametrize("n", [0, 3, DENSE_LIMIT + 1])
def test_blocks_that_nothing_touches_are_free(n):
    H = Structure(np.ones(n, int), [np.full((2, 2), -1)]).matrix()
    H.add_rows(0, (3, 1), np.ones((2, 1, 4)), np.ones((2, 1)))
    factor = H.cholesky()
    assert factor.factorize() == (n == 0)
    assert factor.factorize(freeze=True)
    assert factor.frozen.tolist() == list(range(n))
    close(factor.null_space(), np.eye(n))
    close(factor.solve(np.ones(n)), np.zeros(n))


@pytest.mark.parametrize("n", [3, 100])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda H, n: Structure([2] * n, [[[0, n]]]), "names block"),
        (lambda H, n: Structure([2] * n, [[[0, -2]]]), "names block -2"),
        (lambda H, n: Structure([2] * n, [[[0.5, 1]]]), "integers"),
        (lambda H, n: Structure([2] * n + [0], []), "size 0"),
        (lambda H, n: H.add_rows(0, (1, 3), np.ones((1, 2, 4)), np.ones((1, 2))), "slot 0 of group 0"),
        (lambda H, n: H.add_rows(0, (4,), np.ones((1, 2, 4)), np.ones((1, 2))), "has 2 slots"),
        (lambda H, n: H.add_rows(0, (2, 2), np.ones((1, 2, 3)), np.ones((1, 2))), "J has shape"),
        (lambda H, n: H.add_rows(0, (2, 2), np.ones((2, 2, 4)), np.ones((2, 2))), "r has shape"),
        (lambda H, n: H.add_rows(0, (2, 2), np.ones((1, 2, 4)), np.ones((1, 2)), [1, 1]), "weights has"),
        (lambda H, n: H.add_elements(0, (2, 2), np.ones((1, 3, 3))), "elements has shape"),
        (lambda H, n: H @ np.ones(2 * n + 1), "x has shape"),
        (lambda H, n: H.cholesky().factorize(np.ones(2)), "shift has shape"),
        (lambda H, n: H.cholesky().factorize(fixed=[0]), "mask"),
        (lambda H, n: (f := H.cholesky()).factorize(1) and f.solve(np.ones(2)), "b has shape"),
        (lambda H, n: (f := H.cholesky()).factorize(1) and f.inverse_blocks([n]), "integers from 0"),
    ],
)
def test_bad_arguments_are_named(n, call, message):
    with pytest.raises(InputError, match=message):
        call(Structure([2] * n, [[[0, 1]]]).matrix(), n)


@pytest.mark.parametrize("n", [10, 200])
def test_rows_added_in_runs(rng, n):
    structure = Structure(np.full(n, 2), [rng.integers(-1, n, (300, 3))])
    J, r, x = rng.normal(size=(300, 2, 6)), rng.normal(size=(300, 2)), rng.normal(size=2 * n)
    whole, runs = structure.matrix(), structure.matrix()
    whole.add_rows(0, (2, 2, 2), J, r)
    for part in slice(0, 70), slice(70, 500):
        runs.add_rows(0, (2, 2, 2), J[part], r[part], part=part)
    np.testing.assert_allclose(runs @ x, whole @ x)
    np.testing.assert_allclose(runs.gradient, whole.gradient)


@pytest.mark.parametrize("batch", [dense.BATCH, 100])  # index arrays that are kept, and ones that are too large
def test_a_dense_matrix_is_refilled_in_other_runs_and_widths(rng, monkeypatch, batch):
    monkeypatch.setattr(dense, "BATCH", batch)
    cliques = np.c_[np.full(40, -1), rng.integers(0, 5, 40)]
    structure = Structure(np.full(5, 2), [cliques])
    H = structure.matrix()
    for absent, part in (1, slice(0, 20)), (1, slice(20, 40)), (3, slice(0, 20)), (1, slice(0, 20)), (1, slice(0, 9)):
        count = len(cliques[part])
        J, r = rng.normal(size=(count, 3, absent + 2)), rng.normal(size=(count, 3))
        H.zero()
        H.add_rows(0, (absent, 2), J, r, part=part)
        full = np.vstack([spread(structure, c, (absent, 2), rows) for c, rows in zip(cliques[part], J, strict=True)])
        close(H @ np.eye(10), full.T @ full)
        close(H.gradient, full.T @ r.ravel())


@pytest.mark.parametrize("gap", [1e-3, 8e-14])  # clearly definite, and with a pivot that only just counts
def test_a_dense_factor_ignores_units_and_outlives_its_matrix(gap):
    units = np.array([1e-50, 1e50, 1.0])
    A, x = np.array([[1, 1 - gap, 0], [1 - gap, 1, 0], [0, 0, 2]]), np.array([1.0, 2, 3])
    H = Structure([3], [[[0]]]).matrix()
    H.add_elements(0, (3,), [A * np.outer(units, units)])
    factor = H.cholesky()
    assert factor.factorize(freeze=True) and not len(factor.frozen)
    H.zero()
    close(factor.solve(units * (A @ x)) * units, x, 1e-15 / gap)
    (inverse,) = factor.inverse_blocks()
    assert (inverse == inverse.T).all()
