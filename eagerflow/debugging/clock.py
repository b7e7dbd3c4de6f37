"""`timestamp`, as an op."""

from __future__ import annotations

import time

import numpy as np

from eagerflow.core.op import Effect, Location, Op
from eagerflow.core.tensor import Tensor

TIMESTAMP: Op[Tensor] = Op(
    "Timestamp", lambda: np.array(time.time()), (), location=Location.HOST, effect=Effect.EXTERNAL
)


def timestamp(name: str | None = None) -> Tensor:
    """The seconds since 1970, as float64. A replay reads the clock anew."""
    return TIMESTAMP.run(())
