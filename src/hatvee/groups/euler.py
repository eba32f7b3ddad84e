"""Euler angles in all 24 conventions, to and from quaternions."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from hatvee.errors import InputError
from hatvee.groups.group import Group
from hatvee.groups.manifold import Array


def axes(seq: str, least: int) -> list[int]:
    """The numbers of the axes that `seq` spells."""
    spelled = set(seq) <= set("xyz") or set(seq) <= set("XYZ")
    if not (spelled and least <= len(seq) <= 3 and all(map(operator.ne, seq, seq[1:]))):
        raise InputError(
            f"the Euler sequence is {seq!r}; it must be {'3' if least == 3 else '1 to 3'} letters, all of 'XYZ' "
            "(the body's axes) or all of 'xyz' (the world's), with no letter twice in a row"
        )
    return ["xyz".index(letter) for letter in seq.lower()]


def rotation(group: type[Group], seq: str, degrees: bool, angles: Array) -> Group:
    """The product of the turns about each axis: from the left for the body's axes, from the right for the world's."""
    halves = (np.radians(angles) if degrees else angles) / 2
    turns = [
        group._of(np.sin(half) * np.eye(4)[axis] + np.cos(half) * np.eye(4)[3])
        for axis, half in zip(axes(seq, 1), halves, strict=True)
    ]
    return reduce(operator.matmul, turns if seq.isupper() else turns[::-1])


def angles(seq: str, degrees: bool, q: Array) -> Array:
    """The method of Bernardes and Viollet (2022).

    For turns (α, β, γ) about the world's axes i, j, i, the quaternion's components along 1, i, j and i × j are
    cos(β/2) (cos σ, sin σ) and sin(β/2) (cos δ, sin δ), where σ = (γ + α)/2 and δ = (γ - α)/2. A quarter turn
    about j brings a sequence of three different axes to that form.
    """
    order = -1 if seq.isupper() else 1  # turns about the body's axes are those about the world's, in reverse
    i, j, last = axes(seq, 3)[::order]
    parity = 1 if (j - i) % 3 == 1 else -1
    a = q[3]
    b = q[i]
    c = q[j]
    d = parity * q[3 - i - j]
    if last != i:
        a, b, c, d = a - c, b + d, c + a, d - b
    cosine = np.hypot(a, b)
    sine = np.hypot(c, d)
    beta = 2 * np.arctan2(sine, cosine)
    sigma = np.arctan2(b, a)
    delta = np.arctan2(d, c)

    # At gimbal lock only one of σ and δ is known, and the other is chosen to make the sequence's third angle 0.
    sigma = np.where(_negligible(cosine, sine), -order * delta, sigma)
    delta = np.where(_negligible(sine, cosine), -order * sigma, delta)

    alpha = sigma - delta
    gamma = sigma + delta
    if last != i:
        beta = beta - np.pi / 2
        gamma = parity * gamma
    result = np.stack([_wrapped(alpha), beta, _wrapped(gamma)][::order])
    return np.degrees(result) if degrees else result


def _negligible(small: Array, large: Array) -> Array:
    """Whether `small` is only the rounding of `large`, in float32 as in float64."""
    return large + small / 16 == large


def _wrapped(angle: Array) -> Array:
    return angle + np.where(angle > np.pi, -2 * np.pi, np.where(angle < -np.pi, 2 * np.pi, 0.0))
