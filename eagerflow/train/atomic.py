"""Replaces a file so that a kill, a full disk or a power cut leaves the old one or the new one."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from eagerflow.interrupts import block

PathLike: TypeAlias = str | os.PathLike[str]

_DRAFT = ".eagerflow-draft-"
_THIS_RUN = os.urandom(4).hex()
_STALE_SECONDS = 24 * 3600


def _sync(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_abandoned(draft: Path) -> bool:
    owner = draft.name.removeprefix(_DRAFT).partition("-")[0]
    if owner == str(os.getpid()):  # in a restarted container, the process id is the same again
        return not draft.name.startswith(f"{_DRAFT}{owner}-{_THIS_RUN}-")
    try:
        if os.name == "posix" and owner.isdigit():
            os.kill(int(owner), 0)  # sends nothing
        return time.time() - draft.stat().st_mtime > _STALE_SECONDS
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)


@block
def replacing(path: Path) -> Iterator[Path]:
    """Gives the name under which to write. If the block ends well, that file becomes `path`."""
    missing = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    for draft in filter(_is_abandoned, path.parent.glob(f"{_DRAFT}*")):
        shutil.rmtree(draft, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{_DRAFT}{os.getpid()}-{_THIS_RUN}-", dir=path.parent))
    try:
        draft = folder / "file"
        draft.touch()
        mode = draft.stat().st_mode  # the user's default, which a library may not keep
        yield draft
        draft.chmod(mode)
        _sync(draft)
        draft.replace(path)
        for each in (path, *missing):
            _sync(each.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
