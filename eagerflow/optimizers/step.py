"""One step of an optimizer: gathers its options and hyperparameters into a single update op."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Protocol, TypeAlias

from eagerflow import dtypes, errors
from eagerflow.array.casting import cast, imag, real, widened
from eagerflow.array.creation import filled, zeros
from eagerflow.array.joining import stack
from eagerflow.array.selecting import where
from eagerflow.array.sorting import summed_rows
from eagerflow.core.derivatives import Gradient
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.op import Inputs, Kernels, Op
from eagerflow.core.resource import resource_of
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.kernels import cuda
from eagerflow.kernels.formulas import X
from eagerflow.kernels.norms import norm_in_float64
from eagerflow.kernels.rule import Loop
from eagerflow.math.lengths import GLOBAL_NORM
from eagerflow.optimizers import fusion
from eagerflow.optimizers.fusion import Fused, RuleOptions, fuse
from eagerflow.optimizers.slots import Slots
from eagerflow.variables.hyperparameters import Packer
from eagerflow.variables.resource_ops import all_or_none
from eagerflow.variables.updates import Update, Updates, by_counting, by_rule, update_op
from eagerflow.variables.variable import Variable

# In float64: the squares of a gradient that was scaled up may overflow float32.
GRADIENT_NORM: Op[Tensor] = Op(
    "GradientNorm",
    norm_in_float64,
    [dtypes.FLOAT],
    fast=Kernels(cuda=cuda.kernel("reductions.gradient_norm")),
    composite=lambda x: GLOBAL_NORM.run((cast(x, dtypes.float64),), (1.0,)),
)


# The scalars of a step that are not attributes of its optimizer. An unused one may be None.
_Given: TypeAlias = dict[str, Any]


def _unchanged(var: X, grad: X) -> X:
    return var


class Owner(Protocol):
    """What a step needs of its optimizer, besides the rule's hyperparameters as attributes."""

    gradient_accumulation_steps: int | None
    initial_slot_values: Mapping[str, float]
    use_locking: bool
    _calls: Variable
    _extra_state: list[Variable]

    @property
    def learning_rate(self) -> TensorLike: ...

    def _decays(self, variable: Variable) -> bool: ...

    def _update_extra_state(self, proceed: Tensor | None) -> None: ...


