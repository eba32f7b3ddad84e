"""From LLVM IR to code in memory, for this processor. This is the only file that calls LLVM.

Loading LLVM takes longer than the rest of hatvee, so others import this file only when they have code to load.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import llvmlite
import llvmlite.binding as llvm

from hatvee import compiling, memory
from hatvee.native import cache as disk
from hatvee.native import processor

# LLVM's older linker places a module's code and its constants separately. On Arm they can land too far apart to refer
# to each other, and the process aborts. JITLink keeps them together, but llvmlite does not offer it on Windows.
_JIT_LINK = sys.platform != "win32"
_CODE_MODEL = {"reloc": "pic", "codemodel": "small"} if _JIT_LINK else {}
_MODULES_PER_LINKER = 100  # a linker keeps 10 kB of each, even unloaded, until the linker itself is freed


class Module(NamedTuple):
    """Code to load. Its `source` is asked for only if no machine code is kept under its `key`."""

    key: str
    source: Callable[[], str]
    exports: Sequence[str]
    imports: Mapping[str, int] = MappingProxyType({})  # addresses by name, which differ from run to run
    optimize: bool = False  # whether LLVM's optimiser should run before its code generator


class Library:
    """A loaded module. Its code stays in memory for as long as something refers to this object."""

    def __init__(self, addresses: dict[str, int]):
        self.addresses = addresses

    def function(self, name: str, prototype: Callable[[int], Any]) -> Any:
        """An exported function, as an instance of a ctypes prototype. It keeps the library alive."""
        function = prototype(self.addresses[name])
        function.library = self
        return function


class _Linked(NamedTuple):
    code: llvm.ResourceTracker
    linker: llvm.LLJIT  # which must outlive it


# Every call into LLVM holds this lock, and so does a fork, so that a child never inherits LLVM half-way through a job.
# Whoever holds it must import nothing and take no other lock: other handlers of the fork may already have that one.
_lock = threading.RLock()
_linked: dict[str, _Linked] = {}
_in_use: WeakValueDictionary[str, Library] = WeakValueDictionary()
_serial_numbers = itertools.count()
_open_contexts: list[llvm.ContextRef] = []  # after Ctrl-C one stays here, since freeing it before its module crashes

memory.keep_freed_pages()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def host() -> tuple[str, str]:
    """The processor's name and features."""
    with _lock:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def load(module: Module) -> Library:
    """Find a module's code in memory or on disk, or else compile it."""
    target = host(), processor.vector_bytes(), sys.platform, _CODE_MODEL
    identity = module.key, module.optimize, target, llvmlite.__version__
    name = hashlib.sha256(repr(identity).encode()).hexdigest()
    with _lock:
        if name in _linked:
            return _library(name, module)
    code = disk.read(name)
    if code is None:
        compiling.announce()
        code = _compile(module.source(), module.optimize)
        disk.write(name, code)
    with _lock:
        if name not in _linked:  # another thread may have been quicker
            _unload_unused()
            _linked[name] = _link(code, module)
        return _library(name, module)


def _library(name: str, module: Module) -> Library:
    addresses = {symbol: _linked[name].code[symbol] for symbol in module.exports}
    return _in_use.setdefault(name, Library(addresses))


def _unload_unused() -> None:
    """This is not left to the garbage collector, which would call LLVM without the lock."""
    for name in _linked.keys() - _in_use.keys():
        _linked.pop(name).code.close()


def _compile(source: str, optimize: bool) -> bytes:
    with _lock:
        context = llvm.create_context()  # a shared one would keep every constant that it has met
        _open_contexts.append(context)
        with llvm.parse_assembly(source, context) as module:
            module.triple = llvm.get_process_triple()
            module.data_layout = str(_target().target_data)
            if optimize:
                module.verify()
                _optimize(module)
            code: bytes = _target().emit_object(module)
        _open_contexts.pop().close()
    return code


def _optimize(module: llvm.ModuleRef) -> None:
    with (
        llvm.create_pipeline_tuning_options(speed_level=3) as options,
        llvm.create_pass_builder(_target(), options) as builder,
        builder.getModulePassManager() as passes,
    ):
        passes.run(module, builder)


def _link(code: bytes, module: Module) -> _Linked:
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol, address in module.imports.items():
        library.import_symbol(symbol, address)
    for symbol in module.exports:
        library.export_symbol(symbol)
    # LLVM never takes a name twice, even if Ctrl-C cut the first attempt short or the code was unloaded since.
    number = next(_serial_numbers)
    linker = _linker(number // _MODULES_PER_LINKER)
    return _Linked(library.link(linker, f"hatvee {number}"), linker)


@cache
def _target() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*host(), opt=2, jit=True, **_CODE_MODEL)


@lru_cache(maxsize=1)
def _linker(generation: int) -> llvm.LLJIT:
    return llvm.create_lljit_compiler(_target(), use_jit_link=_JIT_LINK)
