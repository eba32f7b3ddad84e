"""Uniform cumulative B-splines on a group.

On segment i, with u from 0 to 1 and dⱼ = Cᵢ₊ⱼ ⊖ Cᵢ₊ⱼ₋₁: X(u) = Cᵢ ⊕ λ₁(u) d₁ ⊕ ... ⊕ λₖ(u) dₖ. The derivatives
follow the recurrences of Sommer, Usenko, Schubert, Demmel and Cremers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Generic, NamedTuple

import numpy as np

from hatvee import memory, storage
from hatvee.calculus import Scalar, Vector, jit
from hatvee.errors import InputError
from hatvee.expr import Traced, constant
from hatvee.groups import Group, Side
from hatvee.groups.manifold import Array, is_right, whole_number
from hatvee.lazy import lazy
from hatvee.motion.elements import G, batch_of
from hatvee.motion.times import lookup, number, require_inside
from hatvee.motion.trajectory import Trajectory
from hatvee.runtime import Formula, as_array

# For `fit`
SUPPORT = 1e-3  # a control is loose if the squares of its weights at the samples sum to less
STIFFNESS = 0.02  # the weight of a loose control's bend, against a sample's 1
STRIDES = 10  # the unit of length, in the longest steps from one control to the next
ALIASED = 0.25  # a fit is refused if it misses more of the samples by over a quarter turn; aliasing misses half


class Segment(NamedTuple):
    """A spline at some times: the `degree + 1` controls that act at each, and how far along the segment it is.

    As an argument it is a batch, with a row for each time. See `Spline.segment`.

    >>> hv.Segment((SO2.from_angle(0.0), SO2.from_angle(2.0)), u=0.25, dt=1.0).pose().log()
    array([0.5])
    """

    controls: tuple[Any, ...]
    u: Scalar
    dt: Scalar

    def pose(self) -> Any:
        """The spline's element, as `Spline.at`.

        >>> hv.Spline(SE3.identity(4), 0, 1).segment([0.2, 0.7]).pose().shape
        (2,)
        """
        return _evaluate(self, "pose", True)

    def velocity(self, side: Side = "right") -> Array:
        """As `Spline.velocity`.

        >>> hv.Spline(SO2.from_angle([0, 1, 2, 3]), 0, 1).segment(0.5).velocity()
        array([1.])
        """
        return _evaluate(self, "velocity", is_right(side))

    def acceleration(self, side: Side = "right") -> Array:
        """As `Spline.acceleration`.

        >>> hv.Spline(SO2.from_angle([0, 0, 1, 3]), 0, 1).segment(0.5).acceleration()
        array([1.])
        """
        return _evaluate(self, "acceleration", is_right(side))

    def __reduce__(self) -> storage.Record:
        return storage.record("Segment", 2, **self._asdict())


storage.reader("Segment", 2)(Segment)


@jit
def _evaluate(segment: Segment, what: str, on_right: bool) -> Any:
    """The pose, the velocity or the acceleration. Only what is returned gets compiled."""
    controls, u, dt = segment
    X = controls[0]
    degree = len(controls) - 1
    weights = 1 - np.cumsum(_basis(u, degree)[:-1])  # λ
    rates = _basis(u, degree - 1) / dt  # λ'
    bends = _difference(_basis(u, degree - 2)) / dt**2 if degree > 1 else [0.0]  # λ''
    v = a = constant(np.zeros(X.dof))
    for (C, D), weight, rate, bend in zip(pairwise(controls), weights, rates, bends, strict=True):
        d = D - C
        step = X.exp(weight * d)
        back = step.inverse().adjoint()
        X = X @ step
        v = back @ v + rate * d
        a = back @ a + rate * X.bracket(v, d) + bend * d
    if not on_right:
        v = X.adjoint() @ v
        a = X.adjoint() @ a
    return {"pose": X, "velocity": v, "acceleration": a}[what]


def _basis(u: Array, degree: int) -> Array:
    """The weights of a segment's controls in an ordinary B-spline, by Cox and de Boor's recurrence."""
    b = constant(np.ones(1))
    for k in range(1, degree + 1):
        j = constant(np.arange(k + 1.0))
        b = ((u + (k - j)) * np.hstack([0.0, b]) + (j + 1 - u) * np.hstack([b, 0.0])) * (1 / k)
    return b


def _difference(values: Array) -> Array:
    return np.hstack([0.0, values]) - np.hstack([values, 0.0])


class Spline(Generic[G]):
    """A smooth curve on any group, shaped by n controls. It runs for `n - degree` steps of `dt` seconds from `t0`.

    Control j weighs most at t0 + (j - (degree - 1)/2) dt. A time outside the curve raises.

    >>> spline = hv.Spline(SO2.from_angle([0, 0.5, 1, 1.5, 2]), t0=0, dt=0.5)
    >>> spline.end, spline.at(0.25).log(), spline.velocity(0.25)
    (1.0, array([0.75]), array([1.]))
    """

    def __init__(self, controls: G | Sequence[G], t0: float, dt: float, degree: int = 3):
        controls = batch_of(controls, "controls")
        self._degree = _checked_degree(degree)
        if len(controls.shape) != 1 or len(controls) <= self._degree:
            raise InputError(f"the controls have shape {controls.shape}; degree {degree} needs (n,), with n > {degree}")
        self._controls: G = controls
        self._t0 = number(t0, "t0")
        self._dt = number(dt, "dt", positive=True)

    @property
    def controls(self) -> G:
        """The n controls."""
        return self._controls

    @property
    def t0(self) -> float:
        """The first time of the curve."""
        return self._t0

    @property
    def dt(self) -> float:
        """The length of a segment."""
        return self._dt

    @property
    def degree(self) -> int:
        """The curve has `degree - 1` continuous derivatives."""
        return self._degree

    @property
    def end(self) -> float:
        """The last time of the curve."""
        return self.t0 + (len(self.controls) - self.degree) * self.dt

    @classmethod
    def fit(cls, times: Array, X: G | Sequence[G], dt: float, degree: int = 3) -> Spline[G]:
        """The spline from the first time on, with segments of `dt`, that minimises Σ ‖X(tᵢ) ⊖ Xᵢ‖².

        Lengths count in a unit of ten strides between controls, if that is over 1, so millimetres fit as metres do.
        Controls that the samples hold only loosely, in a gap or at the far end, are also asked to bend little. So are
        all, if noise would otherwise drive two neighbours half a turn apart, where the spline has no derivative.

        >>> t = np.linspace(0, 1, 50)
        >>> hv.Spline.fit(t, SO2.from_angle(t**2), dt=0.25).acceleration(0.4).round(6)
        array([2.])
        """
        from hatvee.solver import Problem  # only here, so that reading a trajectory does not wait for the solver

        path = Trajectory(times, X)
        dt = number(dt, "dt", positive=True)
        degree = _checked_degree(degree)
        guess = cls._through(path, dt, degree)
        problem = Problem()
        sigma = _units(guess.controls)
        controls = problem.variable(guess.controls, name="controls")
        segments = guess.segment(path.times, controls)
        misfit = problem.add(_misfit, segments, path.poses, sigma=sigma)

        # Penalise the bend of the loose controls. If that does not converge, penalise all of them, harder each time.
        inner = np.arange(1, len(guess.controls) - 1)
        for held, stiffness in (guess._loose(segments), STIFFNESS), (inner, 10 * STIFFNESS), (inner, 1):
            if len(held):
                problem.add(_bend, controls[held - 1], controls[held], controls[held + 1], sigma=sigma / stiffness)
            solution = problem.solve()
            if solution.converged:
                break

        # Motion that is too fast is aliased: the best spline turns more slowly, and the samples go round and round it.
        missed = np.count_nonzero(_past_a_quarter_turn(type(path.poses), solution.residuals(misfit))) / len(path)
        if missed > ALIASED or not solution.converged:
            why = f"it misses {missed:.0%} of them by a quarter turn" if solution.converged else solution.reason
            raise InputError(
                f"no spline with dt = {dt:g} fits the samples ({why}); the motion must turn by well under π in each dt"
            )
        return cls(solution[controls], guess.t0, dt, degree)

    @classmethod
    def _through(cls, path: Trajectory[G], dt: float, degree: int) -> Spline[G]:
        """The spline that covers a path, with each control on the path at the time when it weighs most."""
        t0 = path.times.item(0)
        t1 = path.times.item(-1)
        steps = (t1 - t0 - math.ulp(max(abs(t0), abs(t1)))) / dt  # rounding must not add a segment
        memory.require(32 * steps * (degree + 1) * path.poses.dof**2, f"a spline with dt = {dt:g} over {t1 - t0:g} s")
        count = max(math.ceil(steps), 1) + degree
        peaks = t0 + dt * (np.arange(count) - (degree - 1) / 2)
        return cls(path.at(peaks.clip(t0, t1)), t0, dt, degree)

    def _loose(self, samples: Segment) -> np.ndarray:
        """The inner controls that the samples hold poorly. The controls of `samples` are a problem's variable."""
        first = samples.controls[0].positions
        count = len(self.controls)
        acting = (first[:, None] + np.arange(self.degree + 1)).ravel()
        support = np.bincount(acting, _weights(self.degree)(samples.u).ravel() ** 2, count)
        sparse_segments = np.bincount(first, minlength=count - self.degree) < 2
        loose = (support < SUPPORT) | np.convolve(sparse_segments, [True] * (self.degree + 1))
        # An end control has no bend of its own, so its neighbour's holds it.
        loose[1] |= loose[0]
        loose[-2] |= loose[-1]
        return np.flatnonzero(loose[1:-1]) + 1

    def at(self, t: Scalar) -> G:
        """The elements at times of any shape. In a traced function, t may be traced too.

        >>> hv.Spline(SE3.random(10), 0, 0.1).at([0, 0.35, 0.7]).shape
        (3,)
        """
        return self.segment(t).pose()

    def velocity(self, t: Scalar, side: Side = "right") -> Array:
        """The exact v with X' = X v^, in the body's frame. On the left, X' = v^ X, in the world's.

        >>> hv.Spline(hv.Rn(1).exp([[0], [1], [2], [3]]), 0, 0.5).velocity(0.1)
        array([2.])
        """
        return self.segment(t).velocity(side)

    def acceleration(self, t: Scalar, side: Side = "right") -> Array:
        """The exact time derivative of `velocity` on the same side.

        >>> hv.Spline(hv.Rn(1).exp([[0], [1], [4], [9]]), 0, 1).acceleration(0.5)
        array([2.])
        """
        return self.segment(t).acceleration(side)

    def segment(self, t: Scalar, controls: Any = None) -> Segment:
        """The controls that act at each time. Given a `Problem` variable as `controls`, it picks from that instead.

        >>> spline, problem = hv.Spline(SO2.identity(4), 0, 1), hv.Problem()
        >>> controls = problem.variable(spline.controls)
        >>> segments = spline.segment(np.linspace(0, 1, 9), controls)
        >>> term = problem.add(lambda segment, z: segment.pose() - z, segments, SO2.from_angle(0.5))
        >>> problem.solve()[controls].log().ravel().round(6)
        array([0.5, 0.5, 0.5, 0.5])
        """
        t = as_array(t, "Spline")
        window = range(self.degree + 1)
        if type(t) is Traced and controls is None:
            row = self._lookup(t)
            found = self.controls._of(row[..., 1:].reshape(*t.shape, len(window), -1))
            u = (t - self.t0) / self.dt - row[..., 0]
            return Segment(tuple(found[..., j] for j in window), u, self.dt)
        if controls is None:
            controls = self.controls
        elif getattr(controls, "shape", None) != self.controls.shape:
            raise InputError(
                f"the controls are {controls!r:.80}; they must have the spline's batch shape {self.controls.shape}"
            )
        first, u = self._locate(np.asarray(t))
        u = float(u) if type(t) is float else np.asarray(u, np.asarray(t).dtype)  # float32 stays float32
        return Segment(tuple(controls[first + j] for j in window), u, self.dt)

    def _locate(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first control of each time's segment, and u."""
        require_inside(t, self.t0, self.end, "Spline")
        steps = (t - np.float64(self.t0)) / self.dt
        first = np.minimum(steps.astype(np.intp), len(self.controls) - self.degree - 1)
        return first, steps - first

    def _rows(self, t: np.ndarray) -> np.ndarray:
        """For each time, the index of its first control and then the `params` of all its controls."""
        first, _ = self._locate(t)
        params = [self.controls[first + j].params for j in range(self.degree + 1)]
        return np.concatenate([first[..., None], *params], -1)

    @lazy
    def _lookup(self) -> Formula:
        return lookup(self._rows, 1 + (self.degree + 1) * self.controls.param_size)

    def __reduce__(self) -> storage.Record:
        return storage.record("Spline", 2, controls=self.controls, t0=self.t0, dt=self.dt, degree=self.degree)

    def __repr__(self) -> str:
        controls = f"{len(self.controls):,} {type(self.controls)}"
        return f"<Spline of degree {self.degree} on {controls}, from {self.t0} to {self.end} s>"


storage.reader("Spline", 2)(Spline)


def _checked_degree(degree: Any) -> int:
    whole = whole_number(degree)
    if whole is None or whole < 1:
        raise InputError(f"the degree is {degree!r:.80}; it must be a whole number from 1")
    return whole


def _units(controls: Group) -> np.ndarray:
    """What weighs as much as a radian, in each coordinate. Lengths in a short unit would pull the rotations askew."""
    lengths = _lengths(type(controls))
    stride = abs(controls[1:] - controls[:-1]).max(initial=0, where=lengths)
    return np.where(lengths, max(1, STRIDES * stride), 1)


@cache
def _lengths(group: type[Group]) -> Array:
    """Which coordinates are translations: their generators square to zero."""
    return ~np.linalg.matrix_power(group.generators(), 2).any((1, 2))


@jit
def _misfit(segment: Segment, sample: Group) -> Array:
    return segment.pose() - sample


@jit
def _bend(before: Group, control: Group, after: Group) -> Array:
    return (after - control) - (control - before)


@jit
def _past_a_quarter_turn(group: type[Group], tau: Vector) -> Array:
    """Then twice the tangent is past a half turn, and Log finds a shorter way."""
    return np.linalg.norm(group.exp(2 * tau).log() - 2 * tau) > 1


@cache
def _weights(degree: int) -> Formula:
    return Formula(lambda u: _basis(u, degree), ())
