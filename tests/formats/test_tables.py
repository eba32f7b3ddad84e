"""Tables as real systems write them: a header or the file's own evidence decides, and a doubt is refused."""

import bz2
import gzip
import lzma

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import hatvee as hv
from hatvee import SE3, SO3, ImuLog, Trajectory, formats
from hatvee.formats.text import MAX_LINE

START = 1_700_000_000_000_000_000
STAMPS = START + 50_000_000 * np.arange(4)
POSITIONS = np.array([[0, 0, 0], [0.1, 0.2, 0.3], [0.2, 0.3, 0.5], [0.4, 0.5, 0.6]]) + 1
ANGLES = np.array([[0.1, 0.2, 0.3], [0.2, 0.1, 0.5], [0.3, -0.1, 0.7], [0.4, -0.2, 0.9]])
ROTATIONS = Rotation.from_euler("xyz", ANGLES)
COLUMNS = {
    "ns": STAMPS,
    "us": STAMPS // 1000,
    "ms": STAMPS // 10**6,
    "s": [f"1700000000.{5 * k:02}" for k in range(4)],
    "sec": STAMPS // 10**9,
    "nsec": STAMPS % 10**9,
    "usec": STAMPS % 10**9 // 1000,
    "state": ["RTK fixed", "waiting for a fix", "", "fixed"],
    "late": STAMPS + 1_000_000,
    "n": range(4),
    "map": ["map"] * 4,
    "blank": ["", "7", "", ""],
    **dict(zip("xyz", POSITIONS.T, strict=True)),
    **dict(zip(["X", "Y", "Z"], 1000 * POSITIONS.T, strict=True)),
    **dict(zip(["xft", "yft", "zft"], POSITIONS.T / 0.3048, strict=True)),
    **dict(zip(["qx", "qy", "qz", "qw"], ROTATIONS.as_quat().T, strict=True)),
    **dict(zip(["roll", "pitch", "yaw"], np.degrees(ANGLES).T, strict=True)),
}
W_LAST = "x y z qx qy qz qw"
W_FIRST = "x y z qw qx qy qz"


def table(names, delimiter=" ", header=""):
    rows = zip(*(COLUMNS[name] for name in names.split()), strict=True)
    return (header and header + "\n") + "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def assert_is_the_path(path):
    assert_array_equal(path.stamps, STAMPS)
    assert_allclose(path.poses.translation, POSITIONS)
    assert_allclose(path.poses.rotation.as_matrix(), ROTATIONS.as_matrix(), atol=1e-12)


