"""`Module`: an object that finds the variables in its attributes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

from eagerflow.core.aliases import Usually
from eagerflow.core.interpreters import active, threads
from eagerflow.core.scopes import name_scope
from eagerflow.interrupts import block
from eagerflow.nest import Structure
from eagerflow.variables import new_state
from eagerflow.variables.sandbox import Sandbox
from eagerflow.variables.variable import Variable

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Owner = TypeVar("_Owner", bound="Module")
_Method: TypeAlias = Callable[Concatenate[_Owner, _Parameters], _Result]

_CONTAINERS = (list, tuple, Mapping)
_PLAIN = frozenset({int, float, bool, str, type(None)})


def snake_case(name: str) -> str:
    """`MaxPooling2D` as `max_pooling2d`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z0-9])(?=[A-Z][a-z])", "_", name).lower()


class VariableHolder:
    """A base for another library's layers, so that a module finds their variables."""

    def _held_variables(self) -> Iterable[Variable]:
        raise NotImplementedError


def held_in(
    value: object, sorts: bool = False, seen: set[int] | None = None
) -> Iterator[Variable | Module]:
    """The variables and modules in a value, through lists, tuples and dictionaries."""
    if isinstance(value, (Variable, Module)):
        yield value
    elif isinstance(value, VariableHolder):
        yield from value._held_variables()
    elif isinstance(value, _CONTAINERS) and id(value) not in (seen or ()):
        seen = seen or set()
        seen.add(id(value))
        items = _values(value, sorts) if isinstance(value, Mapping) else value
        if not _PLAIN.issuperset(map(type, items)):  # skips a long list of numbers quickly
            for item in items:
                yield from held_in(item, sorts, seen)


def variables_in(value: object) -> Iterator[Variable]:
    """The variables in a value, also those of its modules."""
    for each in held_in(value):
        if isinstance(each, Variable):
            yield each
        else:
            yield from [variable for _, own in each._tree({}) for variable in own]


@block
def building(module: Module) -> Iterator[None]:
    """A block that makes a module's variables. They are announced when the outermost one ends."""
    is_outermost = not new_state.is_in_batch()
    with new_state.batch():
        yield
        new_state.announce(variables_in(module), module)
    if is_outermost:
        for each in active():
            if isinstance(each, Sandbox):
                each.finish_building()


def distinct(variables: list[Variable]) -> list[Variable]:
    """The variables without repeats, in the order of their first appearance."""
    return list({variable._handle._id: variable for variable in variables}.values())


def _values(mapping: Mapping[Structure, object], sorts: bool) -> list[object]:
    try:
        return [mapping[key] for key in (sorted(mapping) if sorts else mapping)]
    except TypeError:
        return list(mapping.values())


class Module:
    """Holds variables and other modules as attributes, also inside lists, tuples and dictionaries.

    Variables are listed by the names of the attributes, a module's own before its submodules'.
    """

    _holds_weights = True  # whether its variables are among the `weights` of a layer that holds it

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"A module's name must be a Python identifier, not {name!r:.80}.")
        self._name = name or snake_case(type(self).__name__)
        self._scope = f"{threads.state.name_scope}{self._name}/"

    @property
    def name(self) -> str:
        """The given name, or that of the class."""
        return self._name

    @property
    def name_scope(self) -> name_scope:
        """For a `with` block, in which the names of new variables start with this module's."""
        return name_scope(self._scope)

    @classmethod
    def with_name_scope(
        cls, method: _Method[_Owner, _Parameters, _Result]
    ) -> _Method[_Owner, _Parameters, _Result]:
        """Decorates a method, so that it runs in `name_scope`."""

        @functools.wraps(method)
        def scoped(
            self: _Owner, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs
        ) -> _Result:
            with self.name_scope:
                return method(self, *args, **kwargs)

        return scoped

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if new_state.listener is not None and next(held_in(value), None) is not None:
            new_state.announce(variables_in(value), self)

    def _saved_children(self) -> Mapping[str, Structure]:
        """What a checkpoint looks into. The names are part of its format."""
        return vars(self)

    def _parts(self) -> tuple[list[Variable], list[Module]]:
        """Its own variables, and the modules right below it."""
        found = list(held_in(vars(self), sorts=True))
        modules = [each for each in found if isinstance(each, Module)]
        return [each for each in found if isinstance(each, Variable)], modules

    def _tree(
        self, found: dict[int, tuple[Module, list[Variable]]]
    ) -> Iterable[tuple[Module, list[Variable]]]:
        """This module and all below it, each once, with their own variables."""
        variables, children = self._parts()
        found[id(self)] = self, variables
        for child in children:
            if id(child) not in found:
                child._tree(found)
        return found.values()

    @property
    def variables(self) -> Usually[tuple[Variable, ...]]:
        """All variables, also those of submodules."""
        return tuple(distinct([each for _, own in self._tree({}) for each in own]))

    @property
    def trainable_variables(self) -> Usually[tuple[Variable, ...]]:
        """Those of `variables` that are trainable."""
        return tuple([variable for variable in self.variables if variable.trainable])

    @property
    def non_trainable_variables(self) -> Usually[tuple[Variable, ...]]:
        """Those of `variables` that are not trainable."""
        return tuple([variable for variable in self.variables if not variable.trainable])

    @property
    def submodules(self) -> tuple[Module, ...]:
        """All modules below this one, at any depth."""
        # TensorFlow's order: all children, and then those of each in turn.
        below = [child for module, _ in self._tree({}) for child in module._parts()[1]]
        return tuple({id(each): each for each in below if each is not self}.values())
