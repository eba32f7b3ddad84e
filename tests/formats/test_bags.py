"""Bags that the tests write with `rosbags`, in each of ROS's containers."""

import gzip
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hatvee as hv
from hatvee import SE3, ImuLog, Trajectory

pytest.importorskip("rosbags")
from rosbags import rosbag1, rosbag2, typesys  # noqa: E402

STAMPS = 1_700_000_000_123_456_789 + 100_000_000 * np.arange(5)
POSES = SE3.exp(np.outer(np.arange(5), [0.3, 0.1, 0, 0.05, 0.1, 0.2]))  # along one geodesic
LATENCY = 7_000_000  # from a message's stamp to its recording


class Recorder:
    """Makes messages, and writes them to a bag of one kind: "bag", "db3" or "mcap"."""

    def __init__(self, folder, kind):
        self.kind = kind
        self.path = folder / ("run.bag" if kind == "bag" else "run")
        self.store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if kind == "bag" else typesys.Stores.ROS2_HUMBLE)
        if "tf2_msgs/msg/TFMessage" not in self.store.types:
            definition = "geometry_msgs/TransformStamped[] transforms"
            self.store.register(typesys.get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))

    def make(self, name, *fields, package="geometry_msgs"):
        return self.store.types[f"{package}/msg/{name}"](*fields)

    def header(self, stamp, frame="map"):
        time = self.make("Time", *divmod(int(stamp), 10**9), package="builtin_interfaces")
        return self.make("Header", *[0] * (self.kind == "bag"), time, frame, package="std_msgs")

    def pose(self, X):
        return self.make("Pose", self.make("Point", *X.translation), self.make("Quaternion", *X.rotation.as_quat()))

    def pose_stamped(self, stamp, X):
        return self.make("PoseStamped", self.header(stamp), self.pose(X))

    def with_covariance(self, stamp, X):
        pose = self.make("PoseWithCovariance", self.pose(X), np.zeros(36))
        return self.make("PoseWithCovarianceStamped", self.header(stamp), pose)

    def odometry(self, stamp, X):
        still = self.make("Vector3", 0, 0, 0)
        twist = self.make("TwistWithCovariance", self.make("Twist", still, still), np.zeros(36))
        pose = self.with_covariance(stamp, X).pose
        return self.make("Odometry", self.header(stamp), "base", pose, twist, package="nav_msgs")

    def point(self, stamp, X):
        return self.make("PointStamped", self.header(stamp), self.pose(X).position)

    def transform(self, stamp, X, parent="odom", child="base"):
        transform = self.make("Transform", self.make("Vector3", *X.translation), self.pose(X).orientation)
        return self.make("TransformStamped", self.header(stamp, parent), child, transform)

    def tf(self, *arguments):
        return self.make("TFMessage", [self.transform(*arguments)], package="tf2_msgs")

    def path_so_far(self, stamp, _):
        poses = [self.pose_stamped(t, X) for t, X in zip(STAMPS, POSES, strict=True) if t <= stamp]
        return self.make("Path", self.header(stamp), poses, package="nav_msgs")

    def imu(self, stamp, X):
        gyro, accel = self.make("Vector3", *X.rotation.log()), self.make("Vector3", *X.translation)
        fields = self.pose(X).orientation, np.zeros(9), gyro, np.zeros(9), accel, np.zeros(9)
        return self.make("Imu", self.header(stamp), *fields, package="sensor_msgs")

    def record(self, topics):
        """Each topic has a list of messages, or a function that makes one for each stamp and pose."""
        if self.kind == "bag":
            writer, serialize = rosbag1.Writer(self.path), self.store.serialize_ros1
        else:
            plugin = rosbag2.StoragePlugin.MCAP if self.kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
            writer, serialize = rosbag2.Writer(self.path, version=8, storage_plugin=plugin), self.store.serialize_cdr
        with writer:
            for topic, messages in topics.items():
                messages = list(map(messages, STAMPS, POSES)) if callable(messages) else messages
                connection = writer.add_connection(topic, messages[0].__msgtype__, typestore=self.store)
                for k, message in enumerate(messages):
                    writer.write(connection, int(STAMPS[0]) + LATENCY + k, serialize(message, message.__msgtype__))
        return self.path

    @property
    def file(self):
        return self.path if self.kind == "bag" else self.path / f"run.{self.kind}"


@pytest.fixture(params=["bag", "db3", "mcap"])
def ros(request, tmp_path):
    return Recorder(tmp_path, request.param)


@pytest.fixture
def ros1(tmp_path):
    return Recorder(tmp_path, "bag")