ROSTOPIC = "%time,field.header.seq,field.header.stamp,field.header.frame_id," + ",".join(
    [f"field.pose.pose.position.{axis}" for axis in "xyz"] + [f"field.pose.pose.orientation.{axis}" for axis in "xyzw"]
)
READABLE = {
    "TUM": table(f"s {W_LAST}"),
    "TUM in ms": table(f"ms {W_LAST}"),
    "TUM in us": table(f"us {W_LAST}", ","),
    "ORB-SLAM3": table(f"ns {W_LAST}").replace("000 ", "000.000000 "),
    "VINS-Mono": table(f"ns {W_FIRST} x y z", ",").replace("\n", ",\n"),
    "EuRoC from a spreadsheet": table(f"ns {W_FIRST}", ";").replace("\n", "\r\n"),
    "OpenVINS": table(f"s {W_LAST} n n n n", header="# timestamp(s) tx ty tz qx qy qz qw Pr11 Pr12 Pr13 Pr22"),
    "a label": table(f"s {W_FIRST} n n", header="# format: timestamp tx ty tz qw qx qy qz a b\n# run 3"),
    "a sentence": table(f"s {W_FIRST}", header="# the columns are t x y z qw qx qy qz"),
    "words": table(f"s {W_FIRST}", header="# time, position (x y z), quaternion (w x y z)"),
    "a remark": table(f"s {W_LAST}", header="# time in s, x y z in m"),
    "a remark with names": table(f"s {W_FIRST}", header="# time in s, x y z in m, then qw qx qy qz"),
    "another name for z": table(f"s {W_LAST}", ",", "t,x,y,height,qx,qy,qz,qw"),
    "quoted text": table(f"s map {W_FIRST}", ",", "t,note,x,y,z,qw,qx,qy,qz").replace("map", '"a, b; c"'),
    "a prefix": table(f"s {W_FIRST}", ",", "time,cam_x,cam_y,cam_z,cam_qw,cam_qx,cam_qy,cam_qz"),
    "PlotJuggler": table(f"s n {W_LAST}", ",", "__time,seq," + ROSTOPIC.split(",", 4)[4].replace("field.", "/odom/")),
    "bare axes": table(f"s {W_FIRST}", ",", "t,x,y,z,w,x,y,z"),
    "unknown names": table(f"s {W_LAST}", ",", "when,x,y,z,a,b,c,d"),
    "rostopic": table(f"late n ns map {W_LAST}", ",", ROSTOPIC),
    "pandas": table(f"n s {W_FIRST} blank", ",", ",Time,PosX,PosY,PosZ,QuatW,QuatX,QuatY,QuatZ,fix"),
    "q0": table(f"us {W_FIRST}", ",", "timestamp,x,y,z,q[0],q[1],q[2],q[3]"),
    "split stamps": table(f"sec nsec {W_LAST}", ",", "sec,nanosec,x,y,z,qx,qy,qz,qw"),
    "split stamps in words": table(f"sec nsec {W_LAST}", ",", "Seconds,NanoSeconds,x,y,z,qx,qy,qz,qw"),
    "split microseconds": table(f"sec usec {W_LAST}", ",", "stamp (s),stamp (us),x,y,z,qx,qy,qz,qw"),
    "a latency": table(f"s blank {W_LAST} n", ",", "time,solve_time_ms,x,y,z,qx,qy,qz,qw,T"),
    "the fraction first": table(f"nsec sec {W_LAST}", ",", "stamp/nanosec,stamp/sec,x,y,z,qx,qy,qz,qw"),
    "the time twice": table(f"sec ms {W_LAST}", ",", "time_s,time_ms,x,y,z,qx,qy,qz,qw"),
    "a temperature": table(f"ms {W_LAST} n", ",", "millis,x,y,z,qx,qy,qz,qw,T"),
    "a remark on the time": table(f"s {W_LAST}", ",", "t (ROS time),x,y,z,qx,qy,qz,qw"),
    "metadata": table(f"s {W_LAST}", " ", f"# t {W_LAST}\n# accuracy: 1 mm\n# 1 ms\n# country: US"),
    "metadata that looks like rows": table(f"s {W_LAST}", " ", "gyro x = 1 y = 2 z = 3\nacc x = 4 y = 5 z = 6"),
    "a sentence with brackets": table(f"s {W_LAST}", " ", "# exported from Vicon Tracker (mm) and converted to metres"),
    "units in a comment": table("s X Y Z roll pitch yaw", " ", "# units: mm, deg\n# t x y z roll pitch yaw"),
    "OptiTrack's unit": table("s X Y Z qx qy qz qw", ",", "Take Name,a,Length Units,Millimeters,Space,Global"),
    "commas and tabs": table(f"s {W_LAST} n", ",\t", "t x y z qx qy qz qw fix".replace(" ", ",\t")),
    "a tab after the mark": table(f"s {W_LAST} n", "\t", "# t x y z qx qy qz qw".replace(" ", "\t")),
    "a tab after the names": table(f"n s {W_LAST}", "\t", "id t x y z qx qy qz qw ".replace(" ", "\t")),
    "an epoch": table(f"ms {W_LAST}", ",", "time (unix ms),x,y,z,qx,qy,qz,qw"),
    "mostly text": table(f"map s {W_LAST}" + " state" * 9, ",", "robot,t,x,y,z,qx,qy,qz,qw" + ",note" * 9),
    "text between tabs": table(
        f"s state blank {W_LAST} n", "\t", "t state note x y z qx qy qz qw n".replace(" ", "\t")
    ),
    "nothing before a tab": table(f"blank s {W_LAST} n", "\t", "note t x y z qx qy qz qw n".replace(" ", "\t")),
    "w first by an unknown name": table(f"s {W_FIRST}", ",", "Time,PosX,PosY,PosZ,AttW,AttX,AttY,AttZ"),
    "a real part": table(f"s {W_FIRST}", ",", "t,x,y,z,real,i,j,k"),
    "units on unknown names": table("s X Y Z qx qy qz qw", ",", "t,tool_x_mm,tool_y_mm,tool_z_mm,a,b,c,d"),
    "one unit for a vector": table("s X Y Z roll pitch yaw", " ", "# time x y z (mm) roll pitch yaw (deg)"),
    "a short row of units": table("s qx qy qz qw xft yft zft", " ", "t qx qy qz qw x y z\ns ft ft ft"),
    "a unit in a remark": table(f"s {W_LAST}", " ", f"# t {W_LAST}\n# accuracy about 2 cm from RTK base station"),
    "units": table("ms roll pitch yaw X Y Z", ";", "Time [ms];Roll (°);Pitch (°);Yaw (°);x_mm;y_mm;z_mm"),
    "a row of units": table(
        "us X Y Z roll pitch yaw", "\t", "t\tx\ty\tz\troll\tpitch\tyaw\nµs\tmm\tmm\tmm\tdeg\tdeg\tdeg"
    ),
}


