"""Linear algebra."""

from eagerflow.array.creation import eye
from eagerflow.math.clipping import global_norm
from eagerflow.math.products import matmul

__all__ = ["eye", "global_norm", "matmul"]
