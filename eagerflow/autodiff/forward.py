"""Forward mode: `ForwardAccumulator` computes a tangent for each tensor, as the ops run.

A tensor's *tangent* is its derivative along one direction, in which the *primals* (the inputs)
move. Most ops declare only reverse derivatives, and the tangent is worked out from those.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Self, TypeAlias

import numpy as np

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast
from eagerflow.array.creation import ones_like, zeros_like
from eagerflow.array.shaping import broadcast_to
from eagerflow.autodiff.backward import input_gradients
from eagerflow.autodiff.links import filled_like, link_of
from eagerflow.autodiff.records import Kept, Node
from eagerflow.autodiff.tape import GradientTape, UnconnectedGradients
from eagerflow.autodiff.vmap_boundary import require_inside
from eagerflow.core.callers import is_being_shown
from eagerflow.core.conversion import as_tensor, convert_to_tensor
from eagerflow.core.derivatives import Joint
from eagerflow.core.examples import of_all_examples
from eagerflow.core.interpreters import Interpreter, Marker, active, unrecorded
from eagerflow.core.op import AnyOp, Attrs, Inputs, Output, outputs_of
from eagerflow.core.tensor import Tensor
from eagerflow.interrupts import entry_ref
from eagerflow.math.arithmetic import add
from eagerflow.nest import Structure

# The error stands for a tangent that could not be computed. It is raised if that is asked for.
_Tangent: TypeAlias = Tensor | LookupError | None


class ForwardAccumulator(Interpreter):
    """Computes Jacobian-vector products inside its `with` block, with memory like the forward pass.

    Args:
        primals: A tensor or variable, or a nested structure of them.
        tangents: The tangent of each.

    Every tape sees this work, and so does each accumulator that was entered earlier.
    """

    adds_ops = differentiates = takes_programs = True

    def __init__(self, primals: Structure, tangents: Structure) -> None:
        self.tracked: dict[int, _Tangent] = {}  # the tangents, by the ids of their tensors
        self._owners: list[weakref.ref[Tensor]] = []  # each drops a tangent when its tensor dies
        flat = nest.flatten(primals)
        directions = nest.flatten(tangents) if nest.is_nested(primals) else [tangents]
        if len(flat) != len(directions):
            raise ValueError(f"There are {len(flat)} primals, but {len(directions)} tangents.")
        for primal, direction in zip(flat, directions, strict=True):
            link, like = link_of(primal, "primal"), filled_like(primal, 0)
            tangent = convert_to_tensor(direction, like.dtype)
            if link._id in self.tracked or not like._kind.differentiable:
                raise ValueError(f"A primal must hold floats, and come once: {like._describe()}.")
            if tangent.shape != like.shape:
                raise ValueError(
                    f"A tangent of {tangent.shape} does not fit a primal of {like.shape}."
                )
            self.tracked[link._id] = tangent

    def __enter__(self) -> Self:
        if self in active():
            raise ValueError("This accumulator is recording already.")
        return super().__enter__()

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        """Called for every op: runs it, and then the ops that compute its tangents."""
        output = op.run(inputs, attrs)
        self._follow(op, inputs, output, attrs)
        return output

    def _follow(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        """Computes the tangents of an op that has run."""
        tangents = [self.tracked.get(x._id) for x in inputs]
        if not isinstance(op.derivatives, Joint):
            followed = [derivative is not None for derivative in op.derivatives]
            tangents = [
                t if follows else None for t, follows in zip(tangents, followed, strict=False)
            ]
        outputs = outputs_of(output)
        if all(t is None for t in tangents) or not any(y._kind.differentiable for y in outputs):
            return
        try:
            results = _output_tangents(op, inputs, tangents, output, attrs)
        except LookupError as missing:
            results = [missing.with_traceback(None)] * len(outputs)
        for tensor, tangent in zip(outputs, results, strict=True):
            if tangent is not None and tensor._kind.differentiable:
                self.tracked[tensor._id] = tangent
                self._owners.append(entry_ref(tensor, self.tracked, tensor._id))
        if len(self._owners) > 2 * len(self.tracked):
            self._owners = [each for each in self._owners if each() is not None]

    def jvp(
        self,
        primals: Structure,
        unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
    ) -> Structure:
        """The tangent of each tensor in `primals`, nested as they are.

        For a tensor that has none, `unconnected_gradients` chooses: "none", "zero" or "raise".
        """
        unconnected = UnconnectedGradients(unconnected_gradients)
        wants_zeros = unconnected is UnconnectedGradients.ZERO
        require_inside(self, nest.flatten(primals), "accumulator")

        def tangent_of(value: object) -> Tensor | None:
            tangent = self.tracked.get(link_of(value, "primal")._id)
            if isinstance(tangent, LookupError):
                raise LookupError(*tangent.args)
            if tangent is None and unconnected is UnconnectedGradients.RAISE:
                described = link_of(value, "primal")._describe()
                raise ValueError(f"No tangent reaches {described} from the accumulator's primals.")
            return filled_like(value, 0) if tangent is None and wants_zeros else tangent

        return nest.map_structure(tangent_of, primals)


def _output_tangents(
    op: AnyOp, inputs: Inputs, given: list[_Tangent], output: Output, attrs: Attrs
) -> Sequence[_Tangent]:
    """The tangent of each output of an op, from the `given` tangents of its inputs."""
    for tangent in given:
        if isinstance(tangent, LookupError) and not op.overrides_gradient:
            raise tangent
    if op.tangent is not None:
        return [op.tangent(given, *inputs, *attrs)]
    if op.linear:  # a linear op is its own derivative
        arguments = [
            tangent if isinstance(tangent, Tensor) else _without_tangent(x)
            for x, tangent in zip(inputs, given, strict=True)
        ]
        return outputs_of(op.run(tuple(arguments), attrs))
    args = op.keeps(inputs, output) + attrs
    if op.tangents is not None:
        return op.tangents(given, *args)
    if not op.elementwise or isinstance(op.derivatives, Joint):
        return _by_transposition(Node(op, (), (), attrs), given, output, args)
    # An elementwise derivative multiplies by a slope, which is the same in both directions.
    pairs = zip(op.derivatives, given, strict=True)
    terms = [derivative(t, *args) for derivative, t in pairs if derivative and t is not None]
    total = functools.reduce(add, [as_tensor(term) for term in terms if term is not None])
    return [_stretched(total, outputs_of(output)[0])]


def _stretched(tangent: Tensor, like: Tensor) -> Tensor:
    """Broadcasts to the shape of `like`, only if needed: the op would stop a `where`'s mask."""
    shape = like._array.shape
    return tangent if tangent._array.shape == shape else broadcast_to(tangent, shape)


