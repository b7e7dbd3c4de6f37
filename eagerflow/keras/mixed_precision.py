"""Training in 16-bit floats."""

from eagerflow.optimizers.loss_scale import LossScaleOptimizer

__all__ = ["LossScaleOptimizer"]
