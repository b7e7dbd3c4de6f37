"""The parts of Keras 3 that a custom training loop uses."""

import sys

from eagerflow import optimizers
from eagerflow.keras import mixed_precision

__all__ = ["mixed_precision", "optimizers"]

# So that `from eagerflow.keras.optimizers import Adam` finds the real modules.
sys.modules[f"{__name__}.optimizers"] = optimizers
sys.modules[f"{__name__}.optimizers.schedules"] = optimizers.schedules
