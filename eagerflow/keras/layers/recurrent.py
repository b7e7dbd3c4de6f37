"""LSTM and GRU, on sequences of `[batch, time, depth]`."""

from __future__ import annotations

from typing import Any

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast, stop_gradient
from eagerflow.array.creation import ones, ones_like, zeros, zeros_like
from eagerflow.array.joining import split, stack, unstack
from eagerflow.array.selecting import where
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.keras import activations
from eagerflow.keras.layers.arguments import require_positive, weight_options
from eagerflow.keras.layers.base import Layer
from eagerflow.keras.layers.simple import Dropout
from eagerflow.math import sigmoid
from eagerflow.variables.module import Module
from eagerflow.variables.variable import Variable


class _Recurrent(Layer):
    _gates: int
    _num_states: int

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        *,
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        use_cudnn: Any = "auto",
        **kwargs: Any,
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

    def build(self, input_shape: Any) -> None:
        if input_shape is None or len(input_shape) != 3:
            raise ValueError(f"{self.name!r} needs [batch, time, depth], not {input_shape}.")
        width = self._gates * self.units
        self.kernel = self._kernel(self, "kernel", (input_shape[2], width))
        self.recurrent_kernel = self._recurrent(self, "recurrent_kernel", (self.units, width))
        self.bias = self._new_bias(width) if self.use_bias else None
        if self.stateful and input_shape[0] is None:
            raise ValueError(f"The stateful {self.name!r} needs an Input with a batch_size.")
        sizes = input_shape[0], self.units
        count = self._num_states * self.stateful
        self.memory.states = [
            Variable(zeros(sizes, self._compute_dtype), False) for _ in range(count)
        ]

    def _new_bias(self, width: int) -> Variable:
        return self._bias(self, "bias", (width,))

    def _input_bias(self) -> Any:
        return self.bias

    def _stepper(self) -> Any:
        """From a step's projected input, the dropped_out output and the states, to new states."""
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

    def _first_states(self, x: Tensor, given: Any) -> list[Tensor]:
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
        initial_state: Any = None,
        mask: TensorLike = None,
        training: Any = False,
    ) -> Any:
        x = cast(sequences, self._compute_dtype)
        states, step, state_scale = self._first_states(x, initial_state), self._stepper(), None
        if training and self.input_dropout.rate:  # the same inputs drop out at every step
            x *= self.input_dropout(ones((len(x), 1, x.shape[2]), x.dtype), training=True)
        if training and self.state_dropout.rate:
            state_scale = self.state_dropout(ones_like(states[0]), training=True)
        projected = x @ self.kernel if self.bias is None else x @ self.kernel + self._input_bias()
        inputs = unstack(projected, axis=1)
        counts: list[Any] = [None] * len(inputs)
        if mask is not None:
            counts = unstack(cast(mask, dtypes.bool)[..., None], axis=1)
        steps = list(zip(inputs, counts, strict=True))
        outputs, output = [], zeros_like(states[0])
        for each, count in reversed(steps) if self.go_backwards else steps:
            new = step(each, states[0] if state_scale is None else states[0] * state_scale, *states)
            if count is not None:  # a masked step repeats the output and keeps the states
                new = [where(count, *pair) for pair in zip(new, states, strict=True)]
            states, output = new, new[0] if count is None else where(count, new[0], output)
            outputs.append(output)
        for variable, state in zip(self.states, states, strict=False):
            variable.assign(stop_gradient(state))
        result = stack(outputs, 1) if self.return_sequences else output
        return (result, *states) if self.return_state else result


class _Memory(Module):
    """State that a checkpoint saves, and that is no weight."""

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
            bias[self.units : 2 * self.units].assign(1.0)  # type: ignore[attr-defined]
        return bias

    def _stepper(self) -> Any:
        weights, gate = self.recurrent_kernel.read_value(), self.recurrent_activation

        def step(
            projected: Tensor, dropped_out: Tensor, output: Tensor, cell: Tensor
        ) -> list[Tensor]:
            admit, keep, new, show = split(projected + dropped_out @ weights, 4, 1)
            cell = gate(keep) * cell + gate(admit) * self.activation(new)
            return [gate(show) * self.activation(cell), cell]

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

    def _input_bias(self) -> Any:
        return self.bias[0] if self.reset_after else self.bias  # type: ignore[index]

    def _stepper(self) -> Any:
        gate, sizes = self.recurrent_activation, [2 * self.units, self.units]
        weights = self.recurrent_kernel.read_value()
        for_gates, for_candidate = split(weights, sizes, 1)
        bias = self.bias[1] if self.reset_after and self.bias is not None else None

        def step(projected: Tensor, dropped_out: Tensor, output: Tensor) -> list[Tensor]:
            gates, candidate = split(projected, sizes, 1)
            if self.reset_after:
                inner = dropped_out @ weights if bias is None else dropped_out @ weights + bias
                inner_gates, remembered = split(inner, sizes, 1)
                update, reset = split(gate(gates + inner_gates), 2, 1)
                remembered = reset * remembered
            else:
                update, reset = split(gate(gates + dropped_out @ for_gates), 2, 1)
                remembered = (reset * dropped_out) @ for_candidate
            return [update * output + (1.0 - update) * self.activation(candidate + remembered)]

        return step
