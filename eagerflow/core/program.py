"""`Program`: recorded ops between numbered values. It can be run again, rewritten and printed."""

from __future__ import annotations

import reprlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import NamedTuple

import numpy as np

from eagerflow import dtypes
from eagerflow.core.devices import Kind
from eagerflow.core.interpreters import Recorder, active
from eagerflow.core.no_value import twin
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output, outputs_of
from eagerflow.core.resource import Resource, resource_of, with_locks
from eagerflow.core.tensor import Stateful, Tensor, wrap
from eagerflow.kernels import Shape

_MOST_OPERANDS_SHOWN, _MOST_OUTPUTS_SHOWN, _MOST_INNER_LINES = 14, 6, 20
_brief = reprlib.Repr()
_brief.maxstring, _brief.maxother, _brief.maxtuple = 160, 60, 8


class Spec(NamedTuple):
    """The shape, dtype and device of a value in a program."""

    shape: Shape
    kind: Kind

    @classmethod
    def of(cls, tensor: Tensor) -> Spec:
        return cls(tensor._array.shape, tensor._kind)

    def __str__(self) -> str:
        return f"{self.kind.dtype.name}{list(self.shape)}"


class Instruction(NamedTuple):
    """`outputs = op(*inputs, *attrs)`. An attr may be a program of its own."""

    op: AnyOp
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attrs: Attrs = ()
    gives_tuple: bool = False
    # For `Op.lower`: for each output, the position of an input whose memory it may take, or None.
    reused: tuple[int | None, ...] = ()

    @property
    def bodies(self) -> list[Program]:
        """The programs among its attrs."""
        return [attr for attr in self.attrs if type(attr) is Program]

    def with_bodies(self, rewrite: Callable[[Program], Program]) -> Instruction:
        """A copy of the instruction, with `rewrite` applied to each of its `bodies`."""
        if not self.bodies:
            return self
        return self._replace(
            attrs=tuple([rewrite(x) if type(x) is Program else x for x in self.attrs])
        )


