"""Automatic differentiation."""

from eagerflow.autodiff.tape import GradientTape

__all__ = ["GradientTape"]
