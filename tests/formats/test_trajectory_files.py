from decimal import ROUND_HALF_UP, Decimal, localcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hatvee.errors import InputError
from hatvee.formats import ImuFile, TrajectoryFile, read_imu, read_trajectory, text, write_imu, write_trajectory

POSE = "4500000.123 2 3 0 0 0.6 0.8"
TUM = f"1403715529.112143517 {POSE}\n1403715529.112143517 {POSE}\n1403715529.2 {POSE}\n"
EUROC = "1403715524907143169,1,2,3,0.8,0,0,0.6\n1403715524912143105,1,2,3,0.8,0,0,0.6\n"
KITTI = "0.7071 -0.7071 0 1 0.7071 0.7071 0 2 0 0 1 3\n"


@pytest.mark.parametrize(
    "saved",
    [
        TUM,
        TUM.rstrip(),
        "\ufeff" + TUM.replace("\n", "\r\n"),
        TUM.replace(" ", ","),
        TUM.replace(" ", ", "),
        TUM.replace(" ", ";"),
        TUM.replace(" ", " \t"),
        TUM.replace(" ", ",").replace("\n", ",,\n,,,\n"),
        '"' + TUM.rstrip().replace(" ", '","').replace("\n", '"\n"') + '"',
        TUM.replace("\n", " # note\n\n"),
        "# ground truth\n# timestamp tx ty tz qx qy qz qw\n" + TUM,
        "Run 3\n\ntime x y z qx qy qz qw\n" + TUM,
        "%time,x,y,z,orientation.x,orientation.y,orientation.z,orientation.w\n" + TUM,
    ],
)
def test_tum_as_people_save_it(save, saved):
    file = read_trajectory(save(saved))
    assert file.stamps.tolist() == [1403715529112143517] * 2 + [1403715529200000000]
    assert file.positions.tolist() == [[4500000.123, 2, 3]] * 3
    assert file.rotations.tolist() == [[0, 0, 0.6, 0.8]] * 3


def test_stamps_are_exact(save, rng):
    spellings = ["0", "-0", ".5", "5.", "+1E3", "-1.5e-9", "4e-10", "5e-10", "0e999", "1e-999", "00012.0e+01"]
    spellings += ["-7e" + "0" * 40 + "1", "7e-" + "9" * 12, "1.e0"]
    for value in rng.uniform(-9e9, 9e9, 200) * 10.0 ** rng.integers(-20, 1, 200):
        spellings += [f"{value:.18e}", f"{value:.25f}", f"{value:.4f}", f"{value:.3E}", str(value)]
    stamps = read_trajectory(save("".join(f"{stamp} {POSE}\n" for stamp in spellings))).stamps
    with localcontext(prec=99):
        assert stamps.tolist() == [int((Decimal(s) * 10**9).to_integral(ROUND_HALF_UP)) for s in spellings]


def test_tum_with_stamps_in_nanoseconds(save):
    path = save(f"1403636579763555585.000000 {POSE}")
    with pytest.raises(InputError, match="line 1: .*time_unit"):
        read_trajectory(path, "tum")
    assert read_trajectory(path, "tum", time_unit="ns").stamps.tolist() == [1403636579763555585]
    assert read_trajectory(path).stamps.tolist() == [1403636579763555585]


@pytest.mark.parametrize("block", [1, 60, 10**5])
@pytest.mark.parametrize(
    "odd",
    [
        "{},1,2,3,4,5,6",
        " {}.0 ,1,2,3,4,5,6",
        '"{}",1,2,3,4,5,6,,',
        "\n\n \n{},1,2,3,4,5,6 # a bump",
        "{}e0,1,2,3,4,5,6",
    ],
)
def test_clean_and_untidy_blocks_give_the_same_rows(save, monkeypatch, block, odd):
    monkeypatch.setattr(text, "BLOCK", block)
    stamps = [1403715524907143169 + 5_000_001 * k for k in range(9)]
    rows = [(odd if k == 4 else "{},1,2,3,4,5,6").format(stamp) for k, stamp in enumerate(stamps)]
    imu = read_imu(save("An IMU\n\n#t [ns]\n" + "\n".join(rows) + "\n\n\n"))
    assert imu.stamps.tolist() == stamps
    assert np.hstack([imu.gyro, imu.accel]).tolist() == [[1, 2, 3, 4, 5, 6]] * 9
    assert imu.lines.tolist() == [4 + k + odd.count("\n") * (k >= 4) for k in range(9)]


