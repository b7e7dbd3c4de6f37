"""Builds C with gcc, and keeps the libraries on disk."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from eagerflow.kernels.disk_cache import cache_folder

HERE = Path(__file__).parent


def folder():
    return cache_folder() / "emulator"


def library(source, *options):
    """The path of a shared library."""
    name = hashlib.sha256(repr((source, options)).encode()).hexdigest()[:32]
    path = folder() / f"{name}.so"
    if not path.exists():
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as aside:
            draft = os.path.join(aside, name)
            command = ["gcc", "-shared", "-fPIC", "-pipe", "-w", "-xc", "-", "-o", draft, *options]
            subprocess.run(command, input=source.encode(), check=True)
            os.replace(draft, path)
    return str(path)
