"""Compiles a kernel's LLVM IR with Numba, and keeps the result on disk.

Each kernel has a folder, named by a hash of its IR and of the tools that compile it. So a change to
any Python code that shapes the kernel, wherever that code is, leads to another folder. The folder
is built aside and renamed into place, so processes that race see all of it or none. It carries a
checksum, because loading damaged machine code could crash or compute nonsense. Whatever goes wrong
with the disk, the kernel is compiled in memory instead.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from eagerflow.kernels.cpu.llvm import processor

# It trusts its arguments: Numba's dispatcher takes longer to check them than a small loop runs.
Compiled: TypeAlias = Callable[..., int]

# Numba caches only what it finds in a file. It unpacks the arguments, and releases the GIL.
_SOURCE = """\
from numba import types
from eagerflow.kernels.cpu.cache import calling

call = calling("kernel_entry", '''
{module}
''')
SIGNATURE = types.int64({signature})

def kernel_function({names}):
    return call(({names}))
"""
# Kernels allocate nothing, and without Numba's run time a call need not count its arrays' owners.
_OPTIONS = {"nogil": True, "no_cfunc_wrapper": True, "_nrt": False}

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would inherit Numba's lock, held for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def cache_folder() -> Path:
    """`$EAGERFLOW_CACHE_DIR`, or else `eagerflow` in the user's cache folder."""
    if chosen := os.environ.get("EAGERFLOW_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eagerflow"


def machine_code(module: str, numba_types: Sequence[str]) -> Compiled:
    """A function of arguments of these types, which calls `kernel_entry` in the IR `module`."""
    names = "".join(f"a{i}, " for i in range(len(numba_types)))
    source = _SOURCE.format(module=module, signature=", ".join(numba_types), names=names)
    with _lock:
        name = "eagerflow_" + hashlib.sha256((_toolchain() + source).encode()).hexdigest()[:32]
        # Numba links cached code by function name, so no two kernels may share one.
        source = source.replace("kernel_function", name).replace("kernel_entry", f"{name}_entry")
        try:
            return _from_disk(cache_folder() / name, source)
        except (OSError, RuntimeError):  # RuntimeError: no home, or Numba found nowhere to write
            return _compile(name, source, None)


@functools.cache
def _toolchain() -> str:
    import llvmlite
    import numba

    versions = sys.version, numba.__version__, llvmlite.__version__, processor().description
    return hashlib.sha256(repr(versions).encode() + Path(__file__).read_bytes()).hexdigest()


def calling(entry: str, module: str) -> object:
    """A Numba intrinsic that links `module` in, and calls its `entry` with a tuple's address."""
    from llvmlite import binding, ir
    from numba import int64
    from numba.core import cgutils
    from numba.core.base import BaseContext
    from numba.extending import intrinsic

    def emit(context: BaseContext, builder: ir.IRBuilder, _: object, args: tuple) -> ir.Value:
        parsed = binding.parse_assembly(module)
        parsed.triple, parsed.data_layout = builder.module.triple, builder.module.data_layout
        parsed.verify()
        context.active_code_library.add_llvm_module(parsed)
        address = cgutils.alloca_once_value(builder, args[0])
        callee = ir.Function(builder.module, ir.FunctionType(ir.IntType(64), [address.type]), entry)
        return builder.call(callee, [address])

    return intrinsic(lambda typing, arguments: (int64(arguments), emit))


def _from_disk(folder: Path, source: str) -> Compiled:
    if folder.exists():
        if _is_whole(folder):
            with contextlib.suppress(Exception):  # another process may be replacing it
                return _compile(folder.name, source, folder / "kernel.py")
        shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix="draft_", dir=folder.parent))
    try:
        (draft / "kernel.py").write_text(source, encoding="utf-8")
        kernel = _compile(folder.name, source, draft / "kernel.py")
        with contextlib.suppress(OSError):  # another process was faster
            (draft / "checksum").write_bytes(_checksum(draft))
            draft.rename(folder)
        return kernel
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _checksum(folder: Path) -> bytes:
    files = [folder / "kernel.py", *sorted(folder.glob("__pycache__/*.nb[ic]"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest().encode()


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / "checksum").read_bytes() == _checksum(folder)
    except OSError:
        return False


def _compile(name: str, source: str, file: Path | None) -> Compiled:
    """Numba keeps its cache beside `file`, and loads from there if it can."""
    import numba

    module = sys.modules[name] = types.ModuleType(name)  # Numba imports it to load from its cache
    try:
        exec(compile(source, str(file or f"<{name}>"), "exec"), vars(module))
        compiler = numba.njit(module.SIGNATURE, cache=file is not None, **_OPTIONS)
        [result] = compiler(getattr(module, name)).overloads.values()
        return result.entry_point
    finally:
        del sys.modules[name]