@pytest.mark.parametrize("name", READABLE)
def test_poses_are_read_with_no_option(save, name):
    assert_is_the_path(Trajectory.read(save(READABLE[name])))


def test_a_named_format_settles_whole_nanoseconds_with_spaces(save):
    assert_is_the_path(Trajectory.read(save(table(f"ns {W_FIRST}")), "euroc"))


def test_columns_and_units_serve_the_rest(save):
    file = save(table("map qw qx qy qz X Y Z us n n", ","))
    assert_is_the_path(Trajectory.read(file, columns="_ qw qx qy qz x[mm] y[mm] z[mm] t", time_unit="us"))
    file = save(table("s X Y Z qw qx qy qz", ",", "t,x [mm],y [mm],z [mm],qx,qy,qz,qw"))
    assert_is_the_path(Trajectory.read(file, columns=["t", *W_FIRST.split()]))


def test_listed_columns_may_split_the_stamp(save):
    assert_is_the_path(Trajectory.read(save(table(f"sec nsec map {W_LAST}", ",")), columns=f"sec nanosec _ {W_LAST}"))


def test_a_row_of_units_serves_listed_columns(save):
    file = save(table("s X Y Z qx qy qz qw", ",", "Zeit,a,b,c,d,e,f,h\ns,mm,mm,mm,-,-,-,-"))
    assert_is_the_path(Trajectory.read(file, columns=f"t {W_LAST}"))


def test_positions_or_rotations_alone(save):
    positions = Trajectory.read(save(table("s x y z n n n n", ",", "time,east,north,up,sde,sdn,sdu,fix")))
    assert type(positions.poses) is hv.Rn(3) and (positions.poses.params == POSITIONS).all()
    rotations = Trajectory.read(save(table("s qw qx qy qz")), columns="t qw qx qy qz")
    assert type(rotations.poses) is SO3
    assert_allclose(rotations.poses.as_matrix(), ROTATIONS.as_matrix(), atol=1e-12)
    planar = Trajectory.read(save("t x y theta angular_z pitch_rate\n0.5 1 2 0.25 3 4"))
    assert planar.poses.approx_equal(SE3.from_parts(SO3.exp([0, 0, 0.25]), [1, 2, 0]))


ORB_SLAM3 = f"{START}.000000 0 0 0 0 0 0 1\n{START + 10**8}.000000 1 0 0 0 0 0.6 0.8\n"
VINS_MONO = f"{START},0,0,0,1,0,0,0,\n{START + 10**8},1,0,0,0.8,0,0,0.6,\n"


