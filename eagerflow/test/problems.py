"""`Problem`: a function and its derivatives, as functions of flat vectors of reals."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from eagerflow import nest
from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.tape import GradientTape
from eagerflow.core.conversion import as_tensor
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Convertible, Tensor
from eagerflow.nest import Structure
from eagerflow.test.double_precision import DoublePrecision, wide_value

# From its inputs, which are tensors and the handles of variables, to its float outputs.
FlatFunction = Callable[[list[Tensor]], list[Tensor]]


def floats_in(result: Structure) -> list[Tensor]:
    """The tensors in what a function returned that can have a gradient."""
    kinds = Convertible | np.ndarray | np.generic | float
    tensors = [as_tensor(leaf) for leaf in nest.flatten(result) if isinstance(leaf, kinds)]
    return [tensor for tensor in tensors if tensor._kind.differentiable]


def reals(array: np.ndarray) -> np.ndarray:
    """A wide array as a vector. A complex gradient is that for these pairs of parts."""
    return np.ascontiguousarray(array).reshape(-1).view(np.float64)


def shaped(vector: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Undoes `reals`."""
    return vector.view(like.dtype).reshape(like.shape)


def element_name(name: str, like: np.ndarray, position: int) -> str:
    """What to call one real of `reals(like)`."""
    index, part = divmod(position, 2) if like.dtype.kind == "c" else (position, None)
    name += str([int(each) for each in np.unravel_index(index, like.shape)]) if like.ndim else ""
    return name if part is None else f"{('real', 'imag')[part]}({name})"


def derivative_of(function: FlatFunction, mode: str, count: int) -> FlatFunction:
    """The derivative as a function. It takes the `count` inputs, then weights or tangents."""

    def reverse(links: list[Tensor]) -> list[Tensor]:
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(links[:count])
            outputs = function(links[:count])
        return floats_in(tape.gradient(outputs, links[:count], links[count:], "zero"))

    def forward(links: list[Tensor]) -> list[Tensor]:
        with ForwardAccumulator(links[:count], links[count:]) as accumulator:
            outputs = function(links[:count])
        return floats_in(accumulator.jvp(outputs, "zero"))

    return reverse if mode == "reverse" else forward


class Problem:
    """A function at a point.

    Args:
        links: For each input, the handle of its variable, or a tensor of its dtype and device.
        point: The wide value of each input.
        names: What to call each input.
        result_names: The same for the outputs, if they are more than "output".
        holds: Treat what `stop_gradient` gives as the constant that it claims to be.
    """

    def __init__(
        self,
        function: FlatFunction,
        links: list[Tensor],
        point: list[np.ndarray],
        names: list[str],
        holds: bool,
        result_names: list[str] | None = None,
    ) -> None:
        self.function, self.links, self.point, self.names = function, links, point, names
        self.holds = holds
        self._held: list[Tensor] | None = [] if holds else None
        self.outputs: list[Tensor] = []
        self.may_round = False  # code outside the ops may compute in less than float64

        def first(sandbox: DoublePrecision, inputs: list[Tensor]) -> list[Tensor]:
            self.outputs = function(inputs)
            self.may_round = sandbox.escaped_as is not None
            return self.outputs

        self.results = self.run(first, point, self._held)
        self.value = joined(self.results)
        self.stops_gradients = bool(self._held)
        numbered = [f"output {i}" for i in range(len(self.results))]
        self.result_names = result_names or (numbered if len(numbered) > 1 else ["output"])

    def run(
        self,
        body: Callable[[DoublePrecision, list[Tensor]], list[Tensor]],
        point: list[np.ndarray],
        held: list[Tensor] | None = None,
    ) -> list[np.ndarray]:
        """Calls `body` with the inputs at a point, in a sandbox, and returns the wide results."""
        pairs = list(zip(self.links, point, strict=True))
        sandbox = DoublePrecision(
            {link._id: value for link, value in pairs if is_handle(link)}, held
        )
        with sandbox.running():
            inputs = [link if is_handle(link) else sandbox.tensor(x, link) for link, x in pairs]
            return list(map(wide_value, body(sandbox, inputs)))

    def moved(self, position: int, step: np.ndarray) -> np.ndarray:
        """The value with one input moved. It is all NaN if that changes the shapes."""
        point = self.point[:]
        point[position] = shaped(reals(point[position]) + step, point[position])
        value = joined(self.run(lambda _, inputs: self.function(inputs), point, self._held))
        return value if value.shape == self.value.shape else np.full_like(self.value, np.nan)

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        """A vector like `value`, as an array for each output."""
        ends = np.cumsum([reals(each).size for each in self.results])
        return list(map(shaped, np.split(vector, ends[:-1]), self.results))

    def pulled_back(self, weights: np.ndarray) -> list[np.ndarray]:
        """By reverse mode, the gradient of the weighted outputs for each input."""

        def body(sandbox: DoublePrecision, inputs: list[Tensor]) -> list[Tensor]:
            seeds = map(sandbox.tensor, self.split(weights), self.outputs)
            return derivative_of(self.function, "reverse", len(inputs))([*inputs, *seeds])

        return list(map(reals, self.run(body, self.point)))

    def pushed_forward(self, position: int, direction: np.ndarray) -> np.ndarray:
        """By forward mode, how `value` changes as one input moves."""

        def body(sandbox: DoublePrecision, inputs: list[Tensor]) -> list[Tensor]:
            tangent = sandbox.tensor(shaped(direction, self.point[position]), inputs[position])
            with ForwardAccumulator(inputs[position], tangent) as accumulator:
                outputs = self.function(inputs)
            return floats_in(accumulator.jvp(outputs, "zero"))

        return joined(self.run(body, self.point))

    def output_name(self, position: int) -> str:
        """What to call one element of `value`."""
        for name, result in zip(self.result_names, self.results, strict=True):
            if position < reals(result).size:
                return element_name(name, result, position)
            position -= reals(result).size
        raise IndexError(position)

    def derivative(self, mode: str, rng: np.random.Generator) -> Problem:
        """The problem for the next order. Its further inputs are weights or tangents."""
        if mode == "reverse":
            likes, values, kind = self.outputs, self.results, "weight of "
            names, results = self.result_names, [f"gradient for {name}" for name in self.names]
        else:
            likes, values, kind = self.links, self.point, "tangent of "
            names, results = self.names, [f"tangent of {name}" for name in self.result_names]
        extra = [shaped(random_weights(reals(each).size, rng), each) for each in values]
        plain = DoublePrecision({}, None)
        with plain.running():
            tensors = [plain.tensor(value, like) for value, like in zip(extra, likes, strict=True)]
        return Problem(
            derivative_of(self.function, mode, len(self.links)),
            self.links + tensors,
            self.point + extra,
            self.names + [kind + name for name in names],
            self.holds,
            results,
        )


def joined(arrays: list[np.ndarray]) -> np.ndarray:
    """The reals of all the arrays, as one vector."""
    return np.concatenate([np.empty(0), *map(reals, arrays)])


def random_weights(size: int, rng: np.random.Generator) -> np.ndarray:
    """Random signs and sizes, none near zero. A single one is neither 1 nor positive."""
    if size == 1:
        return np.array([-1.375])
    # With few bits, a step along them changes an input by exactly that much.
    return rng.integers(64, 192, size) * (rng.integers(0, 2, size) * 2 - 1) / 128