class Step:
    """A step for some variables, made once and run while they and the options stay the same."""

    def __init__(
        self,
        optimizer: Owner,
        op_name: str,
        options: RuleOptions,
        slots: Slots,
        grads: list[Gradient],
        variables: list[Variable],
    ) -> None:
        self._options, self._slots, self._variables = options, slots, variables
        self._constrained = [v._master_copy() for v in variables if v.constraint is not None]
        if self._constrained and options.lazy:
            raise ValueError(
                f"lazy=True cannot honour the constraint of {self._constrained[0].name!r}."
            )
        self._rules: list[Fused] = []
        self._handles: Inputs = ()
        self._packers: dict[tuple[str, ...], Packer] = {}  # by the names of a rule's scalars
        updates: list[Update] = []

        def fused_for(variable: Variable, options: RuleOptions) -> Fused:
            decay = options.decay and optimizer._decays(variable)
            return fuse(options._replace(decay=decay, is_complex=variable.dtype.is_complex))

        def add(variable: Variable, fused: Fused, loop: Loop, grad_dtype: dtypes.DType) -> None:
            handles = slots.handles(variable, fused, optimizer.initial_slot_values)
            states = list(map(resource_of, handles))
            updates.append(by_rule(op_name, fused.rule, loop, states, grad_dtype))
            self._handles += tuple(handles)
            self._rules.append(fused)

        for grad, variable in zip(grads, variables, strict=True):
            fused = fused_for(variable, options)
            loop = Loop.MERGED_ROWS if options.lazy or fused.skips_absent_rows else Loop.ALL_ROWS
            is_sparse = isinstance(grad, IndexedSlices)
            add(variable, fused, loop if is_sparse else Loop.DENSE, grad.dtype)

        # As in Keras, a variable without a gradient still has its average and accumulator kept up.
        updated = {variable._handle._id for variable in variables}
        others = slots.trained if options.average or options.accumulate else []
        self._idle = [variable for variable in others if variable._handle._id not in updated]
        still_on = "accumulate", "average", "overwrite", "guarded"
        idling = RuleOptions(_unchanged, (), **{name: getattr(options, name) for name in still_on})
        for variable in self._idle:
            add(variable, fused_for(variable, idling), Loop.DENSE, variable.dtype)
        is_dense = not any(update.is_sparse for update in updates)
        self._is_uniform = is_dense and len(set(self._rules)) == 1 and not options.clip_norm

        # The count of calls is updated in the same op, so that it too changes with all or none.
        counter = optimizer._calls
        self._handles += (counter._handle,)
        self._op = update_op(op_name)
        self._updates = Updates([*updates, by_counting(counter._resource)])
        self._one = filled((), 1, counter.dtype, counter._resource.device)

    def run(
        self,
        optimizer: Owner,
        grads: list[Gradient],
        loss_scale: TensorLike | None,
        proceed: Tensor | None,
    ) -> None:
        """`loss_scale` divides every gradient. Unless `proceed` is true, nothing changes."""
        options = self._options
        given: _Given = {
            fusion.CALLS: optimizer._calls,
            fusion.PERIOD: optimizer.gradient_accumulation_steps or 1,
            "learning_rate": optimizer.learning_rate,
            fusion.LOSS_SCALE: loss_scale,
            fusion.PROCEED: proceed,
        }
        if options.clip_global_norm:
            pairs = zip(grads, self._variables, strict=True)
            norms = [self._norm(grad, variable, given) for grad, variable in pairs]
            given[fusion.NORM] = GLOBAL_NORM.run((stack(norms),), (1.0,))
        if self._idle:
            grads = grads + [zeros(variable._dims(), variable.dtype) for variable in self._idle]

        if self._is_uniform:
            scalars = self._packed(optimizer, self._rules[0].scalars, given)
            operands: list[Any] = [scalars] * (2 * len(grads))
            operands[1::2] = grads  # all are dense, and each follows the scalars
        else:
            operands = self._operands(optimizer, grads, given)
        increment = self._one if proceed is None else cast(proceed, self._one.dtype)
        inputs = (*self._handles, *operands, increment, increment)  # the counter needs no scalars
        if self._constrained or optimizer._extra_state:
            all_or_none(self._update_and_finish, optimizer, inputs, proceed)
        else:
            self._op.run(inputs, (self._updates, optimizer.use_locking))

    def _update_and_finish(self, optimizer: Owner, inputs: Inputs, proceed: Tensor | None) -> None:
        self._op.run(inputs, (self._updates, optimizer.use_locking))
        optimizer._update_extra_state(proceed)
        for variable in self._constrained:
            with variable._resource.lock if optimizer.use_locking else nullcontext():
                allowed = variable.constraint(variable)  # type: ignore[misc]
                variable.assign(allowed if proceed is None else where(proceed, allowed, variable))

    def _operands(self, optimizer: Owner, grads: list[Gradient], given: _Given) -> list[Tensor]:
        """The inputs that follow the handles (see `Updates`). Equal neighbours share scalars."""
        operands: list[Tensor] = []
        packed_for = None
        for position, (grad, fused) in enumerate(zip(grads, self._rules, strict=True)):
            if self._options.clip_norm and fusion.NORM in fused.scalars:
                given[fusion.NORM] = self._norm(grad, self._variables[position], given)
                packed_for = None
            if fused is not packed_for:
                scalars, packed_for = self._packed(optimizer, fused.scalars, given), fused
            if isinstance(grad, Tensor):
                operands += scalars, grad
            else:
                operands += scalars, grad.values, grad.indices
        return operands

    def _norm(self, grad: Gradient, variable: Variable, given: _Given) -> Tensor:
        """The norm of what the kernel clips: the unscaled gradient, averaged if accumulated."""
        divisor = given[fusion.LOSS_SCALE]
        if self._options.accumulate:
            earlier = self._slots.of(variable)[fusion.ACCUMULATOR]
            grad = cast(grad, earlier.dtype)._as_tensor()
            grad = earlier + (grad if divisor is None else grad / cast(divisor, earlier.dtype))
            divisor = given[fusion.PERIOD]
        elif isinstance(grad, IndexedSlices):
            grad = summed_rows(widened(grad.values), grad.indices)
        parts = stack([real(grad), imag(grad)]) if grad._kind.dtype.is_complex else widened(grad)
        norm = GRADIENT_NORM.run((parts,))
        return norm if divisor is None else norm / cast(divisor, dtypes.float64)

    def _packed(self, optimizer: Owner, names: tuple[str, ...], given: _Given) -> Tensor:
        values = [given[name] if name in given else getattr(optimizer, name) for name in names]
        try:
            packer = self._packers.get(names)
            if packer is None or not packer.is_for(values):
                packer = self._packers[names] = Packer(values)
            return packer.packed()
        except (TypeError, ValueError, errors.InvalidArgumentError) as error:
            pairs = zip(names, values, strict=True)
            listed = {name: value for name, value in pairs if name[0] != "@"}
            raise type(error)(f"{error} The hyperparameters are {listed}.") from None