def assert_is(path, poses=POSES, stamps=STAMPS):
    assert_array_equal(path.stamps, stamps)
    assert_allclose(path.poses.as_matrix(), poses.as_matrix(), atol=1e-5)


def test_each_kind_of_message_by_its_topic(ros):
    makers = ros.pose_stamped, ros.with_covariance, ros.odometry, ros.transform, ros.path_so_far
    bag = ros.record({f"/{make.__name__}": make for make in (*makers, ros.point, ros.imu)})
    for make in makers:
        assert_is(Trajectory.read(bag, topic=f"/{make.__name__}"))
    assert_array_equal(Trajectory.read(ros.file, topic="point").poses.params, POSES.translation)
    log = ImuLog.read(bag)
    assert_array_equal(log.stamps, STAMPS)
    assert_array_equal(np.hstack([log.gyro, log.accel]), np.hstack([POSES.rotation.log(), POSES.translation]))
    with pytest.raises(hv.InputError, match="several topics have poses; name one of /odometry, /path_so_far, "):
        Trajectory.read(bag)
    with pytest.raises(hv.InputError, match=r"the topic '/odometry' has no IMU samples; name one of /imu \(FILE:TOPIC"):
        ImuLog.read(bag, topic="/odometry")


def test_the_only_topic_that_fits_needs_no_name(ros, tmp_path):
    assert_is(Trajectory.read(ros.record({"/imu": ros.imu, "/odom": ros.odometry})))
    packed = tmp_path / f"run.{ros.kind}.gz"
    packed.write_bytes(gzip.compress(ros.file.read_bytes()))
    assert_is(Trajectory.read(packed))


def test_an_older_ros2_bag_that_defines_no_types(tmp_path):
    ros = Recorder(tmp_path, "db3")
    ros.record({"/odom": ros.odometry})
    with closing(sqlite3.connect(ros.file)) as database:
        database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3;")
    assert_is(Trajectory.read(ros.path))


def test_a_pair_of_frames_follows_the_tree(ros):
    mount, drift = SE3.exp([[0, 0, 1, 0.5, 0, 0], [1, 2, 0, 0, 0, 0.3]])
    corrections = [ros.tf(STAMPS[1], SE3.identity(), "/map", "odom"), ros.tf(STAMPS[3], drift, "/map", "odom")]
    moving = list(map(ros.tf, STAMPS, POSES)) + corrections
    bag = ros.record({"/tf": moving, "/tf_static": [ros.tf(0, mount, "base", "camera")]})

    assert_is(Trajectory.read(bag, topic="/tf:odom.base"))
    assert_is(Trajectory.read(bag, topic="/tf:camera.odom"), (POSES @ mount).inverse())
    expected = SE3.exp(np.outer([0, 0.5, 1], drift.log())) @ POSES[1:4] @ mount
    assert_is(Trajectory.read(bag, topic="/tf:map.camera"), expected, STAMPS[1:4])
    with pytest.raises(hv.InputError, match=r"name one of /tf:odom.base, /tf:map.odom \(FILE:TOPIC"):
        Trajectory.read(bag, topic="/tf")
    with pytest.raises(hv.InputError, match="no transforms join the frames 'map.lidar'.*base.camera"):
        Trajectory.read(bag, topic="/tf:map.lidar")


def test_a_robot_has_its_own_static_transforms_and_moving_ones_overrule_them(ros1):
    first, second = SE3.exp([[10, 0, 0, 0, 0, 0], [20, 0, 0, 0, 0, 1]])
    odometry = list(map(ros1.tf, STAMPS, POSES))
    bag = ros1.record(
        {
            "/tf_static": [ros1.tf(0, first, "map", "odom"), ros1.tf(0, first, "base", "camera")],
            "/a/tf_static": [ros1.tf(0, first, "map", "odom")],
            "/b/tf_static": [ros1.tf(0, second, "map", "odom")],
            "/a/tf": odometry + [ros1.tf(stamp, second, "map", "odom") for stamp in STAMPS],
            "/b/tf": odometry,
        }
    )
    for robot in "ab":
        assert_is(Trajectory.read(bag, topic=f"/{robot}/tf:map.camera"), second @ POSES @ first)


