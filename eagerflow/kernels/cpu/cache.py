"""Compiles generated source with Numba, and keeps the result on disk.

Each kernel has a folder, named by a hash of everything that its machine code depends on. The folder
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
from collections.abc import Callable
from pathlib import Path
from typing import Any

_HEADER = """\
import numpy as np
from numba import types
from eagerflow.kernels.cpu.intrinsics import *

"""
# "numpy" lets a division by zero give infinity; with a test for it, no loop would vectorise.
# Kernels allocate nothing, and without Numba's run time a call need not count its arrays' owners.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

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


@functools.cache
def compile_kernel(source: str) -> Callable[..., Any]:
    """The function `kernel` of `source`, compiled for its `SIGNATURE`.

    It trusts its arguments: Numba's dispatcher takes longer to check them than a small loop runs.
    """
    with _lock:
        name = "eagerflow_" + hashlib.sha256((_toolchain() + source).encode()).hexdigest()[:32]
        # Numba links cached code by function name, so no two kernels may share one.
        source = _HEADER + source.replace("def kernel(", f"def {name}(")
        try:
            return _from_disk(cache_folder() / name, source)
        except (OSError, RuntimeError):  # RuntimeError: no home, or Numba found nowhere to write
            return _compile(name, source, None)


@functools.cache
def _toolchain() -> str:
    import numba
    from numba.core.registry import cpu_target

    processor = cpu_target.target_context.codegen().magic_tuple()
    helpers = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    facts = repr((sys.version, numba.__version__, processor)).encode()
    return hashlib.sha256(b"".join([facts, *helpers])).hexdigest()


def _from_disk(folder: Path, source: str) -> Callable[..., Any]:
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


def _compile(name: str, source: str, file: Path | None) -> Callable[..., Any]:
    """Numba keeps its cache beside `file`, and loads from there if it can."""
    import numba

    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, str(file or f"<{name}>"), "exec"), vars(module))
    compiler = numba.njit(module.SIGNATURE, cache=file is not None, **_OPTIONS)
    vars(module)["dispatcher"] = dispatcher = compiler(getattr(module, name))  # it owns the code
    return next(iter(dispatcher.overloads.values())).entry_point
