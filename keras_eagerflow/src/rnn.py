"""Recurrent layers: an LSTM or a GRU as one op, and any other cell step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

import eagerflow as tf
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.nest import Structure
from eagerflow.nn.recurrent import SEQUENCE
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import convert_to_tensor

# The last output, the outputs as `[batch, time, ...]`, and the last states.
Results: TypeAlias = tuple[Structure, Structure, Sequence[Structure]]
Activation: TypeAlias = Callable[[Tensor], Tensor]


def _where_valid(is_valid: Tensor, new: Structure, old: Structure) -> Structure:
    def chosen(x: Tensor, y: Tensor) -> Tensor:
        return tf.where(tf.reshape(is_valid, [-1, *[1] * (x.ndim - 1)]), x, tf.cast(y, x.dtype))

    return private.pack_sequence_as(
        new, list(map(chosen, private.flatten(new), private.flatten(old)))
    )


def rnn(
    step_function: Callable[[Structure, Structure], tuple[Structure, Structure]],
    inputs: Structure,
    initial_states: Sequence[Structure],
    go_backwards: bool = False,
    mask: TensorLike | None = None,
    unroll: bool = False,
    input_length: int | None = None,
    zero_output_for_mask: bool = False,
    return_all_outputs: bool = True,
) -> Results:
    """The loop is always unrolled, over the length that the inputs have."""
    steps = list(zip(*[tf.unstack(x, axis=1) for x in private.flatten(inputs)], strict=True))
    masks = [None] * len(steps) if mask is None else tf.unstack(tf.cast(mask, tf.bool), axis=1)
    pairs = list(zip(steps, masks, strict=True))
    states = initial_states
    outputs: list[Structure] = []
    for parts, is_valid in reversed(pairs) if go_backwards else pairs:
        output, new = step_function(private.pack_sequence_as(inputs, parts), tuple(states))
        if is_valid is not None:  # a masked step keeps the states, and repeats the output
            repeats = outputs and not zero_output_for_mask
            earlier = outputs[-1] if repeats else private.map_structure(tf.zeros_like, output)
            output, new = (
                _where_valid(is_valid, output, earlier),
                _where_valid(is_valid, new, states),
            )
        states = private.pack_sequence_as(initial_states, private.flatten(new))
        outputs.append(output)
    kept = outputs if return_all_outputs else outputs[-1:]
    return outputs[-1], private.map_structure(lambda *each: tf.stack(each, 1), *kept), states


def with_zeros_for_masks(inner_loop: Callable[..., Results]) -> Callable[..., Results]:
    """Applies a layer's `zero_output_for_mask`, which Keras does not pass to `lstm` and `gru`."""

    def loop(
        self: private.Keras,
        sequences: Tensor,
        initial_state: Structure,
        mask: Structure,
        training: bool = False,
    ) -> Results:
        last, outputs, states = inner_loop(self, sequences, initial_state, mask, training)
        mask = private.flatten(mask)[0]
        if mask is None or not self.zero_output_for_mask:
            return last, outputs, states
        is_valid = convert_to_tensor(mask[:, ::-1] if self.go_backwards else mask, tf.bool)
        is_valid = is_valid[:, -outputs.shape[1] :, None]
        outputs = tf.where(is_valid, outputs, tf.zeros([], outputs.dtype))
        return outputs[:, -1], outputs, states

    return loop


def cudnn_ok(*args: object, **kwargs: object) -> bool:
    """Keras asks this only before its bidirectional kernels."""
    return False


def _no_bidirectional_kernel(*args: object, **kwargs: object) -> NoReturn:
    """Keras then runs the forward and the backward layer one after the other."""
    raise NotImplementedError


bidirectional_lstm = bidirectional_gru = _no_bidirectional_kernel


def _require_usual(activation: Activation, recurrent_activation: Activation) -> None:
    """Raises unless these are tanh and sigmoid. Keras catches that, and runs the cell in a loop."""
    homes = {
        getattr(each, "__module__", "").partition(".")[0]
        for each in (activation, recurrent_activation)
    }
    names = [getattr(each, "__name__", "") for each in (activation, recurrent_activation)]
    if homes != {"keras"} or names != ["tanh", "sigmoid"]:
        raise NotImplementedError


def _in_one_op(
    projected: Tensor,
    weights: TensorLike,
    bias: Tensor | None,
    mask: TensorLike | None,
    firsts: Sequence[TensorLike],
    go_backwards: bool,
    return_sequences: bool,
) -> Results:
    dtype = projected.dtype
    is_valid = tf.broadcast_to(
        True if mask is None else tf.cast(mask, tf.bool), projected.shape[:2]
    )
    if 0 in projected.shape:
        raise NotImplementedError
    if go_backwards:
        projected, is_valid = projected[:, ::-1], is_valid[:, ::-1]
    bias = tf.zeros(projected.shape[2:], dtype) if bias is None else bias
    states = [convert_to_tensor(each, dtype) for each in firsts]
    *sequences, _ = SEQUENCE.run(
        (projected, convert_to_tensor(weights, dtype), bias, is_valid, *states)
    )
    outputs = sequences[0]
    if mask is not None:  # before the first valid step, the output is 0 whatever the state
        has_begun = tf.cumsum(tf.cast(is_valid, tf.int32), 1) > 0
        outputs = tf.where(has_begun[..., None], outputs, tf.zeros([], dtype))
    last = outputs[:, -1]
    return last, outputs if return_sequences else last[:, None], [x[:, -1] for x in sequences]


def _projected(inputs: TensorLike, kernel: TensorLike) -> Tensor:
    weights = convert_to_tensor(kernel)
    return convert_to_tensor(inputs, weights.dtype) @ weights


def lstm(
    inputs: TensorLike,
    initial_state_h: TensorLike,
    initial_state_c: TensorLike,
    mask: TensorLike | None,
    kernel: TensorLike,
    recurrent_kernel: TensorLike,
    bias: TensorLike | None,
    activation: Activation,
    recurrent_activation: Activation,
    return_sequences: bool = False,
    go_backwards: bool = False,
    unroll: bool = False,
) -> Results:
    _require_usual(activation, recurrent_activation)
    projected, firsts = _projected(inputs, kernel), [initial_state_h, initial_state_c]
    offset = None if bias is None else convert_to_tensor(bias, projected.dtype)
    return _in_one_op(
        projected, recurrent_kernel, offset, mask, firsts, go_backwards, return_sequences
    )


def gru(
    inputs: TensorLike,
    initial_state: TensorLike,
    mask: TensorLike | None,
    kernel: TensorLike,
    recurrent_kernel: TensorLike,
    bias: TensorLike | None,
    activation: Activation,
    recurrent_activation: Activation,
    return_sequences: bool = False,
    go_backwards: bool = False,
    unroll: bool = False,
    reset_after: bool = True,
) -> Results:
    _require_usual(activation, recurrent_activation)
    if not reset_after:
        raise NotImplementedError
    projected, offset = _projected(inputs, kernel), None
    if bias is not None:
        for_inputs, offset = tf.unstack(convert_to_tensor(bias, projected.dtype))
        projected += for_inputs
    return _in_one_op(
        projected, recurrent_kernel, offset, mask, [initial_state], go_backwards, return_sequences
    )
