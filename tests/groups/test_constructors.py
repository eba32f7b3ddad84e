import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import hatvee as hv
from hatvee import SE2, SE3, SE23, SO2, SO3, Sim3

State = hv.Product(pose=SE2, attitude=SO3, bias=hv.Rn(2))
POSES = [SE2, SE3, SE23, Sim3, hv.SE(4)]
TURNING = [SO2, SO3, hv.SO(4), hv.SO(7), *POSES]
GROUPS = [*TURNING, hv.Rn(3), State]

CONSTRUCTORS = {
    **{f"{G}.from_params": (G.from_params, G.identity().params) for G in GROUPS},
    **{f"{G}.exp": (G.exp, np.ones(G.dof)) for G in GROUPS},
    **{f"{G}.from_matrix": (G.from_matrix, np.eye(G.matrix_size)) for G in GROUPS},
    "project": (lambda M: SO3.from_matrix(M, project=True), np.eye(3)),
    "from_quat": (SO3.from_quat, np.ones(4)),
    "from_euler": (lambda angles: SO3.from_euler("ZYX", angles), np.ones(3)),
    "from_xyangle": (SE2.from_xyangle, np.ones(3)),
    "from_parts": (lambda t: SE3.from_parts(rotation=SO3.identity(), translation=t), np.ones(3)),
    "from_vector": (hv.Sphere(3).from_vector, np.ones(3)),
    "plus": (lambda tau: SE3.identity() + tau, np.ones(6)),
}


