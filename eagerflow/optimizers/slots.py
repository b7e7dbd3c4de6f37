"""The variables that an optimizer trains, and what it remembers about each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.creation import fill
from eagerflow.core.conversion import as_tensor
from eagerflow.core.placement import device
from eagerflow.core.tensor import Tensor
from eagerflow.optimizers.fusion import AVERAGE, Fused
from eagerflow.variables.variable import Variable, zero_initializer

_Entry: TypeAlias = tuple[Variable, dict[str, Variable]]  # a variable and its slots


class Slots:
    """For each trained variable, slots by name: variables of its shape, on its device."""

    def __init__(self, owner: str, entries: list[_Entry]) -> None:
        self._owner = owner
        self._index(entries)

    def _index(self, entries: list[_Entry]) -> None:
        self._entries = {variable._handle._id: (variable, slots) for variable, slots in entries}

    @property
    def trained(self) -> list[Variable]:
        """The variables, each once."""
        return [variable for variable, _ in self._entries.values()]

    @property
    def all(self) -> list[Variable]:
        """The slots of the first variable, then those of the second, and so on."""
        return [slot for _, slots in self._entries.values() for slot in slots.values()]

    def of(self, variable: Variable) -> dict[str, Variable]:
        """The slots of one variable."""
        if variable._handle._id not in self._entries:
            raise ValueError(
                f"Unknown variable {variable.name!r} of shape {variable.shape}. An optimizer "
                "trains the variables of its first step. Call build() with all of them before "
                "that, or use an optimizer for each group."
            )
        return self._entries[variable._handle._id][1]

    def handles(
        self, variable: Variable, fused: Fused, initial: Mapping[str, float]
    ) -> list[Tensor]:
        """The handles of the variable and of a rule's slots, which are made on first need."""
        slots = self.of(variable)
        for name, is_complex in zip(fused.slots, fused.rule.are_complex[1:-1], strict=True):
            if name not in slots:  # of racing threads, the first to finish wins
                slots.setdefault(name, self._new(variable, name, is_complex, initial.get(name, 0)))
        return [each._handle for each in (variable, *[slots[name] for name in fused.slots])]

    def _new(self, variable: Variable, slot_name: str, is_complex: bool, value: float) -> Variable:
        dtype = variable.dtype if is_complex else variable.dtype.real_dtype
        dtype = dtypes.float32 if dtype in dtypes.HALF else dtype
        name = f"{self._owner}/{variable.name.removesuffix(':0')}_{slot_name.replace(' ', '_')}"
        with device(variable.device):
            slot = Variable.uninitialized(variable._dims(), dtype, trainable=False, name=name)
            if slot_name == AVERAGE:  # it matters if averaging is turned on in the middle of a run
                return slot.assign(cast(variable._master_copy(), dtype))
            if value == 0 and not is_complex:
                return zero_initializer(slot)
            return slot.assign(fill(variable._dims(), as_tensor(value, dtype)))

    def __getstate__(self) -> tuple[str, list[_Entry]]:
        return self._owner, list(self._entries.values())

    def __setstate__(self, state: tuple[str, list[_Entry]]) -> None:
        self._owner = state[0]
        self._index(state[1])  # the copied variables have new handles
