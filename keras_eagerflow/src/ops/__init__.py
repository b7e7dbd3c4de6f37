"""`keras.ops`, as maps onto eagerflow's ops with Keras's dtype rules. Keras documents each.

Where a function is missing here, Keras composes it of others.
"""

from keras_eagerflow.src.ops import core, image, linalg, math, nn, numpy
from keras_eagerflow.src.ops.core import *  # noqa: F403

__all__ = ["core", "image", "linalg", "math", "nn", "numpy"]
