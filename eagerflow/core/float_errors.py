"""Ops give NaN and infinity silently, whatever the user has told NumPy to do about them."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# NumPy keeps its error settings in a context variable. Kernels run in a context of their own, which
# costs a thirtieth of `np.errstate` and leaves the user's settings alone.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


def quietly(
    function: Callable[_Parameters, _Result], *args: _Parameters.args, **kwargs: _Parameters.kwargs
) -> _Result:
    """Calls a function without NumPy's warnings."""
    return QUIET.copy().run(function, *args, **kwargs)
