"""Starting weights that do not depend on the framework's random stream."""

import numpy as np


def seed_weights(model, rng):
    """Draws the kernels anew and jitters the vectors, whose initializers are not random."""
    values = []
    for old in model.get_weights():
        noise = rng.standard_normal(old.shape)
        fan_in = np.prod(old.shape[:-1])
        new = noise / np.sqrt(fan_in) if old.ndim > 1 else old + 0.05 * noise
        values.append(new.astype(old.dtype))
    model.set_weights(values)
