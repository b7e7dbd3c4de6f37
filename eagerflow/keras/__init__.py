"""The parts of Keras 3 that a custom training loop uses."""

import sys

from eagerflow import optimizers
from eagerflow.keras import (
    activations,
    backend,
    datasets,
    initializers,
    layers,
    losses,
    metrics,
    mixed_precision,
    models,
    regularizers,
    utils,
)
from eagerflow.keras.layers import Input, Layer
from eagerflow.keras.models import Model, Sequential
from eagerflow.namespaces import explain_missing_names

__all__ = [
    "Input",
    "Layer",
    "Model",
    "Sequential",
    "activations",
    "backend",
    "datasets",
    "initializers",
    "layers",
    "losses",
    "metrics",
    "mixed_precision",
    "models",
    "optimizers",
    "regularizers",
    "utils",
]

explain_missing_names(__name__)
sys.modules[f"{__name__}.optimizers.schedules"] = optimizers.schedules
