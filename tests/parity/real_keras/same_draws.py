"""Back ends draw different numbers for a seed. This gives them all NumPy's."""

import keras
import numpy as np
from keras import ops


def draw_from_numpy(seed=0):
    random = np.random.default_rng(seed)

    def numbers(function, shape, dtype):
        sizes = [int(size) for size in shape]
        return ops.convert_to_tensor(
            np.asarray(function(size=sizes), "float32"), dtype or "float32"
        )

    def uniform(shape, minval=0.0, maxval=1.0, dtype=None, seed=None):
        unit = numbers(random.uniform, shape, dtype)
        low, high = ops.cast(minval, unit.dtype), ops.cast(maxval, unit.dtype)
        return low + unit * (high - low)

    def normal(shape, mean=0.0, stddev=1.0, dtype=None, seed=None):
        unit = numbers(random.normal, shape, dtype)
        return ops.cast(mean, unit.dtype) + unit * ops.cast(stddev, unit.dtype)

    def randint(shape, minval, maxval, dtype="int32", seed=None):
        return ops.cast(ops.floor(uniform(shape, minval, maxval)), dtype)

    def dropout(inputs, rate, noise_shape=None, seed=None):
        shape = [a or b for a, b in zip(noise_shape or inputs.shape, inputs.shape, strict=True)]
        return inputs * ops.cast(uniform(shape) >= rate, inputs.dtype) / (1 - rate)

    def shuffle(x, axis=0, seed=None):
        return ops.take(x, random.permutation(x.shape[axis]), axis)

    def beta(shape, alpha, beta, dtype=None, seed=None):
        return uniform(shape, dtype=dtype)

    def gamma(shape, alpha, dtype=None, seed=None):
        return uniform(shape, dtype=dtype)

    every = uniform, normal, randint, dropout, shuffle, beta, gamma
    draws = {each.__name__: each for each in every}
    vars(keras.src.backend.random).update(draws, truncated_normal=normal)
