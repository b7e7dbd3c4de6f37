"""Starting weights and a report that do not depend on the back end."""

import json

import numpy as np
from tensorflow import keras

rng = np.random.default_rng(0)


def seed_weights(*models):
    for weight in [weight for model in models for weight in model.weights]:
        if len(weight.shape) > 1:
            fan_in = np.prod(weight.shape[:-1])
            weight.assign(rng.standard_normal(weight.shape) * np.sqrt(1.5 / fan_in))


def report(*curves):
    print(json.dumps([keras.backend.backend(), [float(x) for curve in curves for x in curve]]))