@pytest.mark.parametrize("content", [ORB_SLAM3, VINS_MONO, ORB_SLAM3.replace(" ", "\t"), VINS_MONO.replace(",", "\t")])
def test_an_estimator_starts_at_the_identity(save, content):
    assert_allclose(Trajectory.read(save(content)).poses.rotation.as_quat(), [[0, 0, 0, 1], [0, 0, 0.6, 0.8]])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (ORB_SLAM3, {"format": "euroc"}, "EuRoC has commas"),
        (VINS_MONO, {"format": "tum", "time_unit": "ns"}, "EuRoC has commas"),
        (ORB_SLAM3.replace(" ", ","), {}, "w first or last.*columns='t x y z qx qy qz qw'.*columns='t x y z qw"),
        ("0.0 0 0 0 1 0 0 0\n0.1 1 0 0 0.8 0 0 0.6", {}, "w first or last"),
        (table(f"ns {W_LAST}", "\t"), {}, "w first or last"),
        (table(f"ns {W_FIRST}"), {}, "w first or last"),
        (table(f"s {W_LAST} x y z"), {}, "w first or last"),
        ("0,1,2,3,1,0,0,0\n50000000,1,2,3,1,0,0,0", {}, "could be s or ns; give time_unit"),
        (f"1.4E+18,{'1,' * 4}0,0,0\n" * 5, {}, "too few digits"),
        (table("s x y z"), {}, "'t x y z' or 't x y yaw'"),
        (table(f"s {W_LAST} n"), {}, "line 1: .*9 numbers.*give columns"),
        (table("s x y z", ",", "time,lat,lon,alt"), {}, "latitudes"),
        (table("s x y z", ",", "week,x,y,z"), {}, "no column as the time"),
        (table("s x y z", ",", "t,x [yd],y [yd],z [yd]"), {}, "the unit 'yd'"),
        (table("s x y z", ",", "t,x,y,z\n[s],[in],[in],[in]"), {}, "the unit 'in'"),
        (table("s x y z", ",", "t [min],x,y,z"), {}, "the unit 'min'"),
        (table("us x y z", ",", "t [µs],x,y,z").encode("cp1252"), {}, "which must be one of s, ms"),
        (table("s x y yaw", ",", "t,x,y,yaw\ns,m,m,°").encode("cp1252"), {}, "which must be one of rad, deg"),
        (table("s x y z", ",", "t,x [m],y,z [mm]"), {}, "y has no unit"),
        (table("sec ms x y z", ",", "sec,usec,x,y,z"), {}, "no fraction of a second"),
        (table(f"s {W_LAST}", ",", "t,gps_lat,gps_lon,gps_alt,qx,qy,qz,qw"), {}, "latitudes"),
        (table(f"s {W_LAST}", ",", "t,north,east,down,qx,qy,qz,qw"), {}, "not the next column as z"),
        (table("s z x y", ",", "t,GpsAltitude,x,y"), {}, "not 'GpsAltitude' as z"),
        (table("s roll pitch yaw", ",", "t,roll_angle,pitch_angle,yaw"), {}, "not 'roll_angle' as roll"),
        (table("s x y z qx qy qz qw n", ",", "t,pos_n,pos_e,pos_d,qx,qy,qz,qw,fix"), {}, "not 'pos_n' as x"),
        (table("n s x y z", " ", "t x y z"), {}, "4 names .* 5 fields, so the first may be the number of the row"),
        (table("s state n x y z", " ", "t state sats x y z"), {}, "6 names .* 7 fields"),
        (table("s n x y z n", " ", "t frame id x y z speed"), {}, "7 names .* 6 fields"),
        ("x y solve_time\n" + "".join(f"{k} 0 0.{k * 37 % 100:02}\n" for k in range(99)), {}, "is not the time"),
        (table("s x y z", ",", "t,x,y,height"), {}, "not the next column as z"),
        (table("s x y z qx qy qz", ",", "t,x,y,z,qx,qy,qz"), {}, "only qx qy qz of a rotation"),
        (table("s x y z qx qy qz", ",", "t,x,y,z,phi,theta,psi"), {}, "only roll of a rotation"),
        ('t,x,y,z\n1,"0,5",2,3', {}, "'0,5' has a decimal comma"),
        (table("s x y yaw", ",", "t,x,y,yaw"), {}, "degrees or radians"),
        (READABLE["rostopic"] + "1,2,3,map,1,2", {}, "line 6: the line is too short"),
        (READABLE["TUM"], {"columns": "t x y z qx qy qz"}, "no vector only in part"),
        (READABLE["TUM"], {"columns": "t x y zed"}, "columns has 'zed'"),
        (READABLE["TUM"], {"columns": "t x x"}, "twice"),
        (READABLE["TUM"], {"columns": f"_ t {W_LAST}"}, "too short.*9 columns are named"),
        (READABLE["TUM"], {"time_unit": "days"}, "time_unit is 'days'"),
        (READABLE["TUM"], {"topic": "/odom"}, "takes no topic"),
    ],
)
def test_a_doubt_about_poses_is_refused(save, content, options, message):
    with pytest.raises(hv.InputError, match=message):
        Trajectory.read(save(content), **options)


