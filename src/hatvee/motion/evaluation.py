"""An estimate against a reference: pairing by time, and the errors between paired poses."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from hatvee import storage
from hatvee.errors import InputError
from hatvee.groups import Group
from hatvee.groups.access import affine_element, affine_parts
from hatvee.groups.affine import Affine, Rigid
from hatvee.groups.rn import Translation
from hatvee.groups.rotation import Rotation
from hatvee.motion.times import number

Unit: TypeAlias = Literal["frames", "f", "seconds", "s", "metres", "meters", "m"]

UNITS: dict[Unit, tuple[str, ...]] = {"frames": ("f",), "seconds": ("s",), "metres": ("meters", "m")}
SPAN_TOLERANCE = 0.1  # how far a span of a relative error may be from the one asked for, as a share of it


class Alignment(NamedTuple):
    """The map p ↦ `transform.apply(scale * p)`, from an estimate's world to its reference's.

    >>> hv.Alignment(SE2.identity(), 2.0).apply(SE2.from_xyangle([1, 2, 0])).translation
    array([2., 4.])
    """

    transform: Any  # an element of the estimate's group, or of SE(n) for positions in Rn(n)
    scale: float

    def apply(self, poses: Any) -> Any:
        """The poses in the reference's world.

        >>> hv.Alignment(SE2.from_xyangle([1, 0, 0]), 1.0).apply(SE2.identity()).translation
        array([1., 0.])
        """
        if isinstance(poses, Rotation):
            return self.transform @ poses
        if isinstance(poses, Translation):
            return poses.exp(self.transform.apply(self.scale * poses.params))
        rotation, vectors = affine_parts(poses)
        return self.transform @ affine_element(type(poses), rotation, [self.scale * vector for vector in vectors])

    def __reduce__(self) -> storage.Record:
        return storage.record("Alignment", 2, **self._asdict())


class Summary(NamedTuple):
    """The usual figures of a row of errors."""

    rmse: float
    mean: float
    median: float
    std: float
    min: float
    max: float

    def __reduce__(self) -> storage.Record:
        return storage.record("PoseErrors.summary", 2, **self._asdict())


class PoseErrors(NamedTuple):
    """The size of the error at each pair of poses. A part that one of the trajectories lacks is None.

    >>> hv.PoseErrors(np.arange(2.0), np.array([1.0, 7.0]), np.zeros(2)).translation_rmse
    5.0
    """

    times: np.ndarray  # the estimate's; for a relative error, at the start of each span
    translation: np.ndarray | None  # in the reference's unit of length
    rotation: np.ndarray | None  # radians

    @property
    def translation_summary(self) -> Summary:
        """The `rmse`, `mean`, `median`, `std`, `min` and `max` of `translation`."""
        return _summary(_present(self.translation, "positions"))

    @property
    def rotation_summary(self) -> Summary:
        """The same figures of `rotation`, in radians."""
        return _summary(_present(self.rotation, "rotations"))

    @property
    def translation_rmse(self) -> float:
        """The root mean square of `translation`."""
        return _rmse(_present(self.translation, "positions"))

    @property
    def rotation_rmse(self) -> float:
        """The root mean square of `rotation`."""
        return _rmse(_present(self.rotation, "rotations"))

    def __reduce__(self) -> storage.Record:
        return storage.record("PoseErrors", 2, **self._asdict())


storage.reader("Alignment", 2)(Alignment)
storage.reader("PoseErrors", 2)(PoseErrors)
storage.reader("PoseErrors.summary", 2)(Summary)


def _present(errors: np.ndarray | None, part: str) -> np.ndarray:
    if errors is None:
        raise InputError(f"one of the trajectories has no {part}, so there are no errors of {part}")
    return errors


def _rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def _summary(errors: np.ndarray) -> Summary:
    ordered = np.sort(errors)
    median = (ordered[(len(errors) - 1) // 2] + ordered[len(errors) // 2]) / 2
    return Summary(
        rmse=_rmse(errors),
        mean=float(errors.mean()),
        median=float(median),
        std=float(errors.std()),
        min=float(ordered[0]),
        max=float(ordered[-1]),
    )


# The parts of poses


class CommonParts(NamedTuple):
    """What an estimate and its reference both have, each as (the estimate's, the reference's)."""

    positions: tuple[np.ndarray, np.ndarray] | None
    rotations: tuple[Rotation, Rotation] | None


def common_parts(poses: Group, reference: Group) -> CommonParts | None:
    """The parts that can be compared, or None if there are none, or if the two lie in different spaces."""
    if not all(isinstance(X, Affine | Translation | Rotation) for X in (poses, reference)):
        return None
    if poses.point_size != reference.point_size:
        return None
    both_positions = None
    if has_positions(poses) and has_positions(reference):
        both_positions = positions(poses), positions(reference)
    P, Q = _rotations(poses), _rotations(reference)
    both_rotations = None if P is None or Q is None or type(P) is not type(Q) else (P, Q)
    return CommonParts(both_positions, both_rotations) if both_positions or both_rotations else None


def has_positions(poses: Group) -> bool:
    return isinstance(poses, Affine | Translation)


def _rotations(poses: Group) -> Rotation | None:
    if isinstance(poses, Rigid):
        return poses.rotation
    return poses if isinstance(poses, Rotation) else None


def positions(poses: Group) -> np.ndarray:
    if isinstance(poses, Affine):
        return poses.translation
    if isinstance(poses, Translation):
        return poses.params
    raise InputError(f"the poses are in {type(poses)}, which has no positions; they must be in SE(n) or Rn(n)")


# Pairs of rows


def nearest(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The place of the nearest of `ordered` to each value; of two that are as near, the earlier."""
    after = ordered.searchsorted(values, "right").clip(max=len(ordered) - 1)
    before = (after - 1).clip(min=0)
    return np.where(ordered[after] - values < values - ordered[before], after, before)


