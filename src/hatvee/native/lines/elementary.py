"""The graph's operations on vectors. Most elementary functions are inline polynomials, good to 2 ulp (tanh to 3)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hatvee.native import ir
from hatvee.native.lines.lanes import LaneFunction

# `contract` lets a product and a sum fuse into one instruction, which rounds once.
_INSTRUCTIONS = {
    "add": "fadd contract",
    "subtract": "fsub contract",
    "multiply": "fmul contract",
    "divide": "fdiv",
    "less": "fcmp olt",
    "less_equal": "fcmp ole",
    "equal": "fcmp oeq",
    "not_equal": "fcmp une",
    "logical_and": "and",
    "logical_or": "or",
}
_INTRINSICS = {"absolute": "fabs", "floor": "floor", "sqrt": "sqrt"}

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")
_LOG_TWO = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_SATURATED = 20.0  # beyond this, tanh rounds to 1

# Chebyshev fits of (atan(t)/t - 1)/t² in t², for |t| ≤ tan(π/8).
_ARCTANGENT = {
    ir.FLOAT: (
        -0.3333333176116852,
        0.19999540483648964,
        -0.1426395559798464,
        0.10743731490791084,
        -0.06451928208121749,
    ),
    ir.DOUBLE: (
        *(-0.3333333333333333, 0.1999999999999552, -0.14285714284666542, 0.11111111015256361),
        *(-0.09090904578123903, 0.07692183190826087, -0.06664511447381948, 0.0585814891280221),
        *(-0.0508544973794026, 0.03923165829558719, -0.01917688711906226),
    ),
}


def emit(code: LaneFunction, op: str, args: list[ir.Value]) -> ir.Value:
    """Write one operation. Any that is not named here is the C library's function of that name."""
    if op in _INSTRUCTIONS:
        return code.binary(_INSTRUCTIONS[op], *args)
    if op in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[op], *args)
    if op == "rounded_multiply":  # the fence is for Arm, where LLVM fuses any product into a sum that allows it
        return code.intrinsic("arithmetic.fence", code.binary("fmul", *args))
    if op == "logical_not":
        return ~args[0]
    if op == "negative":
        return -args[0]
    if op == "where":
        return code.select(*args)
    if op in _WRITTEN_OUT:
        return _WRITTEN_OUT[op](code, *args)
    if op in ("sin", "cos"):
        sine, cosine = code.once(("circle", args[0].name), lambda: _sine_and_cosine(code, args[0]))
        return sine if op == "sin" else cosine
    return code.each("pow" if op == "power" else op, *args)


