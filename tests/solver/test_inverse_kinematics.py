"""The example of an arm within its joint limits."""

import sys

import numpy as np

from examples import inverse_kinematics as arm


def hand_matrix(q):
    """Craig's matrix for each link."""
    pose = np.eye(4)
    for a, d, alpha, theta in zip(arm.A, arm.D, arm.ALPHA, q, strict=True):
        ca, sa, ct, st = np.cos(alpha), np.sin(alpha), np.cos(theta), np.sin(theta)
        pose = pose @ [[ct, -st, 0, a], [st * ca, ct * ca, -sa, -d * sa], [st * sa, ct * sa, ca, d * ca], [0, 0, 0, 1]]
    return pose


def test_every_target_is_reached_within_the_limits(rng):
    truth = rng.uniform(arm.LOWER, arm.UPPER, (200, 7))
    angles, missed = arm.solve_with_restarts(arm.base_from_hand(truth), rng, attempts=40)
    assert missed[0] < 30 and missed[-1] == 0
    assert ((angles >= arm.LOWER) & (angles <= arm.UPPER)).all()
    np.testing.assert_allclose(list(map(hand_matrix, angles)), list(map(hand_matrix, truth)), atol=2e-6)


def test_the_script_draws_its_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["inverse_kinematics", "--targets", "20", "--plot", str(tmp_path / "arm.png")])
    arm.main()
    assert "20 reached after" in capsys.readouterr().out
    assert (tmp_path / "arm.png").read_bytes().startswith(b"\x89PNG")
