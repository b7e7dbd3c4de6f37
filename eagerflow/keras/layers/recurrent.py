"""LSTM and GRU, on sequences of `[batch, time, depth]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, Unpack

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast, stop_gradient
from eagerflow.array.creation import ones, ones_like, zeros, zeros_like
from eagerflow.array.joining import split, stack, unstack
from eagerflow.array.selecting import keep_where, where
from eagerflow.array.shaping import broadcast_to
from eagerflow.core.devices import CPU
from eagerflow.core.interpreters import is_for_any_size
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.keras import activations
from eagerflow.keras.activations import ActivationLike
from eagerflow.keras.initializers import InitializerLike
from eagerflow.keras.layers.arguments import require_positive, weight_options
from eagerflow.keras.layers.base import Layer, LayerOptions
from eagerflow.keras.layers.context import Training
from eagerflow.keras.layers.simple import Dropout
from eagerflow.keras.regularizers import RegularizerLike
from eagerflow.keras.symbols import InputShape
from eagerflow.kernels import SMALL
from eagerflow.math import cumsum, sigmoid
from eagerflow.nest import Structure
from eagerflow.nn.recurrent import SEQUENCE, gru_cell, lstm_cell
from eagerflow.variables.module import Module
from eagerflow.variables.variable import Constraint, Variable

# One time step: from the projected input, the last output after dropout, and the states, to the
# new states. The first state is the output.
_TimeStep: TypeAlias = Callable[..., list[Tensor]]


class _Recurrent(Layer):
    _gates: int
    _num_states: int

    def __init__(
        self,
        units: int,
        activation: ActivationLike = "tanh",
        recurrent_activation: ActivationLike = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: InitializerLike = "glorot_uniform",
        recurrent_initializer: InitializerLike = "orthogonal",
        bias_initializer: InitializerLike = "zeros",
        *,
        kernel_regularizer: RegularizerLike = None,
        recurrent_regularizer: RegularizerLike = None,
        bias_regularizer: RegularizerLike = None,
        kernel_constraint: Constraint | None = None,
        recurrent_constraint: Constraint | None = None,
        bias_constraint: Constraint | None = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        use_cudnn: bool | str = "auto",
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        require_positive(units=units)
        super().__init__(**kwargs)
        self.units, self.use_bias, self.activation = units, use_bias, activations.get(activation)
        is_plain = recurrent_activation == "sigmoid"
        self.recurrent_activation = sigmoid if is_plain else activations.get(recurrent_activation)
        self._kernel = weight_options(kernel_initializer, kernel_regularizer, kernel_constraint)
        self._recurrent = weight_options(
            recurrent_initializer, recurrent_regularizer, recurrent_constraint
        )
        self._bias = weight_options(bias_initializer, bias_regularizer, bias_constraint)
        self.return_sequences, self.return_state = return_sequences, return_state
        self.go_backwards, self.stateful = go_backwards, stateful
        self.input_dropout = Dropout(dropout, seed=seed, dtype=self.dtype_policy)
        other_seed = None if seed is None else seed + 1
        self.state_dropout = Dropout(recurrent_dropout, seed=other_seed, dtype=self.dtype_policy)
        self.memory = _Memory()

    def build(self, input_shape: InputShape) -> None:
        if input_shape is None or len(input_shape) != 3:
            raise ValueError(f"{self.name!r} needs [batch, time, depth], not {input_shape}.")
        width = self._gates * self.units
        self.kernel = self._kernel(self, "kernel", (input_shape[2], width))
        self.recurrent_kernel = self._recurrent(self, "recurrent_kernel", (self.units, width))
        self.bias = self._new_bias(width) if self.use_bias else None
        if self.stateful and input_shape[0] is None:
            raise ValueError(f"The stateful {self.name!r} needs an Input with a batch_size.")
        sizes, count = (input_shape[0], self.units), self._num_states if self.stateful else 0
        self.memory.states = [
            Variable(zeros(sizes, self._compute_dtype), trainable=False) for _ in range(count)
        ]

    def _new_bias(self, width: int) -> Variable:
        return self._bias(self, "bias", (width,))

    def _input_bias(self, bias: Variable) -> Variable | Tensor:
        return bias

    def _with_biases(self, projected: Tensor) -> tuple[Tensor, Tensor]:
        """The projected inputs and the recurrent bias, as `SEQUENCE` takes them."""
        if self.bias is None:
            return projected, zeros(projected.shape[2:], projected.dtype)
        if self.bias.shape.rank == 1:
            return projected, self.bias.read_value()
        return projected + self.bias[0], self.bias[1]

    def _time_step(self) -> _TimeStep:
        """Reads the weights, once for all time steps."""
        raise NotImplementedError

    @property
    def states(self) -> list[Variable]:
        """What a stateful layer carries from one call to the next."""
        return self.memory.states

    def reset_state(self) -> None:
        """Sets `states` to zeros."""
        for state in self.states:
            state.assign(zeros_like(state))

    reset_states = reset_state

    def get_initial_state(self, batch_size: TensorLike) -> list[Tensor]:
        """Zeros, for `initial_state`."""
        return [zeros([batch_size, self.units], self._compute_dtype)] * self._num_states

    def _first_states(self, x: Tensor, given: Structure) -> list[Tensor]:
        if given is None and not self.stateful:
            return self.get_initial_state(len(x))
        states = [
            cast(each, x.dtype) for each in nest.flatten(self.states if given is None else given)
        ]
        if [each.shape for each in states] != [(len(x), self.units)] * self._num_states:
            raise ValueError(
                f"{self.name!r} needs {self._num_states} states of {(len(x), self.units)}, not "
                f"{[each.shape for each in states]}."
            )
        return states

    def call(
        self,
        sequences: Tensor,
        initial_state: Structure = None,
        mask: TensorLike | None = None,
        training: Training = False,
    ) -> Tensor | tuple[Tensor, ...]:
        x = cast(sequences, self._compute_dtype)
        states = self._first_states(x, initial_state)
        # The same inputs and states drop out at every time step.
        if training and self.input_dropout.rate:
            x *= self.input_dropout(ones((len(x), 1, x.shape[2]), x.dtype), training=True)
        dropout_factors = None
        if training and self.state_dropout.rate:
            dropout_factors = self.state_dropout(ones_like(states[0]), training=True)
        projected = x @ self.kernel
        is_valid = None if mask is None else cast(mask, dtypes.bool)
        if dropout_factors is None and self._fits_one_op(projected, is_valid):
            result, states = self._in_one_op(projected, states, is_valid)
        else:
            result, states = self._step_by_step(projected, states, is_valid, dropout_factors)
        for variable, state in zip(self.states, states, strict=False):
            variable.assign(stop_gradient(state))
        return (result, *states) if self.return_state else result

    def _fits_one_op(self, projected: Tensor, mask: Tensor | None) -> bool:
        is_plain = self.recurrent_activation is sigmoid and self.activation is activations.tanh
        is_whole = mask is None or mask.shape == projected.shape[:2]
        fits = is_plain and is_whole and projected._array.size > 0
        if projected._kind.device is not CPU:
            return fits
        is_faster = projected._array.size >= SMALL
        return fits and not projected._kind.is_half and (is_faster or is_for_any_size())

    def _in_one_op(
        self, projected: Tensor, states: list[Tensor], mask: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        projected, bias = self._with_biases(projected)
        is_valid = broadcast_to(True, projected.shape[:2]) if mask is None else mask
        if self.go_backwards:
            projected, is_valid = projected[:, ::-1], is_valid[:, ::-1]
        weights = self.recurrent_kernel.read_value()
        *sequences, _ = SEQUENCE.run((projected, weights, bias, is_valid, *states))
        outputs = sequences[0]
        if mask is not None:  # before the first valid step, the output is 0 whatever the state
            has_begun = cumsum(cast(is_valid, dtypes.int32), 1) > 0
            outputs = keep_where(has_begun[..., None], outputs)
        return outputs if self.return_sequences else outputs[:, -1], [x[:, -1] for x in sequences]

    def _step_by_step(
        self,
        projected: Tensor,
        states: list[Tensor],
        mask: Tensor | None,
        dropout_factors: Tensor | None,
    ) -> tuple[Tensor, list[Tensor]]:
        step = self._time_step()
        if self.bias is not None:
            projected += self._input_bias(self.bias)
        inputs = unstack(projected, axis=1)
        masks: Sequence[Tensor | None] = [None] * len(inputs)
        if mask is not None:
            masks = unstack(mask[..., None], axis=1)
        steps = list(zip(inputs, masks, strict=True))
        outputs, output = [], zeros_like(states[0])
        for step_input, is_valid in reversed(steps) if self.go_backwards else steps:
            previous = states[0] if dropout_factors is None else states[0] * dropout_factors
            new = step(step_input, previous, *states)
            if is_valid is None:
                states, output = new, new[0]
            else:  # a masked step repeats the output and keeps the states
                states = [where(is_valid, *pair) for pair in zip(new, states, strict=True)]
                output = where(is_valid, states[0], output)
            outputs.append(output)
        return stack(outputs, 1) if self.return_sequences else output, states


class _Memory(Module):
    """State that a checkpoint saves, but that `weights` leaves out."""

    _holds_weights = False

    def __init__(self) -> None:
        self.states: list[Variable] = []


class LSTM(_Recurrent):
    """Long short-term memory. Its gates are in the order input, forget, cell, output.

    `call` takes `initial_state`, and a `mask` of `[batch, time]` whose false steps are skipped.
    """

    _gates, _num_states = 4, 2

    def __init__(
        self, units: int, *options: Any, unit_forget_bias: bool = True, **named_options: Any
    ) -> None:
        super().__init__(units, *options, **named_options)
        self.unit_forget_bias = unit_forget_bias

    def _new_bias(self, width: int) -> Variable:
        bias = super()._new_bias(width)
        if self.unit_forget_bias:
            bias[self.units : 2 * self.units].assign(1.0)
        return bias

    def _time_step(self) -> _TimeStep:
        weights, gate = self.recurrent_kernel.read_value(), self.recurrent_activation

        def step(projected: Tensor, previous: Tensor, *states: Tensor) -> list[Tensor]:
            return lstm_cell(projected, previous @ weights, states, gate, self.activation)

        return step


class GRU(_Recurrent):
    """Gated recurrent unit. Its gates are in the order update, reset, candidate. See `LSTM`."""

    _gates, _num_states = 3, 1

    def __init__(
        self, units: int, *options: Any, reset_after: bool = True, **named_options: Any
    ) -> None:
        super().__init__(units, *options, **named_options)
        self.reset_after = reset_after

    def _new_bias(self, width: int) -> Variable:
        return self._bias(self, "bias", (2, width) if self.reset_after else (width,))

    def _fits_one_op(self, projected: Tensor, mask: Tensor | None) -> bool:
        return self.reset_after and super()._fits_one_op(projected, mask)

    def _input_bias(self, bias: Variable) -> Variable | Tensor:
        return bias[0] if self.reset_after else bias

    def _time_step(self) -> _TimeStep:
        gate, sizes = self.recurrent_activation, [2 * self.units, self.units]
        weights = self.recurrent_kernel.read_value()
        for_gates, for_candidate = split(weights, sizes, 1)
        bias = self.bias[1] if self.reset_after and self.bias is not None else None

        def step(projected: Tensor, previous: Tensor, output: Tensor) -> list[Tensor]:
            if self.reset_after:
                inner = previous @ weights if bias is None else previous @ weights + bias
                return gru_cell(projected, inner, [output], gate, self.activation)
            gates, candidate = split(projected, sizes, 1)
            update, reset = split(gate(gates + previous @ for_gates), 2, 1)
            recurrent = (reset * previous) @ for_candidate
            return [update * output + (1.0 - update) * self.activation(candidate + recurrent)]

        return step
