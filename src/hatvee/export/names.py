"""Users' names as identifiers that mean nothing else to C99, to C++ or to math.h."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue contract_assert decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if import inline int long module mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile
    while xor xor_eq
"""
_PREDEFINED = """
    assert complex errno i386 imaginary linux main math_errhandling mips noreturn offsetof signgam sparc std stderr
    stdin stdout sun unix
"""
# Each of these comes with a suffix for each precision too, as in sinf, sinl and sinf128.
_MATH = """
    abs acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi canonicalize cbrt ceil compoundn copysign
    cos cosh cospi dadd ddiv dfma dmul drem dsqrt dsub erf erfc exp exp10 exp10m1 exp2 exp2m1 expm1 fabs fadd fdim fdiv
    ffma finite floor fma fmax fmaximum fmaxmag fmin fminimum fminmag fmod fmul fpclassify frexp fromfp fromfpx fsqrt
    fsub gamma getpayload hypot ilogb iscanonical iseqsig isfinite isgreater isgreaterequal isinf isless islessequal
    islessgreater isnan isnormal issignaling issubnormal isunordered iszero j0 j1 jn ldexp lerp lgamma llogb llrint
    llround log log10 log10p1 log1p log2 log2p1 logb logp1 lrint lround modf nan nearbyint nextafter nextdown nexttoward
    nextup pow pown powr remainder remquo rint rootn round roundeven rsqrt scalb scalbln scalbn setpayload setpayloadsig
    signbit significand sin sincos sinh sinpi sqrt tan tanh tanpi tgamma totalorder totalordermag trunc ufromfp ufromfpx
    y0 y1 yn
"""
_RESERVED = re.compile(
    "|".join(
        [
            *_KEYWORDS.split(),
            *_PREDEFINED.split(),
            rf"({'|'.join(_MATH.split())})(_mag)?(_num)?(f|l|f\d+x?)?(_r)?",
            r"f(32|64)x?(add|sub|mul|div|fma|sqrt)f\d+x?",
            r"\w{3,}_t",  # types, such as size_t
            r"[A-Z]{2}([A-Z0-9_]*[A-Z0-9])?",  # macros, such as NAN and FP_ZERO
            r"M_[A-Z0-9_]*[A-Z0-9](f|l|f\d+x?)?",  # constants, such as M_PI and M_PIf
        ]
    )
)

# A parameter may hide one of these functions and types of the C library, but a function would clash with it.
_LIBRARY = """
    abort alloca atof atoi calloc carg cimag clock conj creal div exit free index labs malloc memcpy memset printf puts
    qsort rand random read realloc remove rename select signal sleep system time uint ulong ushort write
"""


def identifier(name: str) -> str:
    """The name itself if C can take it, and otherwise one like it: θ becomes `theta`, and `new` becomes `new_`."""
    text = "".join(map(_spelled, unicodedata.normalize("NFKD", name)))
    text = "_".join(re.findall("[A-Za-z0-9]+", text))  # C and C++ keep names like _X and a__b for themselves
    if not text[:1].isalpha():
        text = "x" + text
    return text + "_" if _RESERVED.fullmatch(text) else text


def function_identifier(name: str) -> str:
    """Likewise, for the name of a function. An underscore at its end stays."""
    text = identifier(name)
    if text in _LIBRARY.split() or name == text + "_":
        return text + "_"
    return text


def _spelled(character: str) -> str:
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
    if greek is None:
        return "" if unicodedata.combining(character) else character
    letter = greek[2].lower().replace("lamda", "lambda")
    return letter if greek[1] == "SMALL" else letter.capitalize()


class Names:
    """The identifiers of one function, all different."""

    def __init__(self, *taken: str):
        self._taken = set(taken)

    def claim(self, wish: str) -> str:
        """An unused identifier, as close to the wish as may be."""
        numbered = (f"{wish}_{number}" for number in itertools.count(2))
        return next(self._unused(itertools.chain([wish], numbered)))

    def temporaries(self) -> Iterator[str]:
        return self._unused(f"v{number}" for number in itertools.count())

    def _unused(self, wishes: Iterator[str]) -> Iterator[str]:
        for name in map(identifier, wishes):
            if name not in self._taken:
                self._taken.add(name)
                yield name