@pytest.mark.parametrize("format", ["tum", "euroc", "kitti"])
@pytest.mark.parametrize("times", [[0.0], [0, 0.001, 0.002], [0, 86_400, 172_800]])
def test_what_is_written_is_read_with_no_format(tmp_path, format, times):
    half_turns = SE3.from_parts(SO3.from_quat([[1, 0, 0, 0]] * len(times)))
    Trajectory(times, half_turns).write(tmp_path / "path", format)
    back = Trajectory.read(tmp_path / "path")
    assert back.poses.approx_equal(half_turns).all()
    assert back.times.tolist() == times if back.has_times else format == "kitti"


# The order of the rows


def run(times, y=0):
    return "".join(f"{t / 10} {t / 10} {y} 0 0 0 0 1\n" for t in times)


@pytest.mark.parametrize(("first", "second"), [(4, 4), (500, 30), (30, 500)])
def test_two_runs_in_one_file_are_refused(save, first, second):
    with pytest.raises(hv.InputError, match=f"line {first + 1}: the time goes back"):
        Trajectory.read(save(run(range(first)) + run(range(second), y=1)))


def test_rows_that_are_merely_out_of_order_are_sorted(save, rng):
    orders = [range(9, -1, -1), [0, 1, 2, 4, 3, 5, 6], [4, 5, 6, 7, 0, 1, 2, 3], [*range(0, 60, 2), *range(1, 60, 2)]]
    for order in orders + [rng.permutation(count) for count in [6, 8, 12, 30, 1000] * 10]:
        path = Trajectory.read(save(run(order)))
        assert_array_equal(path.poses.translation[:, 0], np.arange(len(order)) / 10)


# IMU logs


def samples(stamps, values):
    return "".join(f"{stamp},{values}\n" for stamp in stamps)


