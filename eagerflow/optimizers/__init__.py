"""Optimizers with the signatures and trajectories of Keras 3, each on a fused kernel."""

from eagerflow.optimizers import schedules
from eagerflow.optimizers.builtin import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    Nadam,
    RMSprop,
)
from eagerflow.optimizers.loss_scale import LossScaleOptimizer
from eagerflow.optimizers.optimizer import Optimizer
from eagerflow.optimizers.proximal import AdagradDA, Ftrl, ProximalAdagrad, ProximalGradientDescent
from eagerflow.optimizers.with_scipy import minimize_with_scipy

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "AdagradDA",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lion",
    "LossScaleOptimizer",
    "Nadam",
    "Optimizer",
    "ProximalAdagrad",
    "ProximalGradientDescent",
    "RMSprop",
    "minimize_with_scipy",
    "schedules",
]
