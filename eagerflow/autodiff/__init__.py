"""Automatic differentiation."""

# Reverse mode. Read these first, in this order:
#   tape.py           `GradientTape`, as the user sees it
#   links.py          which tensor stands for a source or a target on the tape
#   recorder.py       the forward pass: one record for each op (`records.py` defines them)
#   backward.py       the backward pass: the chain rule, from the last record to the first
#   sums.py           adds up the gradients of a tensor that was used several times
#   masks.py          keeps NaN out of the gradient of the unused branch of a `where`
#
# Built on it:
#   forward.py        forward mode
#   jacobians.py      whole jacobians, from batches of backward passes
#   functional.py     `grad`, `jvp`, `hessian` and the like
#   custom.py         `custom_gradient`
#   recompute.py      `recompute_grad`
#   user_ops.py       `define_op`, with `user_kernels.py`
#
# Batching:
#   mapping.py        `vmap` and `vectorized_map`
#   batcher.py        their interpreter, with the rules in `batch_rules.py` and `batch_windows.py`
#   vmap_boundary.py  errors for a tape that is used on both sides of a `vmap`
#
# Diagnostics, which no gradient depends on:
#   journal.py        all that a debug tape saw
#   paths.py          where every path from a source to the target is cut
#   partial_cuts.py   where only some of them are
#   source_flow.py    follows a value through the user's NumPy code
#   explanations.py   `GradientTape.explain`
#   pictures.py       `GradientTape.to_dot`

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
