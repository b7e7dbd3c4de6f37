"""Automatic differentiation."""

from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.functional import (
    functional_call,
    grad,
    hessian,
    hvp,
    jacobian,
    jvp,
    value_and_grad,
    vjp,
)
from eagerflow.autodiff.mapping import vmap
from eagerflow.autodiff.tape import GradientTape

__all__ = [
    "ForwardAccumulator",
    "GradientTape",
    "functional_call",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "value_and_grad",
    "vjp",
    "vmap",
]
