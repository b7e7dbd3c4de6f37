"""The kernels use Numba's internals. This names the cause if they fail on an untested version."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

OLDEST, NEWEST = (0, 62), (0, 68)  # the tests have passed on both


@contextmanager
def using_numba() -> Iterator[None]:
    """Put this around each use of Numba. An untested version that works passes in silence."""
    try:
        yield
    except Exception as error:
        from importlib.metadata import version

        installed = version("numba")
        if OLDEST <= tuple(map(int, re.findall(r"\d+", installed)[:2])) <= NEWEST:
            raise
        oldest, newest = "{}.{}".format(*OLDEST), "{}.{}".format(*NEWEST)
        raise RuntimeError(
            f"eagerflow cannot compile its kernels with Numba {installed}. They use Numba's "
            f"internals, and are tested with versions {oldest} to {newest}. To get one of those, "
            f"run: pip install 'numba=={newest}.*'"
        ) from error