def _horner(x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    result = x.code.constant(x.type, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _fmod(code: LaneFunction, a: ir.Value, b: ir.Value) -> ir.Value:
    """C's remainder, which is exact and has the sign of a."""
    dividend = abs(a)
    divisor = abs(b)
    quotient = code.intrinsic("floor", dividend / divisor)
    remainder = code.intrinsic("fma", -quotient, divisor, dividend)
    remainder = code.where(remainder < 0, remainder + divisor, remainder)  # the division rounded up to a whole number
    ordinary = (quotient < 2.0 ** np.finfo(code.dtype).nmant) & (divisor < math.inf)
    return code.rarely(~ordinary, lambda: code.each("fmod", a, b), code.intrinsic("copysign", remainder, a))


def _sine_and_cosine(code: LaneFunction, angle: ir.Value) -> tuple[ir.Value, ir.Value]:
    digits = np.finfo(code.dtype).nmant + 1
    turn_digits = 20 if code.scalar == ir.DOUBLE else 12  # of the number of quarter turns
    terms = 8 if code.scalar == ir.DOUBLE else 5

    # The C library brings an angle of very many turns back to one.
    angle = code.rarely(
        abs(angle) > 2.0**turn_digits,
        lambda: code.each("atan2", code.each("sin", angle), code.each("cos", angle)),
        angle,
    )

    # r = angle - k π/2 (Cody and Waite), with π/2 in pieces so short that each product with k is exact.
    k = code.intrinsic("rint", angle * (2 / math.pi))
    r = angle
    rest = _HALF_PI
    for piece_digits in (digits - turn_digits,) * 3 + (digits,):
        unit = Fraction(2) ** (math.frexp(rest)[1] - piece_digits)
        piece = round(rest / unit) * unit
        r = r - k * float(piece)
        rest -= piece

    square = r * r
    sine = r + r * square * _horner(square, [(-1) ** (n + 1) / math.factorial(2 * n + 3) for n in range(terms)])
    cosine = _horner(square, [(-1) ** n / math.factorial(2 * n) for n in range(terms + 1)])

    # Turn (cosine, sine) by k quarter turns, with k brought into -2..2.
    k = k - 4 * code.intrinsic("rint", k * 0.25)
    odd = abs(k).equals(1)
    sign = 1 - abs(k)  # for an even k
    return code.where(odd, k * cosine, sign * sine), code.where(odd, -(k * sine), sign * cosine)


class _Exponential(NamedTuple):
    """eˣ = (1 + excess) power"""

    excess: ir.Value
    power: ir.Value  # of two
    is_extreme: ir.Value  # whether that is out of range, or x is NaN


def _exponential(code: LaneFunction, x: ir.Value) -> _Exponential:
    info = np.finfo(code.dtype)

    # x = k log 2 + r, with log 2 in two pieces. The product of k with the first is exact.
    k = code.intrinsic("rint", x * float(1 / _LOG_TWO))
    short = round(_LOG_TWO * 2**12) / 2**12
    r = x - k * short - k * float(_LOG_TWO - Fraction(short))
    terms = 12 if code.scalar == ir.DOUBLE else 6
    excess = r + r * r * _horner(r, [1 / math.factorial(n + 2) for n in range(terms)])

    # The sum leaves k plus the exponent's bias in the last bits, and the shift makes that the exponent of 2ᵏ.
    biased = code.cast("bitcast", k + (2.0**info.nmant + info.maxexp - 1), ir.vector(code.lanes, f"i{info.bits}"))
    power = code.cast("bitcast", code.binary("shl", biased, info.nmant), code.vector)
    return _Exponential(excess, power, ~(abs(k) < -info.minexp))


def _exp(code: LaneFunction, x: ir.Value) -> ir.Value:
    excess, power, is_extreme = _exponential(code, x)
    return code.rarely(is_extreme, lambda: code.each("exp", x), (1 + excess) * power)


def _expm1(code: LaneFunction, x: ir.Value) -> ir.Value:
    excess, power, is_extreme = _exponential(code, x)
    usual = code.intrinsic("copysign", excess * power + (power - 1), x)  # the sum loses the sign of a zero
    return code.rarely(is_extreme, lambda: code.each("expm1", x), usual)


def _tanh(code: LaneFunction, x: ir.Value) -> ir.Value:
    size = code.where(abs(x) > _SATURATED, _SATURATED, abs(x))
    t = _expm1(code, size + size)
    return code.intrinsic("copysign", t / (t + 2), x)


def _log(code: LaneFunction, x: ir.Value) -> ir.Value:
    # x = (1 + f) 2ᵉ, with 1 + f between √½ and √2.
    m, e = code.frexp(x)
    high = m > math.sqrt(2)
    f = code.where(high, 0.5 * m, m) - 1
    e = code.where(high, e + 1, e)

    # log(1 + f) = 2 atanh s = 2s + s·tail, where s = f/(2 + f). Writing 2s as f - s f keeps the leading term exact.
    s = f / (2 + f)
    terms = 10 if code.scalar == ir.DOUBLE else 4
    tail = s * s * _horner(s * s, [2 / (2 * n + 3) for n in range(terms)])
    short = round(_LOG_TWO * 2**12) / 2**12  # its product with e is exact
    usual = e * short + (f - (s * (f - tail) - e * float(_LOG_TWO - Fraction(short))))
    ordinary = (x > float(np.finfo(code.dtype).tiny)) & (x < math.inf)
    return code.rarely(~ordinary, lambda: code.each("log", x), usual)


def _log1p(code: LaneFunction, x: ir.Value) -> ir.Value:
    rounded = 1 + x
    lost = x - (rounded - 1)
    correction = code.where(abs(lost) > 0, lost / rounded, 0.0)  # none at -1 and at infinity
    return code.intrinsic("copysign", _log(code, rounded) + correction, x)


def _arctan2(code: LaneFunction, y: ir.Value, x: ir.Value) -> ir.Value:
    where = code.where
    steep = abs(y) > abs(x)
    low = where(steep, abs(x), abs(y))
    high = where(steep, abs(y), abs(x))

    # atan(low/high) = π/4 + atan((low - high)/(low + high)) keeps the ratio under tan(π/8).
    wide = low > math.tan(math.pi / 8) * high
    t = where(wide, low - high, low) / where(wide, low + high, high)
    angle = t + t * (t * t) * _horner(t * t, _ARCTANGENT[code.scalar]) + where(wide, math.pi / 4, 0.0)
    angle = where(low.equals(high), where(low > 0, math.pi / 4, 0.0), angle)  # also 0/0 and ∞/∞

    angle = where(steep, math.pi / 2 - angle, angle)
    angle = where(code.intrinsic("copysign", 1.0, x) < 0, math.pi - angle, angle)
    return code.intrinsic("copysign", angle, y)


_WRITTEN_OUT: dict[str, Callable[..., ir.Value]] = {
    "fmod": _fmod,
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "arctan2": _arctan2,
}
