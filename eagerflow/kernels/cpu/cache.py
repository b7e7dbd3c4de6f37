"""Has Numba optimise, compile and link a kernel's LLVM IR, or takes the result from the disk."""

from __future__ import annotations

import functools
import gc
import os
import pickle
import threading
from typing import TYPE_CHECKING

from eagerflow.kernels import disk_cache
from eagerflow.kernels.cpu.launcher import Compiled, Machinery, as_python_function
from eagerflow.kernels.cpu.llvm import code_generator, processor
from eagerflow.kernels.cpu.numba_versions import using_numba

if TYPE_CHECKING:
    from numba.core.codegen import CodeLibrary

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would inherit Numba's lock, held for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def machine_code(module: str, machinery: Machinery) -> Compiled:
    """The function `kernel_entry` of the IR `module`: see `launcher`."""
    with _lock, using_numba():
        from numba.core.compiler_lock import global_compiler_lock

        name = disk_cache.name_for(_toolchain(), module)
        with global_compiler_lock:
            if (library := _load(name)) is None:
                # Code is linked by its name, so no two kernels may share one.
                library = _compile(name, module.replace("@kernel_entry", f"@{name}"))
                disk_cache.save(name, pickle.dumps(library.serialize_using_object_code()))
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
    state = disk_cache.load(name)
    return None if state is None else code_generator().unserialize_library(pickle.loads(state))
