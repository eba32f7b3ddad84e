"""Time stamps between decimal text and integer nanoseconds, exactly.

A float64 of seconds since 1970 is off by up to 119 ns, so the digits never pass through one.
"""

import numpy as np

DIGITS_TO_NANOSECONDS = {"s": 9, "ms": 6, "us": 3, "ns": 0}
MAX_NANOSECONDS = 9.2e18  # just inside int64: 291 years either side of 1970

_MARKS = np.frombuffer(b" e.", np.uint8)[:, None, None]  # the end, the exponent and the point, with bit 5 set

# The nanoseconds of each digit at each power of ten from -2 to 19. The first decimal rounds.
_WORTH = np.array([[0] * 10, [0] * 5 + [1] * 5, *(10**k * np.arange(10) for k in range(19)), [0] * 10])


def parse_stamps(text: np.ndarray, unit: str) -> np.ndarray:
    """The nearest nanoseconds to byte strings that are known to be decimal numbers within range."""
    characters = text.view(np.uint8).reshape(len(text), -1).T.copy()  # a stamp to a column
    place = np.arange(len(characters), dtype=np.int16)[:, None]
    digits = characters - ord("0")
    digits *= digits < 10
    to_go = (((characters | 32) == _MARKS) * (len(place) - place)).max(axis=1)
    end, mark, point = len(place) - to_go  # the first place of each, or else the one past the last
    point = np.minimum(point, np.minimum(mark, end))
    power = point + DIGITS_TO_NANOSECONDS[unit] - place - (place < point)  # of ten, at each digit
    if (first := mark.min()) < len(place):
        tail, after = slice(first, None), place[first:] > mark
        size = np.minimum((digits[tail] * after * 10.0 ** (end - 1 - place[tail])).sum(axis=0), 99).astype(np.int16)
        power += np.where((after & (characters[tail] == ord("-"))).any(axis=0), -size, size)
        digits[tail] *= ~after

    total = _WORTH.take(10 * power + 20 + digits, mode="clip").sum(axis=0)
    return np.negative(total, out=total, where=characters[0] == ord("-"))


def format_seconds(stamps: np.ndarray) -> np.ndarray:
    """Nanoseconds as seconds with nine decimals."""
    seconds, rest = np.divmod(np.abs(stamps), 10**9)
    parts = zip(np.where(stamps < 0, "-", "").tolist(), seconds.tolist(), rest.tolist(), strict=True)
    return np.fromiter(map("%s%d.%09d".__mod__, parts), object, len(stamps))
