"""`Stepper`: the ways to take a step, which every optimizer and its loss-scaling wrapper share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from eagerflow import nest
from eagerflow.autodiff.tape import GradientTape
from eagerflow.core.aliases import Usually
from eagerflow.core.conversion import convert_to_tensor
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.nest import Structure
from eagerflow.variables.substitution import Substitution
from eagerflow.variables.variable import Variable, assign_all


class Stepper(ABC):
    """What an optimizer shares with the wrapper that scales its loss."""

    @property
    @abstractmethod
    def iterations(self) -> Usually[Variable]: ...

    @property
    @abstractmethod
    def variables(self) -> list[Variable]: ...

    @abstractmethod
    def apply(
        self,
        grads: Iterable[TensorLike | None],
        trainable_variables: Iterable[Variable] | None = None,
    ) -> None: ...

    @abstractmethod
    def _complete_slots(self) -> None:
        """Makes the slots for options that were turned on after `build`."""

    @abstractmethod
    def scale_loss(self, loss: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def built(self) -> bool: ...

    @property
    @abstractmethod
    def _trained(self) -> list[Variable]:
        """The variables that it was built for."""

    @property
    def _unlisted(self) -> list[Variable]:
        """State that a step writes, and that `variables` leaves out."""
        return []

    def stateless_apply(
        self,
        optimizer_variables: Sequence[TensorLike],
        grads: Iterable[TensorLike | None],
        trainable_variables: Sequence[TensorLike],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """One step on the given values. Returns new `(trainable, optimizer)` variable values.

        Nothing changes. The rule runs in ops, so gradients flow through the step.
        """
        if not self.built:
            raise ValueError("stateless_apply needs a built optimizer: call build(variables).")
        self._complete_slots()
        trained, own = self._trained, self.variables
        if (len(trainable_variables), len(optimizer_variables)) != (len(trained), len(own)):
            raise ValueError(
                f"stateless_apply needs values for {len(own)} optimizer variables and for "
                f"{len(trained)} trained ones, not {len(optimizer_variables)} and "
                f"{len(trainable_variables)}."
            )
        grads = list(grads)
        values = [*trainable_variables, *optimizer_variables, *self._unlisted]
        with Substitution([*trained, *own, *self._unlisted], values) as substitution:
            self.apply(grads, trained)
        return substitution.values_of(trained), substitution.values_of(own)

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[TensorLike | None, Variable]]
    ) -> Usually[Variable]:
        """Takes one step for `(gradient, variable)` pairs, and returns `iterations`."""
        pairs = list(grads_and_vars)
        if pairs and (pairs[0] is None or isinstance(pairs[0], Convertible)):
            raise TypeError("apply_gradients takes pairs: write zip(gradients, variables).")
        grads, variables = zip(*pairs, strict=True) if pairs else ((), ())
        self.apply(list(grads), list(variables))
        return self.iterations

    def minimize(
        self,
        loss: Tensor | Callable[[], Tensor],
        var_list: Structure,
        tape: GradientTape | None = None,
    ) -> None:
        """Takes one step to lower `loss`: a function without arguments, or a tensor with `tape`."""
        if not callable(loss) and tape is None:
            raise ValueError("minimize needs the loss as a function, or the tape that recorded it.")
        tape = tape or GradientTape()
        with tape._recording():
            if not callable(var_list):
                tape.watch(var_list)
            scaled = self.scale_loss(loss() if callable(loss) else loss)
        variables = nest.flatten(var_list() if callable(var_list) else var_list)
        self.apply(tape.gradient(scaled, variables), variables)

    def set_weights(self, weights: Sequence[TensorLike]) -> None:
        """Gives each of `variables` a value. If one does not fit, none is set."""
        variables = self.variables
        if len(weights) != len(variables):
            raise ValueError(
                f"The optimizer has {len(variables)} variables, but got {len(weights)} weights. "
                "It has all of them once it is built."
            )
        values = [convert_to_tensor(w, v.dtype) for w, v in zip(weights, variables, strict=True)]
        assign_all(variables, values)
