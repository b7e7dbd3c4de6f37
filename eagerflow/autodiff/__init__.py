"""Automatic differentiation."""

from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.functional import grad, hessian, hvp, jvp, value_and_grad, vjp
from eagerflow.autodiff.tape import GradientTape

__all__ = [
    "ForwardAccumulator",
    "GradientTape",
    "grad",
    "hessian",
    "hvp",
    "jvp",
    "value_and_grad",
    "vjp",
]
