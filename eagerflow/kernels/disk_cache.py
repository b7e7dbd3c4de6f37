"""Keeps compiled kernels on disk.

Each has a file, named by a hash of its source and of the tools that compile it. So a change to any
Python code that shapes the kernel, wherever that code is, leads to another file. The file is
written aside and renamed into place, so processes that race see all of it or none. It starts with a
checksum, because loading damaged machine code could crash or compute nonsense. Whatever goes wrong
with the disk, the kernel is compiled in memory instead.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """`$EAGERFLOW_CACHE_DIR`, or else `eagerflow` in the user's cache folder."""
    if chosen := os.environ.get("EAGERFLOW_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eagerflow"


def name_for(tools: str, source: str) -> str:
    """The name of a kernel's file. `tools` describes the compiler and its target."""
    return "eagerflow_" + hashlib.sha256((tools + source).encode()).hexdigest()[:32]


def load(name: str) -> bytes | None:
    """The code that was saved under this name, or None if it is missing or damaged."""
    try:
        content = (cache_folder() / f"{name}.kernel").read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if checksum == hashlib.sha256(code).digest() else None


def save(name: str, code: bytes) -> None:
    """Stores the code atomically, or does nothing if the folder cannot be written."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="draft_", dir=folder) as aside:
            draft = Path(aside, name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(folder / f"{name}.kernel")