def test_whole_nanoseconds_have_the_limits_of_any_stamp(save):
    assert read_imu(save("-5000000,1,2,3,4,5,6\n0,1,2,3,4,5,6")).stamps.tolist() == [-5_000_000, 0]
    for stamp, cause in (2**63 + 1, "291 years"), (2**64, "291 years"), (7.5, "not a whole number"):
        with pytest.raises(InputError, match=f"line 2: the stamp {stamp} is .*{cause}"):
            read_imu(save(f"0,1,2,3,4,5,6\n{stamp},1,2,3,4,5,6"), time_unit="ns")


def test_euroc_and_kitti_columns(save):
    file = read_trajectory(save(EUROC.replace("\n", ",4,5,6,7,8,9,10,11,12\n")), "euroc")
    assert file.stamps.tolist() == [1403715524907143169, 1403715524912143105]
    assert file.rotations[0].tolist() == [0, 0, 0.6, 0.8]
    assert (file.velocities[0].tolist(), file.biases[0].tolist()) == ([4, 5, 6], [7, 8, 9, 10, 11, 12])
    file = read_trajectory(save(KITTI), "kitti")
    assert (file.stamps, file.positions.tolist(), file.rotations[0, 0, 1]) == (None, [[1, 2, 3]], -0.7071)


@pytest.mark.parametrize(
    ("content", "format", "message"),
    [
        (EUROC, "tum", "line 1: .*EuRoC files count nanoseconds"),
        (EUROC, "kitti", "line 1: .*too short"),
        (TUM, "euroc", "line 1: .*TUM files count seconds"),
        (f"0 {POSE}\n1 {POSE}\n", "euroc", "line 1: .*TUM files count seconds"),
        (KITTI, "tum", "line 1: .*KITTI has 12"),
        (KITTI, "euroc", "line 1: .*KITTI has 12"),
        ("#t,x,y,z,q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []\n5,1,2,3,1,0,0,0", "tum", "header .* w x y z"),
        ("t x y z qw qx qy qz\n" + TUM, "tum", "header .* w x y z"),
        ("# t x y z qx qy qz qw\n" + EUROC, "euroc", "header .* x y z w"),
        ("1 0 0 0 1 10 20 30", "tum", "line 1: the quaternion has norm 37.4"),
        (TUM + "1 0 0 0 0 0 0 0", "tum", "line 4: the quaternion has norm 0"),
        (TUM + "1 nan 0 0 0 0 0 1", "tum", "line 4: 'nan' is not a finite"),
        (TUM + "1 0 0 0 0 0 1", "tum", "line 4: the line is too short"),
        (TUM + "t x y z a b c d", "tum", "line 4: 't' is not a number"),
        (f"#DIV/0! {POSE}\n" + TUM, "tum", "line 1: '#DIV/0!' is not a number"),
        (EUROC.replace(",2,", ",2 m,"), "euroc", "line 1: '2 m' is not a number"),
        ("x" + TUM, "tum", "line 1: 'x1403715529.112143517' is not a number"),
        (TUM.replace(".", ","), "tum", "line 1: '1403715529,112143517' has a decimal comma"),
        (TUM.replace(" ", ";").replace(".", ","), "tum", "line 1: .* has a decimal comma"),
        (TUM.replace(" ", ",").replace(".", ","), "tum", "line 1: .*decimal comma"),
        (EUROC.replace(",2,", ",,"), "euroc", "line 1: a field is empty"),
        (f"1.40372e+09 {POSE}\n" * 50, "tum", "too few digits"),
        (f"0.{'1' * 99} {POSE}", "tum", "line 1: .*longer than 64"),
        (KITTI.replace("1 3", "-1 3"), "kitti", "line 1: R is not a rotation"),
        ("1 0 0 0 1 0 0 0 1 5 6 7", "kitti", "line 1: R is not a rotation"),
        ("# nothing\n", "tum", "no rows"),
        (TUM, "imu", "format is 'imu'"),
    ],
)
def test_refusals(save, content, format, message):
    with pytest.raises(InputError, match=message):
        read_trajectory(save(content), format)