@dataclass(frozen=True, eq=False)
class Program:
    """A value is an argument, a constant, or the output of an instruction.

    The handles of variables are constants, and `variables` has the trainable ones.
    """

    arguments: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    specs: Mapping[int, Spec]
    constants: Mapping[int, Tensor]
    variables: tuple[weakref.ref[Stateful], ...] = ()

    def run(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        """Runs the ops again, under whatever interpreters are active."""
        expected = [self.specs[value] for value in self.arguments]
        if [(x._array.shape, x.dtype) for x in arguments] != [
            (spec.shape, spec.kind.dtype) for spec in expected
        ]:
            given = ", ".join(x._describe() for x in arguments)
            raise ValueError(f"A program for ({', '.join(map(str, expected))}) got ({given}).")
        self.announce_variables()
        values = {**self.constants, **dict(zip(self.arguments, arguments, strict=True))}
        with_locks(self.locked_resources(), self._run_on, values)
        return tuple([values[value] for value in self.results])

    def announce_variables(self) -> None:
        """Tells this thread's interpreters of the trainable variables that it reads."""
        interpreters = active()
        for reference in self.variables:
            if (variable := reference()) is not None:
                for interpreter in interpreters:
                    interpreter.variable_accessed(variable)

    def _run_on(self, values: dict[int, Tensor]) -> None:
        for instruction, dead in zip(self.instructions, self.last_uses(), strict=True):
            op, inputs, outputs, attrs, *_ = instruction
            made = outputs_of(op.run(tuple([values[value] for value in inputs]), attrs))
            values.update(zip(outputs, made, strict=True))
            del made
            for value in dead:
                del values[value]

    def last_uses(self) -> list[list[int]]:
        """For each instruction, the values to free after it.

        Freeing matters for reads: one that is still alive makes the next write copy its variable.
        """
        last = {
            value: position
            for position, instruction in enumerate(self.instructions)
            for value in instruction.outputs + instruction.inputs
        }
        dead: list[list[int]] = [[] for _ in self.instructions]
        for value in sorted(last.keys() - self.constants.keys() - set(self.results)):
            dead[last[value]].append(value)
        return dead

    def is_handle(self, value: int) -> bool:
        return self.specs[value].kind.dtype is dtypes.resource

    def resources_of(self, instruction: Instruction) -> list[Resource]:
        """The resources that an instruction reads or writes."""
        return [resource_of(self.constants[x]) for x in instruction.inputs if self.is_handle(x)]

    def locked_resources(self) -> list[Resource]:
        """The resources to lock for a whole run.

        If any instruction takes a lock, that is all of them: waiting for a second lock while
        holding the first could deadlock.
        """
        if not any(each.op.effect is Effect.LOCK for each in self.instructions):
            return []
        return [resource_of(x) for value, x in self.constants.items() if self.is_handle(value)]

    def __str__(self) -> str:
        arguments = [f"arg{position}" for position in range(len(self.arguments))]
        return "\n".join(self._lines(arguments, "v"))

    def _lines(self, arguments: Sequence[str], prefix: str) -> Iterator[str]:
        names = dict(zip(self.arguments, arguments, strict=True))
        names |= {value: _shown(tensor) for value, tensor in self.constants.items()}
        made = [value for instruction in self.instructions for value in instruction.outputs]
        names |= {value: f"{prefix}{number}" for number, value in enumerate(made)}
        for op, inputs, outputs, attrs, *_ in self.instructions:
            operands = [names[value] for value in inputs]
            named = op.named(attrs)
            bodies = {name: body for name, body in named.items() if isinstance(body, Program)}
            shown = _shortened(operands, _MOST_OPERANDS_SHOWN)
            shown += [f"{name}={_brief.repr(named[name])}" for name in named if name not in bodies]
            targets = [f"{names[value]}: {self.specs[value]}" for value in outputs]
            call = f"{op.name}({', '.join(shown)})"
            yield f"{', '.join(_shortened(targets, _MOST_OUTPUTS_SHOWN))} = {call}".lstrip(" =")
            for name, body in bodies.items():  # each takes the op's last inputs
                given = operands[len(operands) - len(body.arguments) :]
                lines = list(body._lines(given, f"{prefix}_"))
                yield f"  {name}:"
                yield from [f"    {line}" for line in _shortened(lines, _MOST_INNER_LINES)]
        yield f"return {', '.join(names[value] for value in self.results)}".strip()


def _shortened(texts: list[str], most: int) -> list[str]:
    if len(texts) <= most:
        return texts[:]
    return [*texts[: most - 2], f"... {len(texts) - most + 1} more", texts[-1]]


def _shown(constant: Tensor) -> str:
    if constant.dtype is dtypes.resource:
        return repr(resource_of(constant).name)
    if constant._array.ndim:
        return f"constant {constant._describe()}"
    number = complex(constant._peek())
    return f"{number if number.imag else number.real:.6g}"


def attr_key(value: object) -> Hashable:
    """A hashable key for an attr. Keys differ wherever an op could tell, as for 1, 1.0 and True."""
    cls: type = type(value)
    if isinstance(value, tuple | list):
        return cls, *map(attr_key, value)
    if type(value) is dict:
        return cls, attr_key(list(value.items()))
    if isinstance(value, slice):
        return slice, attr_key((value.start, value.stop, value.step))
    if cls is np.ndarray or isinstance(value, np.generic | float | complex):
        array = np.asarray(value)  # by its bytes, NaN equals itself and -0.0 is not 0.0
        return cls, array.dtype, array.shape, array.tobytes()
    if isinstance(value, int | str | bytes | range | np.dtype):
        return cls, value
    if is_dataclass(cls) and not isinstance(value, Program):
        return cls, *[attr_key(getattr(value, field.name)) for field in fields(cls)]
    return cls, id(value)  # its own `==` might overlook a difference


class ProgramRecorder(Recorder):
    """Makes a program of the ops that run inside its `with` block."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._arguments: list[int] = []
        self.specs: dict[int, Spec] = {}
        self._constants: dict[int, Tensor] = {}
        self._variables: dict[int, weakref.ref[Stateful]] = {}

    def argument(self, tensor: Tensor) -> Tensor:
        """Declares an argument of the program, and returns the tensor to use for it.

        That tensor has a new id, because the given one may also be another argument, or be used
        through a closure.
        """
        fresh = wrap(tensor._array, tensor._kind)
        self.take_argument(fresh)
        return fresh

    def take_argument(self, tensor: Tensor) -> None:
        """Declares a tensor as an argument. Nothing else in the recording may have its id."""
        self._arguments.append(self._made(tensor))

    def _made(self, tensor: Tensor) -> int:
        self.specs[tensor._id] = Spec.of(tensor)
        return tensor._id

    def _used(self, tensor: Tensor) -> int:
        if tensor._id not in self.specs:
            self._constants[self._made(tensor)] = twin(tensor)  # the object may lose its value
        return tensor._id

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        used, made = tuple(map(self._used, inputs)), tuple(map(self._made, outputs_of(output)))
        if op.for_program is not None:
            attrs = op.for_program(*attrs)
        self.instructions.append(Instruction(op, used, made, attrs, type(output) is tuple))

    def variable_accessed(self, variable: Stateful) -> None:
        self._variables[variable._handle._id] = weakref.ref(variable)

    def program(self, results: Sequence[Tensor]) -> Program:
        """What was recorded, as a program that returns these tensors."""
        returned = tuple(map(self._used, results))
        return Program(
            tuple(self._arguments),
            tuple(self.instructions),
            returned,
            self.specs,
            self._constants,
            tuple(self._variables.values()),
        )
