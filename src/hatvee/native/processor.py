"""The width of this processor's vectors. NumPy is asked and not LLVM, so that defining a kernel loads no compiler."""

from functools import cache

import numpy as np

_AVX512 = {"AVX512_SKX", "X86_V4"}  # its names in older and in newer NumPy


@cache
def vector_bytes() -> int:
    """How much each operation works on. Where registers are narrower than this, LLVM uses several."""
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    present = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return 64 if present & _AVX512 else 32
