"""Time stamps between decimal text and integer nanoseconds, exactly.

A float64 of seconds since 1970 is off by up to 119 ns, so the digits never pass through one.
"""

import numpy as np

DIGITS_TO_NANOSECONDS = {"s": 9, "ms": 6, "us": 3, "ns": 0}
MAX_NANOSECONDS = 9.2e18  # just inside int64: 291 years either side of 1970

_POWERS = np.array([0, *(10**k for k in range(19)), 0])  # 10ᵏ for k from -1 to 19, where it is whole and fits


def parse_stamps(text: np.ndarray, unit: str) -> np.ndarray:
    """The nearest nanoseconds to byte strings that are known to be decimal numbers within range."""
    characters = text.view(np.uint8).reshape(len(text), -1).T.copy()  # a stamp to a column
    place = np.arange(len(characters), dtype=np.int16)[:, None]
    digits = characters - ord("0")
    digits *= digits < 10
    end, mark = _first(characters == 0, place), _first(characters > ord("9"), place)  # the exponent's e
    point = np.minimum(_first(characters == ord("."), place), np.minimum(mark, end))
    power = point + DIGITS_TO_NANOSECONDS[unit] - place - (place < point)  # of ten, at each digit
    if (first := mark.min()) < len(place):
        tail, after = slice(first, None), place[first:] > mark
        size = np.minimum((digits[tail] * after * 10.0 ** (end - 1 - place[tail])).sum(axis=0), 99).astype(np.int16)
        power += np.where((after & (characters[tail] == ord("-"))).any(axis=0), -size, size)
        digits[tail] *= ~after

    total = np.einsum("ij,ij->j", _POWERS.take(power + 1, mode="clip"), digits)
    total += ((power == -1) & (digits >= 5)).any(axis=0)
    return np.where(characters[0] == ord("-"), -total, total)


def _first(marked: np.ndarray, place: np.ndarray) -> np.ndarray:
    """The first marked place in each column, or else the one past its end."""
    return len(place) - (marked * (len(place) - place)).max(axis=0)


def format_seconds(stamps: np.ndarray) -> np.ndarray:
    """Nanoseconds as seconds with nine decimals."""
    seconds, rest = np.divmod(np.abs(stamps), 10**9)
    parts = zip(np.where(stamps < 0, "-", "").tolist(), seconds.tolist(), rest.tolist(), strict=True)
    return np.fromiter(map("%s%d.%09d".__mod__, parts), object, len(stamps))