SECONDS = "1.000", "1.005", "1.010"
MICROSECONDS = 1_000_000, 1_005_000, 1_010_000
NANOSECONDS = [1000 * stamp for stamp in MICROSECONDS]
GYRO_FIRST = f"0,0,{np.pi / 2},0,0,9.80665"
ACCEL_FIRST = f"0,0,9.80665,0,0,{np.pi / 2}"
X_IO = ",".join(["Time (us)", *(f"Gyroscope {a} (deg/s)" for a in "XYZ"), *(f"Accelerometer {a} (g)" for a in "XYZ")])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (samples(NANOSECONDS, GYRO_FIRST), {}),
        (samples(MICROSECONDS, GYRO_FIRST), {}),
        (samples(SECONDS, GYRO_FIRST), {}),
        (X_IO + ",Magnetometer X (uT)\n" + samples(MICROSECONDS, "0,0,90,0,0,1,15"), {}),
        ("time,gyro_x,gyro_y,gyro_z,accel_x,accel_y,accel_z\n" + samples(SECONDS, GYRO_FIRST), {}),
        ("t,ax,ay,az,wx,wy,wz\n" + samples(NANOSECONDS, ACCEL_FIRST), {}),
        ("t_us,accX_mg,accY_mg,accZ_mg,gyrX_dps,gyrY_dps,gyrZ_dps\n" + samples(MICROSECONDS, "0,0,1000,0,0,90"), {}),
        (X_IO.replace("Gyroscope", "Rate").replace("Accel", "F") + "\n" + samples(MICROSECONDS, "0,0,90,0,0,1"), {}),
        ("t,gx [deg/s],gy,gz,ax [g],ay,az\n" + samples(SECONDS, "0,0,90,0,0,1"), {}),
        (samples(NANOSECONDS, ACCEL_FIRST), {"columns": "t ax ay az gx gy gz"}),
        (
            samples(SECONDS, "ok,0,0,1,0,0,90,25"),
            {"columns": "t _ ax ay az gx gy gz", "time_unit": "s", "gyro_unit": "deg/s", "accel_unit": "g"},
        ),
    ],
)
def test_imu_logs_arrive_in_si_units(save, content, options):
    log = ImuLog.read(save(content), **options)
    assert log.stamps.tolist() == NANOSECONDS
    assert_allclose(np.hstack([log.gyro, log.accel]), [[0, 0, np.pi / 2, 0, 0, 9.80665]] * 3)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (samples(NANOSECONDS, ACCEL_FIRST), {}, "accelerometer seems to come first.*columns="),
        (samples(NANOSECONDS, "0,0,1,0,0,0.01"), {}, "accelerometer seems to come first"),
        (samples(NANOSECONDS, "0,0,0.1,0,0,1"), {}, "accel_unit"),
        (samples(NANOSECONDS, "0,0,90,0,0,9.8"), {}, "gyro_unit"),
        (samples([0, 100, 200], GYRO_FIRST), {}, "could be ms or us; give time_unit"),
        (X_IO + "\n" + samples(MICROSECONDS, "0,1,0,2,0,3,0,1,0,2,0,9"), {}, "decimal comma"),
        (samples([0, 1, 2], GYRO_FIRST), {}, "numbers of the rows"),
        (samples(NANOSECONDS * 2, "0,0,{},0,0,9.8").format(0, 0, 0, 1, 1, 1), {}, "line 4: the time goes back"),
        (samples(SECONDS, GYRO_FIRST + ",1,2,3"), {}, "10 numbers.*columns="),
        ("t,ax,ay,az\n" + samples(SECONDS, "0,0,9.8"), {}, "does not name gx gy gz"),
        (X_IO.replace("(g)", "(LSB)") + "\n" + samples(MICROSECONDS, GYRO_FIRST), {}, "the unit 'LSB'"),
        (samples(SECONDS, GYRO_FIRST), {"columns": "t gx gy gz"}, "lacks ax ay az"),
        (samples(SECONDS, GYRO_FIRST), {"gyro_unit": "rpm"}, "gyro_unit is 'rpm'"),
    ],
)
def test_a_doubt_about_an_imu_log_is_refused(save, content, options, message):
    with pytest.raises(hv.InputError, match=message):
        ImuLog.read(save(content), **options)


@pytest.mark.parametrize("axis", [0, 2])
def test_a_slow_gyroscope_in_degrees_is_told_by_the_accelerometer(save, axis):
    """The sensor swings by 25° about a level axis, or about the vertical."""
    t = np.arange(3000) / 100
    direction = np.eye(3)[axis]
    gyro = np.radians(25) * np.cos(t)[:, None] * direction
    accel = SO3.exp(-np.radians(25) * np.sin(t)[:, None] * direction).apply([0, 0, 9.81])
    accel = accel + np.random.default_rng(0).normal(0, 0.3, accel.shape)

    def log(gyro):
        return save("".join(" ".join(map(str, row)) + "\n" for row in np.column_stack([t, gyro, accel])))

    assert_allclose(ImuLog.read(log(gyro)).gyro, gyro)
    with pytest.raises(hv.InputError, match="line .*gyro_unit"):
        ImuLog.read(log(np.degrees(gyro)))
    assert_allclose(ImuLog.read(log(np.degrees(gyro)), gyro_unit="deg/s").gyro, gyro)