STAMPS = np.array([-1_500_000_001, -1, 0, 1, 1, 1403715524907143169, 9 * 10**18])


@pytest.mark.parametrize(("format", "extras"), [("tum", 0), ("euroc", 0), ("euroc", 1), ("euroc", 2)])
def test_round_trip(tmp_path, rng, format, extras):
    quaternions = rng.normal(size=(7, 4))
    quaternions /= np.linalg.norm(quaternions, axis=1, keepdims=True)
    more = [rng.normal(size=(7, 3)), rng.normal(size=(7, 6))][:extras]
    file = TrajectoryFile(STAMPS, 5.4e6 + rng.normal(size=(7, 3)), quaternions, *more)
    write_trajectory(tmp_path / "out", file, format)
    back = read_trajectory(tmp_path / "out", format)
    for name in ("stamps", "positions", "rotations", "velocities", "biases"):
        assert_array_equal(getattr(back, name), getattr(file, name))


def test_kitti_and_imu_round_trip(save, tmp_path, rng):
    out = tmp_path / "out"
    write_trajectory(out, read_trajectory(save(KITTI), "kitti"), "kitti")
    assert_array_equal(np.loadtxt(out), np.loadtxt([KITTI]))
    imu = ImuFile(STAMPS, *rng.normal(size=(2, 7, 3)))
    write_imu(out, imu)
    for name in ("stamps", "gyro", "accel"):
        assert_array_equal(getattr(read_imu(out), name), getattr(imu, name))


@pytest.mark.parametrize("stamps", [None, np.array([1.5]), np.array([1, 2]), np.array([2**63], np.uint64)])
def test_bad_stamps_are_not_written(tmp_path, stamps):
    with pytest.raises(InputError, match="the stamps"):
        write_trajectory(tmp_path / "out", TrajectoryFile(stamps, np.zeros((1, 3)), np.eye(4)[3:]))
    assert not list(tmp_path.iterdir())


def test_public_files_are_read_in_their_own_format_only(data):
    for path in [*(data / "trajectories").iterdir(), *(data / "calibration").iterdir()]:
        own = "kitti" if "KITTI" in path.name else "euroc" if path.name == "V102_groundtruth.csv" else "tum"
        table = np.loadtxt(path, delimiter="," if path.suffix == ".csv" else None)
        positions = table[:, 3::4] if own == "kitti" else table[:, 1:4]
        assert_array_equal(read_trajectory(path, own).positions, positions)
        assert_array_equal(read_trajectory(path).rotations, read_trajectory(path, own).rotations)
        for other in {"tum", "kitti", "euroc"} - {own}:
            with pytest.raises(InputError):
                read_trajectory(path, other)


def test_public_imu_log(data):
    path = data / "imu/euroc_V102_imu0.csv"
    imu = read_imu(path)
    assert imu.stamps.tolist() == [int(line.split(",")[0]) for line in path.read_text().splitlines()[1:]]
    assert_array_equal(np.hstack([imu.gyro, imu.accel]), np.loadtxt(path, delimiter=",")[:, 1:])