def _without_tangent(x: Tensor) -> Tensor:
    """What a linear op gets for an input without a tangent: zeros, or else the indices as given."""
    return zeros_like(x) if x._kind.differentiable else x


class _Escapes(Marker):
    """Notes the tensors whose values go to Python, other than to be printed."""

    differentiates = True

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def escaped(self, tensor: Tensor) -> None:
        if not is_being_shown():
            self.ids.add(tensor._id)


def _by_transposition(
    node: Node, tangents: list[_Tangent], output: Output, args: Kept
) -> list[Tensor | None]:
    """The tangents of an op's outputs, from its reverse derivatives alone.

    For an op with the jacobian `J`, the reverse derivative is `w -> J.T @ w`. That is linear in
    `w`, so differentiating it in reverse once more, at any `w`, gives `t -> J @ t`: the tangent.
    """
    weights = [ones_like(y) for y in outputs_of(output)]
    gradients, directions = [], []
    with GradientTape(watch_accessed_variables=False) as tape, _Escapes() as escapes:
        tape.watch([weight for weight in weights if weight._kind.differentiable])
        g = tuple(weights) if type(output) is tuple else weights[0]
        found = input_gradients(node.op, g, [tangent is not None for tangent in tangents], args)
        pairs = [
            (gradient._as_tensor(), tangent)
            for gradient, tangent in zip(found, tangents, strict=False)
            if gradient is not None and tangent is not None
        ]
    tracked = tape._recorder.tracked
    # If a user's gradient function took `w` out to NumPy, the tape may have missed a part of it.
    is_cut = node.op.has_user_gradient and not tracked.keys().isdisjoint(escapes.ids)
    for gradient, tangent in pairs:
        if isinstance(tangent, LookupError):
            raise tangent
        is_constant = gradient._id not in tracked and of_all_examples(gradient)._escape().any()
        if is_constant or (is_cut and not node.is_custom):
            raise _not_made_of_ops(node)
        gradients.append(gradient)
        directions.append(_stretched(tangent, gradient))
    results = tape.gradient(gradients, weights, directions)
    results = [result if result is None else result._as_tensor() for result in results]
    # A custom gradient may look at the upstream one only to log it.
    if is_cut and not _is_transpose(node, tangents, results, output, args):
        raise _not_made_of_ops(node)
    return results


def _not_made_of_ops(node: Node) -> LookupError:
    return LookupError(
        f"Forward mode needs the gradient of {node.name} to be made of ops on the upstream one."
    )


def _is_transpose(
    node: Node, tangents: list[_Tangent], results: list[Tensor | None], output: Output, args: Kept
) -> bool:
    """Whether `<weights, results> == <gradient(weights), tangents>`, for some random weights."""
    rng, outputs = np.random.default_rng(0), outputs_of(output)
    weights = [cast(rng.uniform(0.5, 1.5, y._array.shape), y.dtype) for y in outputs]
    wanted = [tangent is not None for tangent in tangents]
    gradients = unrecorded(input_gradients, node.op, tuple(weights), wanted, args)
    forward, backward = zip(weights, results, strict=True), zip(gradients, tangents, strict=False)
    terms = [
        sign * (a._as_tensor()._peek().astype(complex).conj() * b._peek()).real.ravel()
        for sign, pairs in ((1, forward), (-1, backward))
        for a, b in pairs
        if a is not None and isinstance(b, Tensor)
    ]
    products = np.concatenate([[0.0], *terms])
    epsilon = max([dtypes.epsilon(y.dtype) for y in outputs if y._kind.differentiable])
    return not abs(products.sum()) > 8 * epsilon * abs(products).sum()