def pairs(a: np.ndarray, b: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """The places of paired times. Each time of the shorter row takes its nearest, if that is within `tolerance`."""
    tolerance = number(tolerance, "the tolerance")
    short, long = (a, b) if len(a) <= len(b) else (b, a)
    if np.array_equal(a, b):  # then even repeated times pair row by row
        return np.arange(len(a)), np.arange(len(b))
    partner = nearest(long, short)
    gaps = abs(long[partner] - short)
    kept = np.flatnonzero(gaps <= tolerance)
    if not len(kept):
        raise InputError(
            f"no two times are within the tolerance of {tolerance:g} s, and the nearest are {gaps.min():.3g} s "
            f"apart: one trajectory runs from {a[0]} to {a[-1]}, and the other from {b[0]} to {b[-1]}"
        )
    return (kept, partner[kept]) if short is a else (partner[kept], kept)


def unit_name(unit: str) -> Unit:
    """The name in `UNITS` of which this is a spelling."""
    for name, spellings in UNITS.items():
        if unit in (name, *spellings):
            return name
    raise InputError(f"the unit is {unit!r:.80}; it must be 'frames' ('f'), 'seconds' ('s') or 'metres' ('m')")


def spans(times: np.ndarray, reference: Group, delta: float, unit: Unit) -> tuple[np.ndarray, np.ndarray]:
    """The first and last rows of every span of about `delta` "frames", "seconds" or "metres"."""
    delta = number(delta, "delta", positive=True)
    if unit == "frames":
        along = np.arange(len(times))
    elif unit == "seconds":
        along = times - times[0]
    else:
        steps = _lengths(np.diff(positions(reference), axis=0))
        along = np.concatenate([[0], np.cumsum(steps)])
    tolerance = 0 if unit == "frames" else SPAN_TOLERANCE * delta
    last = nearest(along, along + delta)
    first = np.flatnonzero(abs(along[last] - along - delta) <= tolerance)
    if not len(first):
        raise InputError(
            f"no two paired poses are {delta:g} {unit} apart; the {len(along)} of them span {along[-1]:g} {unit}"
        )
    return first, last[first]


# Errors


def absolute_errors(times: np.ndarray, poses: Group, reference: Group) -> PoseErrors:
    """The length and the angle of Qᵢ⁻¹ Pᵢ, for the poses P and the reference Q."""
    parts = _comparable(poses, reference)
    translation = rotation = None
    if parts.positions is not None:
        p, q = parts.positions
        translation = _lengths(p - q)
    if parts.rotations is not None:
        P, Q = parts.rotations
        rotation = _lengths(P - Q)
    return PoseErrors(times, translation, rotation)


def relative_errors(times: np.ndarray, poses: Group, reference: Group, i: np.ndarray, j: np.ndarray) -> PoseErrors:
    """The length and the angle of (Qᵢ⁻¹ Qⱼ)⁻¹ Pᵢ⁻¹ Pⱼ. Without rotations, how far ‖pⱼ - pᵢ‖ is from ‖qⱼ - qᵢ‖."""
    if _comparable(poses, reference).rotations is not None:
        return absolute_errors(times[i], poses[i].between(poses[j]), reference[i].between(reference[j]))
    p, q = positions(poses), positions(reference)
    return PoseErrors(times[i], abs(_lengths(p[j] - p[i]) - _lengths(q[j] - q[i])), None)


def _comparable(poses: Group, reference: Group) -> CommonParts:
    if (parts := common_parts(poses, reference)) is None:
        raise InputError(
            f"the poses are in {type(poses)} and the reference in {type(reference)}; "
            "errors need both in one SE(n), or one or both with only its positions, Rn(n), or its rotations, SO(n)"
        )
    return parts


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
