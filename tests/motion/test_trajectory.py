import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm

import hatvee as hv
from hatvee import SE2, SE3, SE23, SO2, SO3, Trajectory

EPOCH = 1403715529.0


def walk(group, n, rng):
    times = np.cumsum(rng.uniform(0.05, 0.15, n))
    return Trajectory(times, hv.integrate(group.random(rng=rng), rng.normal(size=(n - 1, group.dof)), 0.2))


def test_at_follows_geodesics_and_is_differentiable(G, rng):
    times, v = np.array([1, 2, 2.5, 4]), 0.3 * rng.normal(size=(3, G.dof))
    path = Trajectory(times, hv.integrate(G.random(rng=rng), v, np.diff(times)))
    t, k = np.array([1, 1.3, 2, 2.4, 3, 4]), np.array([0, 0, 1, 1, 2, 2])
    expected = path.poses[k].as_matrix() @ expm(G.hat(v[k] * (t - times[k])[:, None]))
    assert_allclose(path.at(t).as_matrix(), expected, atol=1e-12)
    assert path.at(t.reshape(2, 3)).shape == (2, 3)
    assert path.at([]).shape == (0,)

    def pose(t: hv.Scalar):
        return path.at(t)

    value, slope = hv.value_and_jacobian(pose)(t)
    assert_allclose(value.as_matrix(), expected, atol=1e-12)
    assert_allclose(slope, v[k], atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_at_keeps_its_digits_at_epoch_sized_times(dtype):
    path = Trajectory(EPOCH + np.arange(4) / 128, SO2.from_angle(np.arange(4, dtype=dtype)))
    t = EPOCH + 2.0**-7 + 2.0**-22
    for found in path.at(t), hv.jit(lambda t: path.at(t))(t):
        assert_allclose(found.log(), 1 + 2.0**-15, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("t", [-0.001, 2.001, np.nan, np.inf])
def test_at_never_extrapolates(t):
    path = Trajectory([0, 2], SO3.identity(2))

    def pose(t: hv.Scalar):
        return path.at(t)

    for call in pose, hv.jit(pose), hv.jacobian(pose):
        with pytest.raises(hv.InputError, match=f"the time {t} at index 1; it must be from 0.0 to 2.0"):
            call(np.array([1, t]))


def offset_problem(start):
    """The angle grows as t³, so the first full step from t = 0.2 lands far past the end."""
    t = np.linspace(0, 1.2, 121)
    path, problem = Trajectory(EPOCH + t, SO2.from_angle(t**3)), hv.Problem()
    d = problem.variable(np.array([start]))
    problem.add(lambda d: path.at(EPOCH + d[0]) - SO2.from_angle(1.0), d)
    return problem, d


def test_a_solve_rejects_a_step_past_the_end_and_looks_up_afresh():
    problem, d = offset_problem(0.2)
    assert_allclose(problem.solve()[d], 1, atol=1e-6)


def test_a_solve_that_starts_past_the_end_says_so():
    with pytest.raises(hv.InputError, match="nothing is extrapolated"):
        offset_problem(2.0)[0].solve()


def test_repeated_and_unordered_times():
    path = Trajectory([2, 0, 1, 1, 2], SO2.from_angle([1.5, 0, 0.5, 1, 2]))
    assert path.times.tolist() == [0, 1, 1, 2, 2]
    assert_allclose(path.at([0.5, 1, 1.5, 2]).log().ravel(), [0.25, 1, 1.25, 2])
    assert_allclose(hv.jacobian(lambda t: path.at(t))(2.0), 0.5)
    assert path.pair(path)[1].poses.approx_equal(path.poses).all()
    assert_allclose(path[:1].at(0).log(), 0)


def test_a_trajectory_keeps_its_own_rows_and_pickles(rng):
    times = np.arange(5.0)
    path = Trajectory(times, SE23.random(5, rng))
    times[:] = 0
    hv.jit(lambda t: path.at(t))(0.5)
    copy = pickle.loads(pickle.dumps(path))[path.times > 1]
    assert copy.times.tolist() == [2, 3, 4]
    assert (copy.velocities == path.poses[2:].velocity).all()
    assert not copy.times.flags.writeable


@pytest.mark.parametrize("format", ["tum", "euroc", "kitti"])
def test_files_lose_nothing(format, tmp_path, rng):
    stamps = 1403715529112143517 + 5_000_001 * np.array([0, 1, 1, 2, 3])
    poses = SE3.from_parts(SO3.random(5, rng), [4500000.123, 5.4e6, 1] + rng.normal(size=(5, 3)))
    Trajectory.from_stamps(stamps, poses).write(tmp_path / "path", format)
    back = Trajectory.read(tmp_path / "path", format)
    assert (back.stamps == (np.arange(5) * 10**9 if format == "kitti" else stamps)).all()
    assert (back.poses.translation == poses.translation).all()
    assert abs(back.poses - poses).max() < 2e-15


def test_reading_passes_the_unit_sorts_and_takes_two_decimals(tmp_path, rng):
    (tmp_path / "a").write_text("1403715529200 2 0 0 0 0 0 1\r\n1403715529100 1 0 0 0 0 0.71 0.71\r\n")
    path = Trajectory.read(tmp_path / "a", time_unit="ms")
    assert path.times.tolist() == [1403715529.1, 1403715529.2]
    assert_allclose(path.poses[0].params, [1, 0, 0, 0, 0, 0.5**0.5, 0.5**0.5])
    assert path.shift(-EPOCH).times.tolist() == [0.1, 0.2]

    poses = SE3.random(500, rng)
    np.savetxt(tmp_path / "b", poses.as_matrix()[:, :3].reshape(-1, 12), "%.2f")
    assert abs(Trajectory.read(tmp_path / "b", "kitti").poses - poses).max() < 0.01


def test_planar_poses_and_velocities_are_written(tmp_path, rng):
    Trajectory([0], SE2.from_xyangle([[1, 2, 0.5]])).write(tmp_path / "a")
    assert Trajectory.read(tmp_path / "a").poses.approx_equal(SE3.from_parts(SO3.exp([0, 0, 0.5]), [1, 2, 0]))
    states = SE23.random(3, rng)
    Trajectory(range(3), states).write(tmp_path / "b", "euroc")
    assert (Trajectory.read(tmp_path / "b", "euroc").velocities == states.velocity).all()


def test_euroc_ground_truth_survives_a_round_trip(data, tmp_path):
    path = Trajectory.read(data / "trajectories/V102_groundtruth.csv", "euroc")[::10]
    path.write(tmp_path / "a", "euroc")
    back = Trajectory.read(tmp_path / "a", "euroc")
    assert back.stamps[0] == 1403715524907143168
    assert all((getattr(back, name) == getattr(path, name)).all() for name in ("stamps", "velocities", "biases"))


@pytest.mark.parametrize("group", [SE2, SE3, SE23, hv.SE(4)], ids=repr)
@pytest.mark.parametrize("scale", [1.0, 2.5])
def test_alignment_undoes_a_similarity(group, scale, rng):
    path, T = walk(group, 30, rng), group.random(rng=rng)
    R, t = path.poses.rotation, path.poses.translation
    far = T.apply(scale * t) + 5e6
    truth = Trajectory(path.times + 0.004, group.from_parts(T.rotation @ R, far))[5:]
    aligned = path.align(truth, scale=scale != 1)
    assert_allclose(aligned.poses.translation, far, rtol=0, atol=1e-8)
    assert_allclose(path.alignment(truth, scale=True).scale, scale)
    assert aligned.absolute_error(truth).rotation_rmse < 1e-8
    if group is SE23:
        assert_allclose(aligned.velocities, scale * T.rotation.apply(path.velocities), atol=1e-7)


@pytest.mark.parametrize(
    ("estimate", "reference", "formats", "scale", "rmse"),
    [
        ("freiburg1_xyz-rgbdslam.txt", "freiburg1_xyz-groundtruth.txt", ("tum", "tum"), False, 0.013470),
        ("fr2_desk_ORB_kf_mono.txt", "fr2_desk_groundtruth.txt", ("tum", "tum"), True, 0.007729),
        ("KITTI_00_ORB.txt", "KITTI_00_gt.txt", ("kitti", "kitti"), False, 1.303450),
        ("V102.txt", "V102_groundtruth.csv", ("tum", "euroc"), False, 0.091727),
    ],
)
def test_absolute_errors_match_evo(data, estimate, reference, formats, scale, rmse):
    path, truth = map(Trajectory.read, (data / "trajectories" / name for name in (estimate, reference)), formats)
    assert_allclose(path.align(truth, scale).absolute_error(truth).translation_rmse, rmse, rtol=1e-4)


def test_relative_errors_are_those_of_the_matrices(rng):
    truth = Trajectory(np.arange(40) / 10, hv.integrate(SE3.identity(), [[5, 0, 0, 0, 0, 0.1]] * 39, 0.1))
    path = Trajectory(truth.times, SE3.random(rng=rng) @ (truth.poses + 0.05 * rng.normal(size=(40, 6))))
    P, Q, inv = path.poses.as_matrix(), truth.poses.as_matrix(), np.linalg.inv
    E = inv(inv(Q[:-4]) @ Q[4:]) @ (inv(P[:-4]) @ P[4:])
    for delta, unit in (4, "frames"), (0.4, "seconds"), (2, "metres"):
        errors = path.relative_error(truth, delta, unit)
        assert_allclose(errors.translation, np.linalg.norm(E[:, :3, 3], axis=1))
        assert_allclose(errors.rotation, np.arccos((np.trace(E, axis1=1, axis2=2) - 2) / 2))
        assert (errors.times == truth.times[:-4]).all()


def test_the_plot_is_saved_and_its_title_stays_text(tmp_path, rng):
    truth = walk(SE3, 50, rng)
    path = Trajectory(truth.times, SE3.exp([0.3, 0.4, 0, 0, 0, 0]) @ truth.poses)
    figure = path.plot(tmp_path / "a.png", reference=truth, title=r"$\nonsense{$ run")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert_allclose(figure.axes[1].lines[0].get_ydata(), 0.5)
    with pytest.raises(hv.InputError, match="must end in one of"):
        path.plot(tmp_path / "a.docx")


STILL = Trajectory([0, 1, 2], SE3.identity(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Trajectory([0, 1], SE3.identity(3)), r"for 2 times they must have shape \(2,\)"),
        (lambda: Trajectory([], SE3.identity(0)), "n > 0"),
        (lambda: Trajectory([0, np.nan], SE3.identity(2)), "times has nan at index 1"),
        (lambda: Trajectory([1403715529112143517], SE3.identity(1)), "must count seconds"),
        (lambda: Trajectory([0], np.eye(4)[None]), "poses has the type ndarray"),
        (lambda: Trajectory.from_stamps([0.5], SE3.identity(1)), "integers of nanoseconds"),
        (lambda: STILL[1], r"path.poses\[k\]"),
        (lambda: STILL.shift(1e10), "291 years"),
        (lambda: STILL.pair(STILL.shift(0.25)), "the nearest are 0.25 s apart"),
        (lambda: STILL.align(STILL.poses), "must be a Trajectory"),
        (lambda: STILL.align(STILL, scale=True), "a scale needs motion"),
        (lambda: STILL.align(Trajectory([0], SE2.identity(1))), "SE3 cannot be aligned to SE2"),
        (lambda: STILL.absolute_error(Trajectory([0], SE2.identity(1))), "both in one SE"),
        (lambda: STILL.relative_error(STILL, 5), "no two paired poses are 5 frames apart"),
        (lambda: STILL.relative_error(STILL, 1, "miles"), "the unit is 'miles'"),
        (lambda: Trajectory([0], SO3.identity(1)).write("unwritten"), "holds SE2, SE3 or SE23"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(hv.InputError, match=message):
        call()


def test_a_float32_argument_does_not_round_an_epoch_sized_time_silently():
    path = Trajectory(EPOCH + np.array([-200, 200]), SO2.from_angle([0, 1]))
    error, X = hv.jit(lambda X, t: path.at(t) - X), SO2.identity().astype(np.float32)
    assert_allclose(error(X, EPOCH + 20.0), [0.55], rtol=1e-6)
    with pytest.raises(hv.InputError, match="float32"):
        error(X, np.float32(EPOCH))


def test_it_takes_a_list_of_poses_and_cannot_be_changed():
    path = Trajectory([0, 2], [SO2.from_angle(0.0), SO2.from_angle(1.0)])
    assert_allclose(hv.jacobian(path.at)([0.5, 1, 1.5]), [[0.5]] * 3)
    with pytest.raises(AttributeError, match="poses cannot be set"):
        path.poses = path.poses.inverse()


def test_alignment_by_the_first_pose(rng):
    path = walk(SE3, 20, rng)
    truth = Trajectory(path.times, SE3.random(20, rng))[3:]
    expected = truth.poses[0].as_matrix() @ np.linalg.inv(path.poses[3].as_matrix()) @ path.poses.as_matrix()
    assert_allclose(path.align(truth, origin=True).poses.as_matrix(), expected, atol=1e-12)
    assert path.align(truth, scale=True, origin=True).poses[3].approx_equal(truth.poses[0])


@pytest.mark.parametrize("length", [0, 10])
def test_rotations_settle_what_a_straight_path_leaves_open(length, rng):
    line = np.outer(np.linspace(0, length, 20), [1, 2, 3])
    truth = Trajectory(range(20), SE3.from_parts(SO3.random(20, rng), line))
    errors = Trajectory(truth.times, SE3.random(rng=rng) @ truth.poses).align(truth).absolute_error(truth)
    assert errors.translation_rmse < 1e-12 and errors.rotation_rmse < 1e-12


def test_positions_alone(rng):
    path = walk(SE3, 30, rng)
    rtk = Trajectory(path.times, hv.Rn(3).exp(SE3.random(rng=rng).apply(2 * path.poses.translation)))
    for estimate, reference in (path, rtk), (rtk, path):
        errors = estimate.align(reference, scale=True).absolute_error(reference)
        assert errors.translation_rmse < 1e-12 and errors.rotation is None
    steps = np.linalg.norm(np.diff(path.poses.translation, axis=0), axis=1)
    assert_allclose(path.relative_error(rtk).translation, steps)
    with pytest.raises(hv.InputError, match="has no rotations"):
        errors.rotation_summary  # noqa: B018
    with pytest.raises(hv.InputError, match="has no rotations"):
        path.align(rtk, origin=True)


def test_rotations_alone(rng):
    truth = walk(SE3, 30, rng)
    attitude = Trajectory(truth.times, SO3.random(rng=rng) @ truth.poses.rotation + 0.05 * rng.normal(size=(30, 3)))
    best = (truth.poses.rotation.as_scipy() * attitude.poses.as_scipy().inv()).mean()
    assert_allclose(attitude.alignment(truth).transform.as_matrix(), best.as_matrix(), atol=1e-12)
    errors = attitude.align(truth).absolute_error(truth)
    assert errors.translation is None and 0.05 < errors.rotation_rmse < 0.12
    assert attitude.relative_error(truth).rotation_rmse < 0.2
    assert truth.align(attitude, origin=True).absolute_error(attitude).rotation[0] < 1e-12
    assert len(attitude.plot().axes) == len(attitude.plot(reference=truth).axes) == 1


@pytest.mark.parametrize("count", [1, 6, 7])
def test_the_summary(count, rng):
    e = rng.random(count)
    summary = hv.PoseErrors(np.arange(count), e, 2 * e).translation_summary
    assert_allclose(summary, [np.linalg.norm(e) / count**0.5, e.mean(), np.median(e), e.std(), e.min(), e.max()])


def test_the_spellings_of_metres(rng):
    path = walk(SE3, 50, rng)
    starts = [path.relative_error(path, 2, unit).times.tolist() for unit in ("metres", "meters", "m")]
    assert starts[0] == starts[1] == starts[2]


def test_frames_are_not_seconds(tmp_path, rng):
    timed = walk(SE3, 30, rng)
    timed.write(tmp_path / "a", "kitti")
    frames = Trajectory.read(tmp_path / "a")
    assert repr(frames.align(frames)[2:]) == "<Trajectory of 28 SE3, from frame 2 to 29>"
    assert frames.plot().axes[1].get_xlabel() == frames.plot(reference=frames).axes[-1].get_xlabel() == "frame"
    assert frames.absolute_error(timed).translation.tolist() == [0] * 30
    assert len(frames.relative_error(timed, 1, "s").times) == len(timed.relative_error(timed, 1, "s").times)
    with pytest.raises(hv.InputError, match="one trajectory has no times"):
        frames.pair(timed[1:])
    with pytest.raises(hv.InputError, match="have no times"):
        frames.relative_error(frames, 1, "seconds")


def test_what_is_stored_names_no_class(rng):
    path = Trajectory.from_frames(SE3.random(4, rng), [0, 2, 5, 6])
    errors = path.relative_error(path)
    log = hv.ImuLog(path.times, *rng.normal(size=(2, 4, 3)), path.stamps)
    for stored in path, errors, errors.rotation_summary, path.alignment(path), log:
        pickled = pickle.dumps(stored)
        assert b"hatvee.motion" not in pickled and repr(pickle.loads(pickled)) == repr(stored)
