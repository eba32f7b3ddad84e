"""A group of one's own: SGal(3), the changes of inertial frame in Newton's physics.

An element turns by R, boosts by a velocity v, and shifts by r in space and t in time. It maps the event (p, s)
to (R p + v s + r, s + t).

Storage: (r, quaternion, v, t). Tangent: (ρ, θ, ν, ι). Matrix: [[R, v, r], [0, 1, t], [0, 0, 1]].

    python examples/galilean.py [--plot FILE]
"""

import argparse

import numpy as np

import hatvee as hv
from hatvee import SO3


class SGal3(hv.Group):
    """Each hook is written for one element. Batches, plus, minus, Ad, Jr and every Jacobian follow."""

    dof, param_size, matrix_size, point_size = 10, 11, 5, 4

    def _compose(self, other):
        (r, R, v, t), (p, Q, u, s) = self._parts(), other._parts()
        return self._build(R.apply(p) + v * s + r, R @ Q, R.apply(u) + v, t + s)

    def _inverse(self):
        r, R, v, t = self._parts()
        back = R.inverse()
        return self._build(back.apply(v * t - r), back, -back.apply(v), -t)

    @classmethod
    def _exp(cls, tau):
        rho, theta, nu, iota = tau[:3], tau[3:6], tau[6:9], tau[9]
        D = SO3.jl(theta)
        return cls._build(D @ rho + E(theta) @ nu * iota, SO3.exp(theta), D @ nu, iota)

    def _log(self):
        r, R, v, t = self._parts()
        theta = R.log()
        D_inv = SO3.jl_inv(theta)
        nu = D_inv @ v
        return np.hstack([D_inv @ (r - E(theta) @ nu * t), theta, nu, t])

    @classmethod
    def _hat(cls, tau):
        return bordered(SO3.hat(tau[3:6]), tau[6:9], tau[:3], tau[9], diagonal=0)

    def _matrix(self):
        r, R, v, t = self._parts()
        return bordered(R.as_matrix(), v, r, t, diagonal=1)

    @classmethod
    def _from_matrix(cls, M):
        return cls._build(M[:3, 4], SO3.from_matrix(M[:3, :3]), M[:3, 3], M[3, 4])

    # Optional: what `from_params` refuses, and how it tidies the rest.

    @classmethod
    def _params_rules(cls, params):
        return {"the quaternion must not be zero": np.any(params[3:7] != 0)}

    @classmethod
    def _from_params(cls, params):
        return cls._build(params[:3], SO3.from_quat(params[3:7]), params[7:10], params[10])

    # The storage

    def _parts(self):
        p = self.params
        return p[:3], SO3._of(p[3:7]), p[7:10], p[10]

    @classmethod
    def _build(cls, r, R, v, t):
        return cls._of(np.hstack([r, R.params, v, t]))


def E(theta):
    """Σ θ^ᵏ/(k + 2)!, which is to position what Jl is to velocity. `hv.series` keeps it exact at θ = 0."""
    K, x = SO3.hat(theta), theta @ theta
    return np.eye(3) / 2 + hv.series.c3(x) * K + hv.series.c4(x) * (K @ K)


def bordered(block, v, r, t, diagonal):
    return np.vstack([np.column_stack([block, v, r]), [0, 0, 0, diagonal, t], [0, 0, 0, 0, diagonal]])


def flight(imu, seconds: hv.Scalar):
    """Where a body that starts at rest is after some seconds, if its IMU reads a constant (rate, acceleration)."""
    motion = SGal3.exp(np.hstack([np.zeros(3), imu, 1.0]) * seconds)
    return motion.apply(np.zeros(4))[:3]


def draw(file, path, covariances):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    angles = np.linspace(0, 2 * np.pi, 60)
    axes.plot(*path[:, :2].T, label="Exp(tτ), with a constant turn and thrust")
    for k in range(20, len(path), 20):
        ellipse = path[k, :2, None] + 2 * np.linalg.cholesky(covariances[k, :2, :2]) @ [np.cos(angles), np.sin(angles)]
        axes.plot(*ellipse, color="C1", linewidth=1, label="2σ from the IMU's bias" if k == 20 else None)
    axes.set(aspect="equal", xlabel="x (m)", ylabel="y (m)", title="Dead reckoning on SGal(3)")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(file)


def main():
    from hatvee import testing

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", default="galilean.png", metavar="FILE")
    file = parser.parse_args().plot

    print(f"SGal(3) obeys all {len(testing.check(SGal3))} checks of the laws that apply to it")

    imu, bias_sigma = np.array([0, 0, -1.0, 0, 2.0, 0]), np.repeat([0.01, 0.05], 3)
    path, J = hv.value_and_jacobian(flight)(imu, np.linspace(0, 8, 201))
    covariances = J * bias_sigma**2 @ J.swapaxes(-1, -2)
    print(f"After 8 s the body is at {path[-1].round(3)} m, with σ = {np.sqrt(covariances[-1].diagonal()).round(3)} m")
    draw(file, path, covariances)
    print(f"Drew {file}")


if __name__ == "__main__":
    main()
