"""Turns the program of one call into an ONNX graph, which holds for the sizes of that call."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.callers import Line
from eagerflow.core.interpreters import only
from eagerflow.core.op import Effect, outputs_of
from eagerflow.core.program import Instruction, Program, Spec
from eagerflow.core.resource import is_handle, resource_of
from eagerflow.core.tensor import Tensor
from eagerflow.export import arrays, elementwise, networks
from eagerflow.export.graphs import BOOL, DTYPES, INT64, LARGEST_INDEX, SEEN, Builder, Rule, Value
from eagerflow.export.limits import marks_a_limit, may_change_course
from eagerflow.export.recording import Recorded, example, record
from eagerflow.export.refusals import Origin, Refusal, Unsupported, value_refusal
from eagerflow.nest import Structure
from eagerflow.nn.recurrent import gru_cell, lstm_cell

_RULES = elementwise.RULES | arrays.RULES | networks.RULES
_ELEMENTS_IN_A_KEY = 32


class ArrayPool:
    """Lets all recordings share a constant that each call copies anew, from NumPy or a GPU."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, np.ndarray] = {}

    def shared(self, array: np.ndarray) -> np.ndarray:
        """An earlier array that is equal, or else this one."""
        if array.size <= _ELEMENTS_IN_A_KEY:
            return array
        some = array.flat[:: array.size // _ELEMENTS_IN_A_KEY]
        first = self._arrays.setdefault((array.shape, array.dtype, some.tobytes()), array)
        return first if first is array or np.array_equal(first, array) else array


class Translator:
    """Translates one recording. Afterwards it has the `graph`, and the call's `work`."""

    def __init__(self, recorded: Recorded, pool: ArrayPool) -> None:
        self._g, self._recorded, self._pool = Builder(), recorded, pool
        self._rules: dict[str, Rule] = {**_RULES, "RecurrentSequence": self._recurrent}
        self._fixed: dict[Value, Tensor] = {}  # the values that no input affects
        program = recorded.program
        inputs = [self._like(program.specs[x]) for x in program.arguments]
        self.work = sum(
            math.prod(x.shape) for x in inputs
        )  # counts the elements that inputs affect
        with only(()):
            self.graph = self._g.graph(inputs, lambda: self._run(program, inputs))
        self._fixed.clear()
        self.graph.prune(marks_a_limit)
        for node in self.graph.all_nodes():
            if node.refusal is not None:
                raise node.refusal

    def _like(self, spec: Spec) -> Value:
        return Value(self._g, dtypes.numpy_dtype(spec.kind.dtype), spec.shape)

    def _constant(self, tensor: Tensor) -> Value:
        if is_handle(tensor):
            resource = resource_of(tensor)
            array, name = resource.device.backend.to_host(resource.read()), resource.name
        else:
            array, name = tensor._peek(), ""
        value = self._g.constant(self._pool.shared(array))
        value.name, self._fixed[value] = name, tensor
        return value

    def _run(self, program: Program, arguments: Sequence[Value]) -> list[Value]:
        """Adds the nodes for a program, and returns its results."""
        g, values = self._g, dict(zip(program.arguments, arguments, strict=True))
        values |= {x: self._constant(c) for x, c in program.constants.items() if x not in values}
        for instruction in program.instructions:
            inputs = [values[x] for x in instruction.inputs]
            if instruction.op.effect is Effect.GUARD:
                self._check_guard(instruction, inputs[0])
                continue
            outer = g.origin, g.results
            if (line := self._line_of(instruction)) is not None or not g.results:
                # The parts of a composite have no line, and keep the origin of the whole.
                g.origin = Origin(instruction.op.name, line)
            g.results = [self._like(program.specs[y]) for y in instruction.outputs]
            values.update(zip(instruction.outputs, self._outputs(instruction, inputs), strict=True))
            for y in instruction.outputs:
                if y in self._recorded.escapes:
                    self._note_seen(values[y], self._recorded.escapes[y])
            g.origin, g.results = outer
        return [values[x] for x in program.results]

    def _line_of(self, instruction: Instruction) -> Line | None:
        inner = [
            y for body in instruction.bodies for each in body.instructions for y in each.outputs
        ]
        return next(
            filter(None, map(self._recorded.lines.get, [*instruction.outputs, *inner])), None
        )

    def _note_seen(self, value: Value, line: Line | None) -> None:
        """Python looked at this value, which may follow from a dynamic size."""
        is_integral = value.dtype in DTYPES and value.dtype.kind != "f"
        if is_integral and value in self._fixed and may_change_course(value):
            self._g.origin = Origin("Python", line)
            self._g.node(SEEN, [value, self._g.constant(self._fixed[value]._peek())], [], {})

    def _check_guard(self, guard: Instruction, value: Value) -> None:
        """Refuses a guard on what the inputs affect. Weights are constants in the file."""
        if value in self._fixed:
            return
        made_at = self._recorded.lines.get(guard.inputs[0])
        if isinstance(guard.attrs[0], tuple):  # what it expects is a shape
            reason = "a shape depends on the values of the inputs"
            raise Refusal(reason, "Keep all elements, and mask some with tf.where.", made_at)
        raise value_refusal(self._recorded.escapes.get(guard.inputs[0], made_at))

    def _outputs(self, instruction: Instruction, inputs: list[Value]) -> list[Value]:
        results, fixed = self._g.results, self._evaluated(instruction, inputs)
        problem = "ONNX gives only its first result"
        try:
            made = (
                self._translated(instruction, inputs)
                if results or instruction.op.has_effect
                else []
            )
        except Unsupported as error:
            made, problem = [], str(error)
        outputs = [made] if isinstance(made, Value) else list(made[: len(results)])
        for position in range(len(outputs), len(results)):
            outputs.append(
                self._constant(fixed[position])
                if fixed
                else self._missing(results[position], problem)
            )
        for output, result in zip(outputs, results, strict=True):
            output.recorded_shape = result.shape
            self.work += 0 if fixed else math.prod(result.shape)
        for output, tensor in zip(outputs, fixed, strict=False):
            self._fixed.setdefault(output, tensor)
        return outputs

    def _evaluated(self, instruction: Instruction, inputs: list[Value]) -> tuple[Tensor, ...]:
        """Runs an op whose inputs are all constants. The results are used if ONNX lacks the op."""
        if instruction.outputs and not instruction.bodies and all(x in self._fixed for x in inputs):
            tensors = tuple([self._fixed[x] for x in inputs])
            with contextlib.suppress(errors.OpError):  # it may be in a branch that is not taken
                return outputs_of(instruction.op.run(tensors, instruction.attrs))
        return ()

    def _missing(self, result: Value, problem: str) -> Value:
        """A placeholder for a result that ONNX cannot compute. It is refused unless pruned."""
        (output,) = self._g.node("", [], [result.dtype], {})
        assert output.node is not None
        name, line = self._g.origin
        fix = "docs/export.md lists the ops and dtypes that can be exported."
        output.node.refusal = Refusal(f"it uses {name}, and {problem}", fix, line)
        return output

    def _translated(self, instruction: Instruction, inputs: list[Value]) -> Value | Sequence[Value]:
        g, op, attrs = self._g, instruction.op, instruction.attrs
        for value in inputs + g.results:
            if value.dtype not in DTYPES:
                raise Unsupported(f"{value.dtype} cannot be exported")
        if (rule := self._rule_for(instruction, inputs)) is not None:
            return rule(g, *inputs, *attrs)
        if op.formula is not None and all(x.dtype.kind in "fb" for x in inputs):
            return elementwise.by_formula(g, op.formula, inputs, attrs)
        if (composite := op.composite) is not None:
            return self._inlined(lambda *tensors: composite(*tensors, *attrs), inputs)
        raise Unsupported("ONNX has no such op")

    def _rule_for(self, instruction: Instruction, inputs: list[Value]) -> Rule | None:
        op = instruction.op
        if op.hides_ops and instruction.bodies:
            return {"If": self._branch, "While": self._loop}.get(op.name)
        if not op.is_builtin:  # a user's op may have any name
            return None
        if inputs and inputs[0].dtype.kind in "iu" and op.name in elementwise.INTEGER_RULES:
            return elementwise.INTEGER_RULES[op.name]
        return self._rules.get(op.name)

    def _inlined(self, function: Callable[..., Structure], inputs: Sequence[Value]) -> list[Value]:
        """The nodes for a function that is written in ops."""
        try:
            recorded = record(function, [example(x.shape, x.dtype, 0) for x in inputs])
        except (errors.OpError, Refusal):
            raise Unsupported("ONNX has no such op") from None
        computed = recorded.program.specs.keys() - recorded.program.constants.keys()
        if not computed.isdisjoint(recorded.escapes):
            raise Unsupported("its parts depend on its values")
        return self._run(recorded.program, inputs)

    def _branch(self, g: Builder, pred: Value, *args: Structure) -> list[Value]:
        *captured, if_true, if_false, _ = args
        attrs: dict[str, object] = {
            "then_branch": self._g.graph([], lambda: self._run(if_true, captured)),
            "else_branch": self._g.graph([], lambda: self._run(if_false, captured)),
        }
        return g.node("If", [pred], [y.dtype for y in g.results], attrs)

    def _loop(self, g: Builder, begins: Value, *args: Structure) -> list[Value]:
        *given, body, carried, _, _, backward = args
        if backward is not None:
            raise Unsupported("a loop under a tape cannot be exported")
        state = [Value(g, x.dtype, x.shape) for x in given[:carried]]
        inputs = [Value(g, INT64, ()), Value(g, BOOL, ()), *state]
        graph = self._g.graph(inputs, lambda: self._run(body, state + given[carried:]))
        operands = [g.constant(LARGEST_INDEX, INT64), begins, *given[:carried]]
        return g.node("Loop", operands, [y.dtype for y in g.results], {"body": graph})

    def _recurrent(
        self, g: Builder, projected: Value, weights: Value, bias: Value, mask: Value, *firsts: Value
    ) -> list[Value]:
        """A scan over the cell. ONNX's own LSTM and GRU take no mask, and give fewer states."""
        cell = lstm_cell if len(firsts) == 2 else gru_cell
        batch, _, width = projected.shape
        olds = [Value(g, x.dtype, x.shape) for x in firsts]
        row, is_valid = Value(g, projected.dtype, (batch, width)), Value(g, BOOL, (batch,))

        def new_states(x: Tensor, w: Tensor, b: Tensor, *states: Tensor) -> list[Tensor]:
            return cell(x, states[0] @ w + b, states)

        def step() -> list[Value]:
            news = self._inlined(new_states, [row, weights, bias, *olds])
            advances = g.op("Unsqueeze", is_valid, [1])
            states = [advances.where(new, old) for new, old in zip(news, olds, strict=True)]
            for state, old in zip(states, olds, strict=True):
                state.recorded_shape = old.shape
            return states * 2  # once for the next step, and once to be stacked

        attrs = {"body": self._g.graph([*olds, row, is_valid], step), "num_scan_inputs": 2}
        by_time = [g.transpose(projected, [1, 0, 2]), g.transpose(mask, [1, 0])]
        outputs = g.node("Scan", [*firsts, *by_time], [projected.dtype] * 2 * len(firsts), attrs)
        return [g.transpose(history, [1, 0, 2]) for history in outputs[len(firsts) :]]