def repeated(good, *batch):
    return np.broadcast_to(good, batch + np.shape(good)).copy()


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_wrong_shape_is_refused(name):
    make, good = CONSTRUCTORS[name]
    for bad in (np.ones((3, len(good) + 1)), good[..., :-1], 1.0, []):
        with pytest.raises(hv.InputError, match="shape"):
            make(bad)


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_number_that_is_not_finite_is_named(name):
    make, good = CONSTRUCTORS[name]
    for bad, entry in [(np.nan, 0), (np.inf, -1), (-np.inf, good.size // 2)]:
        batch = repeated(good, 37)
        batch[36].flat[entry] = bad
        with pytest.raises(hv.InputError, match=r"index 36: .*finite"):
            make(batch)
        with pytest.raises(hv.InputError, match="finite"):
            make(batch[36])


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_callers_array_is_neither_kept_nor_changed(name):
    make, good = CONSTRUCTORS[name]
    for given in (good.copy(), repeated(good, 3)):
        X = make(given)
        before = X.params.copy()
        assert (given == good).all()
        given[...] = 7
        assert_array_equal(X.params, before)


@pytest.mark.parametrize("bad", [None, "abc", [1, 2, 3j], [[1, 2, 3], [1, 2]], SO3.identity()], ids=repr)
def test_what_is_not_real_numbers_is_refused(bad):
    with pytest.raises(hv.InputError):
        SO3.exp(bad)


def test_zero_quaternion_is_named():
    q = np.ones((2, 5, 4))
    q[1, 3] = 0
    with pytest.raises(hv.InputError, match=r"index \(1, 3\): .*zero"):
        SO3.from_quat(q)
    with pytest.raises(hv.InputError, match=r"index 3: .*zero"):
        SE3.from_params(np.hstack([np.ones((5, 3)), q[1]]))


def test_fault_in_a_large_batch_is_named():
    q = np.ones((300_001, 4))
    q[[200_000, 300_000]] = 0
    with pytest.raises(hv.InputError, match="index 200000:"):
        SO3.from_quat(q)


@pytest.mark.parametrize("size", [1e-320, 1e-200, 1e-3, 1e200, 1e308])
def test_quaternion_of_any_size_is_normalised(size):
    assert_allclose(SO3.from_quat(np.full(4, size)).params, 0.5, rtol=1e-15)


@pytest.mark.parametrize("scale", [0, -1, np.nan])
def test_scale_must_be_positive(scale):
    with pytest.raises(hv.InputError, match="index 1"):
        Sim3.from_parts(scale=[1, scale])


@pytest.mark.parametrize("G", TURNING, ids=str)
def test_matrix_off_the_group_is_named(G, rng):
    good = G.random(5, rng).as_matrix()
    reflected, sheared, zero = good.copy(), good.copy(), good.copy()
    reflected[2, :, 0] *= -1
    sheared[2, :, 0] += 0.05 * sheared[2, :, 1]
    zero[2, : G.point_size] = 0
    for bad, cause in [(reflected, "reflection"), (sheared, "RᵀR = I"), (zero, "RᵀR = I")]:
        with pytest.raises(hv.InputError, match=f"index 2: .*{cause}"):
            G.from_matrix(bad)


@pytest.mark.parametrize("G", POSES, ids=str)
def test_transposed_pose_is_named(G, rng):
    M = G.random(5, rng).as_matrix()
    M[3] = M[3].T.copy()
    with pytest.raises(hv.InputError, match=r"index 3: .*transposed"):
        G.from_matrix(M)


def nearest(M):
    U, _, Vt = np.linalg.svd(M)
    U[..., -1] *= np.linalg.det(U @ Vt)[..., None]
    return U @ Vt


@pytest.mark.parametrize("digits", [3, 4, 6])
@pytest.mark.parametrize("G", [G for G in TURNING if G is not Sim3], ids=str)
def test_printed_matrix_is_projected(G, digits, rng):
    M, n = G.random(300, rng).as_matrix().round(digits), G.point_size
    result = G.from_matrix(M).as_matrix()
    assert_allclose(result[:, :n, :n], nearest(M[:, :n, :n]), rtol=0, atol=1e-14)
    assert_array_equal(result[:, :, n:], M[:, :, n:])


def test_printed_similarity_is_projected(rng):
    M = Sim3.random(300, rng).as_matrix().round(4)
    X = Sim3.from_matrix(M)
    assert_allclose(X.rotation.as_matrix(), nearest(M[:, :3, :3]), rtol=0, atol=1e-14)
    assert_allclose(X.scale, np.linalg.svdvals(M[:, :3, :3]).mean(1), rtol=1e-14)


@pytest.mark.parametrize("G", [SO2, SO3, hv.SO(4)], ids=str)
def test_any_matrix_is_projected_on_request(G, rng):
    M = rng.normal(size=(50, G.matrix_size, G.matrix_size))
    assert_allclose(G.from_matrix(M, project=True).as_matrix(), nearest(M), rtol=0, atol=1e-12)


def test_storage_and_tangent_order():
    q = Rotation.from_rotvec([0.1, 0.2, 0.3]).as_quat()
    R = SO3.from_quat(q)
    assert_allclose(SE3.from_parts(R, [1, 2, 3]).params, [1, 2, 3, *q])
    assert_allclose(SE23.from_parts(R, [1, 2, 3], [4, 5, 6]).params, [1, 2, 3, *q, 4, 5, 6])
    assert_allclose(Sim3.from_parts(R, [1, 2, 3], 4).params, [1, 2, 3, *q, 4])
    assert_array_equal(SE2.hat([1, 2, 3]), [[0, -3, 1], [3, 0, 2], [0, 0, 0]])
    assert_array_equal(SE3.hat(range(1, 7))[:3], [[0, -6, 5, 1], [6, 0, -4, 2], [-5, 4, 0, 3]])
    assert_array_equal(Sim3.hat(range(1, 8))[:3], [[7, -6, 5, 1], [6, 7, -4, 2], [-5, 4, 7, 3]])
    assert_array_equal(SE23.hat(range(1, 10))[:3], [[0, -6, 5, 7, 1], [6, 0, -4, 8, 2], [-5, 4, 0, 9, 3]])


@pytest.mark.parametrize("G", [SO2, SO3, hv.SO(4)], ids=str)
def test_random_rotations_are_uniform(G):
    """Under Haar measure each entry has mean 0, and variance 1/n."""
    R = G.random(20_000, rng=0).as_matrix()
    assert_allclose(R.mean(0), 0, atol=0.02)
    assert_allclose((R**2).mean(0), 1 / G.matrix_size, atol=0.01)
    assert_array_equal(G.random(20_000, rng=0).as_matrix(), R)


@pytest.mark.parametrize("G", [SE2, SE3, SE23, Sim3])
def test_a_matrix_may_lack_its_constant_rows(G, rng):
    X = G.random(3, rng=rng)
    top = X.as_matrix()[:, : G.point_size]
    assert G.from_matrix(top).approx_equal(X).all() and G.from_matrix(top[0].tolist()).approx_equal(X[0])


def test_a_projection_matrix_is_no_pose(rng):
    X = SE3.random(rng=rng)
    with pytest.raises(hv.InputError, match="a rotation has"):
        SE3.from_matrix(np.diag([500, 500, 1]) @ X.as_matrix()[:3])
    assert SE3.from_matrix(X.as_matrix()[:3] * [2, 2, 2, 1], project=True).approx_equal(X)


@pytest.mark.parametrize(
    ("G", "part"), [(SE3, "rotation"), (SE23, "rotation"), (Sim3, "rotation"), (State, "attitude")]
)
def test_from_parts_names_itself_and_the_part(G, part):
    with pytest.raises(hv.InputError) as error:
        G.from_parts(**{part: np.eye(3)})
    assert f"{G}.from_parts got ndarray for {part}; it needs SO3, such as SO3.from_matrix" in str(error.value)


@pytest.mark.parametrize("three", [np.int64(3), np.uint8(3), np.array(3)], ids=repr)
def test_a_size_may_be_any_integer(three):
    assert SE2.identity(three).shape == SE2.random(three).shape == SE2.identity().broadcast_to(three).shape == (3,)
    assert SE2.identity((three, 2)).reshape(2, three).shape == SE2.identity(np.array([2, 3])).shape == (2, 3)
    assert hv.SO(three) is SO3 and hv.SE(three) is SE3 and hv.Rn(three) is hv.Rn(3) and hv.Sphere(three).dof == 2
    assert SE2.stack([SE2.identity((1, 1, 1))] * 2, axis=three).shape == (1, 1, 1, 2)
    assert hv.Gaussian([0.0], 1).sample(three).shape == (3, 1)
    assert hv.mean(np.ones((1, 1, 1, 2, 5)), axis=three).shape == (1, 1, 1, 5)
    assert hv.Spline(SE2.identity(4), 0, 1, degree=three).end == 1


@pytest.mark.parametrize("shape", [2.0, -1, "3", None, np.array([1.5]), np.ones((1, 1), int)], ids=repr)
def test_a_size_that_is_no_whole_number_is_refused(shape):
    with pytest.raises(hv.InputError, match="whole numbers from 0"):
        SE2.identity(shape)
