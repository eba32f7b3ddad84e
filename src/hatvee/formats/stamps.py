"""Time stamps between decimal text and integer nanoseconds, exactly.

A float64 of seconds since 1970 is off by up to 119 ns, so the digits never pass through one.
"""

import numpy as np

DIGITS_TO_NANOSECONDS = {"s": 9, "ms": 6, "us": 3, "ns": 0}
MAX_NANOSECONDS = 9.2e18  # just inside int64: 291 years either side of 1970

# The nanoseconds that each digit is worth at each power of ten from -2 to 19. The digit at -1 only rounds.
_LOWEST_POWER = -2
_WORTH = np.array([[0] * 10, [0] * 5 + [1] * 5, *(10**k * np.arange(10) for k in range(19)), [0] * 10])
_MARKS = np.frombuffer(b" e.", np.uint8)[:, None, None]
_LOWER_CASE = 32  # this bit turns E into e, and the NUL bytes that pad a string into spaces


def parse_stamps(text: np.ndarray, unit: str) -> np.ndarray:
    """The nearest nanoseconds to byte strings that are known to be decimal numbers within range.

    >>> parse_stamps(np.array([b"1403715529.112143517", b"-2.5e-3"]), "s").tolist()
    [1403715529112143517, -2500000]
    """
    characters = text.view(np.uint8).reshape(len(text), -1).T.copy()  # a stamp to a column
    length = len(characters)
    place = np.arange(length, dtype=np.int16)[:, None]
    digits = characters - ord("0")
    digits *= digits < 10  # a sign, a point or an e counts as 0

    # The first place of the padding, of the e and of the point; `length` where there is none.
    is_mark = (characters | _LOWER_CASE) == _MARKS
    end, e, point = length - (is_mark * (length - place)).max(axis=1)
    point = np.minimum(point, np.minimum(e, end))
    power = point + DIGITS_TO_NANOSECONDS[unit] - place - (place < point)  # of ten, at each digit

    if (first_e := e.min()) < length:
        tail = slice(first_e, None)
        in_exponent = place[tail] > e
        exponent = (digits[tail] * in_exponent * 10.0 ** (end - 1 - place[tail])).sum(axis=0)
        exponent = np.minimum(exponent, 99).astype(np.int16)
        is_negative = (in_exponent & (characters[tail] == ord("-"))).any(axis=0)
        power += np.where(is_negative, -exponent, exponent)
        digits[tail] *= ~in_exponent

    total = _WORTH.take(10 * (power - _LOWEST_POWER) + digits, mode="clip").sum(axis=0)
    return np.negative(total, out=total, where=characters[0] == ord("-"))


def format_seconds(stamps: np.ndarray) -> np.ndarray:
    """Nanoseconds as seconds with nine decimals."""
    seconds, rest = np.divmod(np.abs(stamps), 10**9)
    parts = zip(np.where(stamps < 0, "-", "").tolist(), seconds.tolist(), rest.tolist(), strict=True)
    return np.fromiter(map("%s%d.%09d".__mod__, parts), object, len(stamps))