@pytest.mark.parametrize("rate", [[2, 0, 0], [2 * np.pi, 0, 0], [3, 4, 5], [0, 0, 8]])
def test_a_sensor_that_tumbles_or_spins_is_read_in_radians(save, rate):
    t = np.arange(1000) / 100
    accel = SO3.exp(-np.outer(t, rate)).apply([0, 0, 9.81])
    rows = np.column_stack([t, np.tile(rate, (len(t), 1)), accel])
    assert (ImuLog.read(save("".join(" ".join(map(str, row)) + "\n" for row in rows))).gyro == rate).all()


def test_public_logs(data):
    logs = data / "logs"
    orb_slam3 = Trajectory.read(logs / "orbslam3_MH01.txt")
    assert orb_slam3.stamps[0] == 1403636579763555584 and orb_slam3.poses[0].approx_equal(SE3.identity())
    openvins = Trajectory.read(logs / "openvins_udel_gore.txt")
    assert_allclose(openvins.poses.params, np.loadtxt(logs / "openvins_udel_gore.txt")[:, 1:8], atol=1e-8)
    x_io = ImuLog.read(logs / "xio_sensor_data.csv")
    expected = np.loadtxt(logs / "xio_sensor_data.csv", delimiter=",", skiprows=1)
    assert_allclose(x_io.times, expected[:, 0], atol=1e-9)
    assert_allclose(x_io.gyro, np.radians(expected[:, 1:4]))
    assert_allclose(x_io.accel, 9.80665 * expected[:, 4:7])


# Compressed files

PACKERS = pytest.mark.parametrize(("ending", "module"), [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])


@PACKERS
def test_the_name_picks_the_compression(save, tmp_path, ending, module):
    path = Trajectory.read(save(module.compress(READABLE["TUM"].encode()), f"in.txt.{ending}"))
    assert_is_the_path(path)
    path.write(tmp_path / "plain")
    path.write(tmp_path / f"out.{ending}")
    assert module.decompress((tmp_path / f"out.{ending}").read_bytes()) == (tmp_path / "plain").read_bytes()

    graph = hv.PoseGraph.read(save(module.compress(b"EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\n"), f"in.g2o.{ending}"))
    graph.write(tmp_path / f"out.g2o.{ending}")
    assert b"EDGE_SE2 0 1" in module.decompress((tmp_path / f"out.g2o.{ending}").read_bytes())


@PACKERS
def test_damaged_compressed_files_are_refused(save, ending, module):
    packed = module.compress(READABLE["TUM"].encode())
    for content in packed[:-5], packed[:30] + bytes(9) + packed[39:], READABLE["TUM"], b"":
        with pytest.raises(hv.InputError, match=f"in.{ending}: (cannot be read: .|there are no rows)"):
            Trajectory.read(save(content, f"in.{ending}"))
    with pytest.raises(hv.InputError, match="compressed without a name that ends in"):
        Trajectory.read(save(packed + b"\0"))


def test_the_limit_on_a_line_holds_inside_a_compressed_file(save):
    endless = save(gzip.compress(b"1" * 2 * MAX_LINE) * 2000, "4GB.gz")
    for read in Trajectory.read, ImuLog.read, hv.PoseGraph.read, formats.read_bal:
        with pytest.raises(hv.LimitError, match="line 1: "):
            read(endless)


def test_reading_leaves_long_doubles_their_precision(tmp_path):
    path = tmp_path / "path.txt"
    hv.Trajectory([0.5, 1.5], hv.SE3.exp(np.full((2, 6), 0.1))).write(path)
    hv.Trajectory.read(path)
    path.write_text(path.read_text() + "2.5 0 0 zero 0 0 0 1\n")
    with pytest.raises(hv.InputError, match="'zero' is not a number"):
        hv.Trajectory.read(path)
    assert np.longdouble(1) + np.finfo(np.longdouble).eps > 1
