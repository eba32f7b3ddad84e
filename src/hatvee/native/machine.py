"""From LLVM IR to code in memory, for this processor. Object code is kept on disk, so it compiles once."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from hatvee import compiling, memory

# Where compiled code finds a tuple's items and an array's data, as CPython's and NumPy's C interfaces publish.
TUPLE_ITEMS, ARRAY_DATA = tuple.__basicsize__, object.__basicsize__

_lock = threading.RLock()
_loaded: dict[str, Any] = {}  # never unloaded: Python's function objects point into this code

memory.keep_freed_pages()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def host() -> tuple[str, str]:
    """The processor's name and features."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def vector_bytes() -> int:
    """How much each operation works on. Where registers are narrower than 32 bytes, LLVM uses two."""
    return 64 if "+avx512vl" in host()[1] else 32


def load(key: str, exports: Sequence[str], imports: Mapping[str, int], source: Callable[[], str]) -> list[int]:
    """The addresses of a module's `exports`. Its `source` is asked for only if no code is kept under this `key`."""
    name = hashlib.sha256(repr((key, host(), llvmlite.__version__)).encode()).hexdigest()
    with _lock:
        if name not in _loaded:
            library = llvm.JITLibraryBuilder().add_object_img(_object_code(name, source)).add_current_process()
            for symbol, address in imports.items():
                library.import_symbol(symbol, address)
            for symbol in exports:
                library.export_symbol(symbol)
            _loaded[name] = library.link(_linker(), name)
        return [_loaded[name][symbol] for symbol in exports]


def _object_code(name: str, source: Callable[[], str]) -> bytes:
    """A stored file is the code after its own hash, so that a damaged or half-written one is compiled again."""
    path = Path(os.environ.get("HATVEE_CACHE") or platformdirs.user_cache_dir("hatvee"), name)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    compiling.announce()
    module = llvm.parse_assembly(source(), llvm.create_context())
    module.triple = llvm.get_process_triple()
    code: bytes = _target().emit_object(module)
    with suppress(OSError):  # without a cache, each process compiles for itself
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


@cache
def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(*host(), opt=2, jit=True)


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_target())