def test_a_frame_that_changes_its_parent_is_refused_if_poses_would_be_lost(ros1):
    later = STAMPS + 10**10
    parents = [
        ros1.tf(stamp, X, parent)
        for parent, stamps in [("odom", STAMPS), ("map", later), ("vicon", later)]
        for stamp, X in zip(stamps, POSES, strict=True)
    ]
    bag = ros1.record({"/tf": parents, "/tf_static": [ros1.tf(0, POSES[1], "map", "odom")]})
    with pytest.raises(hv.InputError, match=r"changes its parent \(/tf:map.base, /tf:odom.base\)"):
        Trajectory.read(bag, topic="/tf:map.base")
    assert_is(Trajectory.read(bag, topic="/tf:vicon.base"), stamps=later)


def test_a_topic_with_two_bodies_is_read_one_at_a_time(ros1):
    bodies = [("drone", POSES), ("wand", POSES.inverse())]
    messages = [ros1.transform(STAMPS[k], poses[k], "world", body) for k in range(5) for body, poses in bodies]
    bag = ros1.record({"/vicon": messages})
    for topic in None, "/vicon", "/vicon:world.car":
        with pytest.raises(hv.InputError, match="name one of /vicon:world.drone, /vicon:world.wand"):
            Trajectory.read(bag, topic=topic)
    assert_is(Trajectory.read(bag, topic="/vicon:world.wand"), POSES.inverse())


def test_an_imu_that_breaks_the_conventions_of_ros(ros1):
    in_g, no_gyro = ([ros1.imu(stamp, SE3.exp([0, 0, z, 0, 0, 0])) for stamp in STAMPS] for z in (1, 9.8))
    for message in no_gyro:
        message.angular_velocity_covariance[0] = -1
    bag = ros1.record({"/lidar/imu": in_g, "/accel": no_gyro})
    with pytest.raises(hv.InputError, match="reads about 1, .*accel_unit"):
        ImuLog.read(bag, topic="/lidar/imu")
    assert_allclose(ImuLog.read(bag, topic="/lidar/imu", accel_unit="g").accel, [[0, 0, 9.80665]] * 5)
    with pytest.raises(hv.InputError, match="/accel marks a sensor as absent"):
        ImuLog.read(bag, topic="/accel")


def test_a_damaged_bag_is_refused_by_name(ros):
    ros.record({"/odom": ros.odometry})
    whole = ros.file.read_bytes()
    for content in b"", b"t x y z\n" * 20, whole[: len(whole) // 2], whole[:100]:
        ros.file.write_bytes(content)
        for path in {ros.file, ros.path}:
            with pytest.raises(hv.InputError, match=f"{path.name}: (cannot be read: .|the file is empty)"):
                Trajectory.read(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda pose: setattr(pose.pose.position, "x", np.nan), "message 1 of /pose: a number is not finite"),
        (lambda pose: setattr(pose.pose.orientation, "w", 0), "message 1 of /pose: the quaternion has norm 0"),
        (lambda pose: vars(pose.header.stamp).update(sec=0, nanosec=0), "never set"),
    ],
)
def test_messages_that_hold_no_pose_are_refused(ros1, spoil, message):
    poses = list(map(ros1.pose_stamped, STAMPS, POSES))
    for pose in poses:
        spoil(pose)
    with pytest.raises(hv.InputError, match=message):
        Trajectory.read(ros1.record({"/pose": poses}))


def test_other_refusals(ros1, monkeypatch):
    bag = ros1.record({"/imu": ros1.imu})
    with pytest.raises(hv.InputError, match=r"no topic has poses; the bag holds /imu \(sensor_msgs/msg/Imu\)"):
        Trajectory.read(bag)
    with pytest.raises(hv.InputError, match="takes no time_unit"):
        ImuLog.read(bag, time_unit="s")
    with pytest.raises(hv.InputError, match="missing.bag: cannot be read: No such file"):
        ImuLog.read(bag.with_name("missing.bag"))
    monkeypatch.setitem(sys.modules, "rosbags.highlevel", None)
    with pytest.raises(hv.InputError, match=r"pip install 'hatvee\[ros\]'"):
        ImuLog.read(bag)


def test_a_long_read_reports_its_progress(ros1):
    bag = ros1.record({"/pose": [ros1.pose_stamped(STAMPS[0] + k, SE3.identity()) for k in range(4500)]})
    reports = []
    assert len(Trajectory.read(bag, progress=lambda *report: reports.append(report))) == 4500
    assert reports == [(2000, 4500), (4000, 4500)]


def test_the_public_bag_of_transforms(data):
    bag = data / "bags/tf_example.bag"
    footprint, link = Trajectory.read(bag), Trajectory.read(bag, topic="/tf:odom.base_link")
    assert len(footprint) == len(link) == 517
    assert np.ptp(footprint.poses.between(link.poses).log(), axis=0).max() < 1e-9
