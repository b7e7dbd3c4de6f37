"""The cells of the LSTM and the GRU, and a whole sequence of either as one op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from eagerflow import dtypes
from eagerflow.array.creation import filled
from eagerflow.array.joining import Gradients, split, stack, unstack
from eagerflow.array.selecting import where
from eagerflow.array.shaping import broadcast_to
from eagerflow.core.derivatives import Joint, not_implemented
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import BOOL, FLOAT
from eagerflow.kernels import cuda
from eagerflow.kernels.cpu import recurrent as kernels
from eagerflow.math.exponentials import sigmoid, tanh

Activation: TypeAlias = Callable[[Tensor], Tensor]


def lstm_cell(
    projected: Tensor,
    inner: Tensor,
    states: Sequence[Tensor],
    gate: Activation = sigmoid,
    activation: Activation = tanh,
) -> list[Tensor]:
    """The new output and cell state. `inner` is the last output times the recurrent weights."""
    input_gate, forget, candidate, output_gate = split(projected + inner, 4, 1)
    cell = gate(forget) * states[1] + gate(input_gate) * activation(candidate)
    return [gate(output_gate) * activation(cell), cell]


def gru_cell(
    projected: Tensor,
    inner: Tensor,
    states: Sequence[Tensor],
    gate: Activation = sigmoid,
    activation: Activation = tanh,
) -> list[Tensor]:
    """The new output of a GRU, whose reset gate acts after the recurrent product `inner`."""
    sizes = [2 * states[0].shape[1], states[0].shape[1]]
    (gates, candidate), (inner_gates, recurrent) = (
        split(projected, sizes, 1),
        split(inner, sizes, 1),
    )
    update, reset = split(gate(gates + inner_gates), 2, 1)
    return [update * states[0] + (1.0 - update) * activation(candidate + reset * recurrent)]


def _in_ops(
    projected: Tensor, weights: Tensor, bias: Tensor, mask: Tensor, *firsts: Tensor
) -> tuple[Tensor, ...]:
    cell, states, history = lstm_cell if len(firsts) == 2 else gru_cell, list(firsts), []
    for step, is_valid in zip(unstack(projected, axis=1), unstack(mask, axis=1), strict=True):
        new = cell(step, states[0] @ weights + bias, states)
        states = [where(is_valid[:, None], *pair) for pair in zip(new, states, strict=True)]
        history.append(states)
    return tuple([stack(each, 1) for each in zip(*history, strict=True)])


def _first_gradients(
    g: Gradients, wanted: list[bool], inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]
) -> list[Tensor | None]:
    (_, weights, _, mask, *firsts), (*sequences, saved) = inputs, outputs
    zeros = filled((len(weights),), 0, weights.dtype, weights._kind.device)
    upstream = [
        broadcast_to(zeros, sequences[0].shape) if each is None else each for each in g[:-1]
    ]
    found = SEQUENCE_GRAD.run((weights, mask, saved, *upstream, *firsts, *sequences))
    return [*found[:3], None, *found[3:]]


# It takes the projected inputs `[batch, time, gates * units]`, the recurrent weights and bias, a
# mask of `[batch, time]` whose false steps keep the states, and two first states for an LSTM or one
# for a GRU. It gives each state after each step, and then bytes for its gradient.
SEQUENCE: Op[tuple[Tensor, ...]] = Op(
    "RecurrentSequence",
    kernels.sequence,
    [FLOAT, FLOAT, FLOAT, BOOL, FLOAT],
    fast=Kernels(cuda=cuda.kernel("recurrent.sequence")),
    widens=True,
    composite=_in_ops,
    first_gradients=_first_gradients,
)
SEQUENCE_GRAD: Op[tuple[Tensor, ...]] = Op(
    "RecurrentSequenceGrad",
    kernels.sequence_gradients,
    [FLOAT, BOOL, frozenset({dtypes.uint8}), FLOAT],
    Joint(not_implemented("a recorded gradient of a recurrent layer")),
    fast=Kernels(cuda=cuda.kernel("recurrent.sequence_gradients")),
    widens=True,
)
