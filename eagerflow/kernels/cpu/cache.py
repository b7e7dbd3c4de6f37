"""Has Numba optimise, compile and link a kernel's LLVM IR, and keeps the result on disk.

Each kernel has a file, named by a hash of its IR and of the tools that compile it. So a change to
any Python code that shapes the kernel, wherever that code is, leads to another file. The file is
written aside and renamed into place, so processes that race see all of it or none. It starts with a
checksum, because loading damaged machine code could crash or compute nonsense. Whatever goes wrong
with the disk, the kernel is compiled in memory instead.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import os
import pickle
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from eagerflow.kernels.cpu.launcher import Compiled, Machinery, as_python_function
from eagerflow.kernels.cpu.llvm import code_generator, processor

if TYPE_CHECKING:
    from numba.core.codegen import CodeLibrary

_CHECKSUM_BYTES = hashlib.sha256().digest_size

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


def machine_code(module: str, machinery: Machinery) -> Compiled:
    """The function `kernel_entry` of the IR `module`: see `launcher`."""
    with _lock:
        from numba.core.compiler_lock import global_compiler_lock

        name = "eagerflow_" + hashlib.sha256((_toolchain() + module).encode()).hexdigest()[:32]
        with global_compiler_lock:
            if (library := _load(name)) is None:
                # Code is linked by its name, so no two kernels may share one.
                library = _compile(name, module.replace("@kernel_entry", f"@{name}"))
                _save(name, library)
                gc.collect(1)  # LLVM's objects have finalizers, which would swallow a later Ctrl-C
            machinery.body = library.get_pointer_to_function(f"{name}_body")
            machinery.owner = library
            return as_python_function(library.get_pointer_to_function(name), machinery)


@functools.cache
def _toolchain() -> str:
    import llvmlite
    import numba

    return repr((numba.__version__, llvmlite.__version__, processor().description))


def _compile(name: str, module: str) -> CodeLibrary:
    from llvmlite import binding

    parsed = binding.parse_assembly(module)
    parsed.triple = binding.get_process_triple()
    parsed.verify()
    library = code_generator().create_library(name)
    library.enable_object_caching()
    library.add_llvm_module(parsed)
    library.finalize()
    return library


def _load(name: str) -> CodeLibrary | None:
    try:
        content = (cache_folder() / f"{name}.kernel").read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return None
    checksum, state = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != hashlib.sha256(state).digest():
        return None
    return code_generator().unserialize_library(pickle.loads(state))


def _save(name: str, library: CodeLibrary) -> None:
    state = pickle.dumps(library.serialize_using_object_code())
    with contextlib.suppress(OSError, RuntimeError):
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="draft_", dir=folder) as aside:
            draft = Path(aside, name)
            draft.write_bytes(hashlib.sha256(state).digest() + state)
            draft.replace(folder / f"{name}.kernel")
