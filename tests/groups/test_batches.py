"""A batch of elements behaves as a NumPy array of them would."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hatvee as hv
from hatvee import SE2, SE3, SO2, SO3

IDS = np.arange(24).reshape(2, 3, 4)
MASK = IDS % 5 == 0


def numbered(ids):
    return SE2.from_xyangle(np.multiply.outer(ids, [1, 0, 0]))


def assert_holds(X, ids):
    assert X.shape == np.shape(ids)
    assert_array_equal(X.params, numbered(ids).params, strict=True)


@pytest.mark.parametrize(
    "index",
    [
        *np.s_[0, -1, np.int32(1), 1:, ::-1, 2:, None, ..., (), [1, 0, 1], [], [True, False]],
        *[np.s_[1, 2, 3], np.s_[..., 1], np.s_[:, None, 1], np.s_[..., None], np.s_[[0, 1], :, [1, 2]]],
        *[np.array([[1, 0], [-1, 1]]), np.array(1), np.array([1], np.uint8), MASK, MASK[..., 0], np.s_[:, MASK[0]]],
    ],
    ids=lambda index: repr(index)[:30],
)
def test_indexing(index):
    assert_holds(numbered(IDS)[index], IDS[index])


@pytest.mark.parametrize("index", [2, -3, (0, 0, 0, 0), np.array([2]), 0.5, np.ones((2, 3, 4, 4), bool)], ids=type)
def test_index_never_reaches_the_params(index):
    with pytest.raises(IndexError):
        numbered(IDS)[index]


def test_length_and_iteration():
    X = numbered(IDS)
    assert len(X) == 2
    for row, ids in zip(X, IDS, strict=True):
        assert_holds(row, ids)
    assert list(X[:0]) == []


@pytest.mark.parametrize("single", [SE2.identity(), SE2.exp([1, 2, 3]), SE2.identity(2)[0]])
def test_single_element_is_no_sequence(single):
    assert single.shape == () and single[None].shape == (1,)
    for action, error in [
        (len, TypeError),
        (list, TypeError),
        (lambda X: X[0], IndexError),
        (lambda X: X[:2], IndexError),
    ]:
        with pytest.raises(error):
            action(single)


@pytest.mark.parametrize("shape", [(-1,), (6, 4), ((4, -1),), (1, 24, 1)])
def test_reshape(shape):
    assert_holds(numbered(IDS).reshape(*shape), IDS.reshape(*shape))


def test_reshape_of_one_none_or_the_wrong_number():
    assert_holds(numbered([5]).reshape(()), 5)
    assert SE2.identity(0).reshape(3, 0).shape == (3, 0)
    with pytest.raises(ValueError):
        numbered(IDS).reshape(5, -1)


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
@pytest.mark.parametrize("how", ["stack", "concatenate"])
def test_joining(how, axis):
    joined = getattr(SE2, how)([numbered(IDS), numbered(-IDS)], axis)
    assert_holds(joined, getattr(np, how)([IDS, -IDS], axis))


def test_joining_refuses_other_groups_and_missing_axes():
    with pytest.raises(hv.InputError, match="SO3"):
        SE2.stack([SE2.identity(), SO3.identity()])
    with pytest.raises(ValueError):
        SE2.concatenate([SE2.identity(), SE2.identity()])
    with pytest.raises(ValueError):
        SE2.concatenate([SE2.identity(2)] * 2, axis=1)


@pytest.mark.parametrize(
    ("a", "b"), [((), (5,)), ((5,), ()), ((1,), (5,)), ((3, 1), (4,)), ((2, 1, 3), (5, 1)), ((1,), (0,))]
)
def test_broadcasting(a, b, rng):
    X, Y, p = SE3.random(a, rng), SE3.random(b, rng), rng.normal(size=(*b, 3))
    M = X.as_matrix()
    assert_allclose((X @ Y).as_matrix(), M @ Y.as_matrix(), atol=1e-14, strict=True)
    assert_allclose(X.apply(p), (M[..., :3, :3] @ p[..., None])[..., 0] + M[..., :3, 3], atol=1e-14, strict=True)
    assert_allclose((X + (Y - X)).as_matrix(), Y.broadcast_to((X @ Y).shape).as_matrix(), atol=1e-14, strict=True)


def test_shapes_that_do_not_broadcast_are_named():
    with pytest.raises(hv.InputError, match=r"\(3,\).*\(4,\)|\(4,\).*\(3,\)"):
        SE3.identity(3) @ SE3.identity(4)


def test_any_memory_layout_gives_the_same_answer(rng):
    tau = rng.normal(size=(7, 5, 6))
    expected, frozen = SE3.exp(tau).params, tau.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + tau.tobytes(), offset=1).reshape(tau.shape)
    views = [np.asfortranarray(tau), np.repeat(tau, 2, -1)[..., ::2], tau[::-1].copy()[::-1], tau.astype(">f8")]
    for same in [*views, frozen, unaligned, tau.tolist()]:
        assert_array_equal(SE3.exp(same).params, expected)
    assert_array_equal(SE3.exp(tau[3, 2].astype(">f8")).params, SE3.exp(tau[3, 2]).params)


def test_answer_does_not_depend_on_the_place_in_the_batch(rng):
    tau = rng.normal(size=(40, 6))
    whole = SE3.exp(tau).params
    for n in range(40):
        assert_array_equal(SE3.exp(tau[n:]).params, whole[n:])
        assert_allclose(SE3.exp(tau[n]).params, whole[n], rtol=0, atol=2e-15)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_parts_are_read_only_and_alike_however_the_element_was_made(shape, rng):
    drawn = hv.SE23.random(shape, rng)
    for X in drawn, hv.SE23.from_params(drawn.params):
        for part, place in (X.pose.rotation.params, np.s_[3:7]), (X.translation, np.s_[:3]), (X.velocity, np.s_[7:]):
            assert_array_equal(part, X.params[..., place], strict=True)
            assert not part.flags.writeable
        assert_array_equal(X.broadcast_to((2, 3)).params, np.broadcast_to(X.params, (2, 3, 10)), strict=True)
        with pytest.raises(AttributeError):
            X.translation = np.zeros(3)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_elements_are_immutable(shape, rng):
    X = SE3.random(shape, rng)
    same, before = X, X.params.copy()
    for view in (X.params, X.translation, X.rotation.params, X[None].params, X.reshape(-1).params):
        with pytest.raises(ValueError, match="read-only"):
            view[...] = 0
    with pytest.raises(AttributeError):
        X.params = before
    with pytest.raises(TypeError):
        X[...] = X
    X += np.ones(6)
    X @= X
    assert_array_equal(same.params, before)


def test_results_share_no_memory_with_the_element():
    for X, get in [(hv.Rn(3).random(4, 0), lambda X: X.log()), (SO3.random(4, 0), SO3.as_quat)]:
        assert not np.shares_memory(get(X), X.params)


def test_mixing_groups_or_arrays_is_refused():
    with pytest.raises(hv.InputError, match="apply"):
        SO3.identity() @ np.eye(3)
    with pytest.raises(hv.InputError, match="apply"):
        np.eye(3) @ SO3.identity()
    for mix in (lambda X, Y: X @ Y, lambda X, Y: X - Y, lambda X, Y: X + Y):
        with pytest.raises(hv.InputError):
            mix(SE2.identity(), SO3.identity())
    with pytest.raises(hv.InputError, match="'Left'"):
        SO2.identity().plus([1], side="Left")


@pytest.mark.parametrize("shape", [(), (3,)])
def test_float32_stays_and_promotes_as_in_numpy(shape):
    tau = np.ones((*shape, 6), np.float32)
    X, double = SE3.exp(tau), SE3.identity()
    elements = [X @ X, X.inverse(), X + tau, X.rotation, SE3.from_matrix(X.as_matrix()), SE3.from_parts(X.rotation)]
    arrays = [X.log(), X - X, X.adjoint(), X.apply(tau[..., :3]), SE3.jr(tau), hv.jit(lambda X: 0.1 * X.log())(X)]
    assert {result.dtype for result in elements + arrays} == {np.dtype(np.float32)}
    promoted = [X @ double, double @ X, X + tau.astype(float), X.astype(float), SE3.stack([X, X.astype(float)])]
    assert {result.dtype for result in promoted} == {np.dtype(np.float64)}


def test_promoted_float32_is_on_the_group_in_float64(rng):
    R = SO3.random(20, rng).astype(np.float32)
    for promoted in (R.astype(np.float64), R @ SO3.identity()):
        assert_allclose(np.linalg.norm(promoted.params, axis=-1), 1, rtol=0, atol=1e-13)


@pytest.mark.parametrize("tau", [[1, 0, 2], (1, 0, 2), np.array([1, 0, 2]), np.array([1, 0, 2], np.uint8)], ids=repr)
def test_integers_and_lists_become_float64(tau):
    assert_array_equal(SO3.exp(tau).params, SO3.exp(np.array([1.0, 0.0, 2.0])).params, strict=True)
