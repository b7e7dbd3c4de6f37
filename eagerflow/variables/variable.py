"""`Variable`: a handle to a resource, with a name, a shape and methods to change it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

from eagerflow import dtypes, errors
from eagerflow.array import gathering, slicing, subscripts
from eagerflow.array.dynamic_slicing import SLICE_AT
from eagerflow.core.aliases import Usually
from eagerflow.core.conversion import as_indices, as_ints, convert_to_tensor
from eagerflow.core.devices import Device, available, current_device
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.interpreters import note_beyond_ops, note_change, threads
from eagerflow.core.op import AnyOp, Attrs, Inputs
from eagerflow.core.resource import Resource, new_handle, resource_of
from eagerflow.core.shapes import ShapeLike, TensorShape
from eagerflow.core.tensor import Subscript, Tensor, TensorLike, shown
from eagerflow.dtypes import DTypeLike
from eagerflow.nest import Structure
from eagerflow.variables import new_state
from eagerflow.variables import resource_ops as ops

# A constraint is called with the variable, but the user may have annotated it for a tensor.
Constraint: TypeAlias = Callable[[Any], TensorLike]


class Origin(NamedTuple):
    """Names a variable without keeping it alive. The results of its `+ - * /` refer to this.

    If a user asks for the gradient of such a result, `GradientTape.explain` suggests the variable.
    """

    handle_id: int
    name: str
    shape: TensorShape


class VariableSynchronization(enum.Enum):
    """When replicas agree on a variable. In one process, `ON_READ` only makes it untrainable."""

    AUTO = 0
    NONE = 1
    ON_WRITE = 2
    ON_READ = 3


class VariableAggregation(enum.Enum):
    """How replicas combine their writes. In one process there is nothing to combine."""

    NONE = 0
    SUM = 1
    MEAN = 2
    ONLY_FIRST_REPLICA = 3


def _scatter_method(how: str, doc: str) -> Callable[..., Variable]:
    def scatter(
        self: Variable,
        sparse_delta: IndexedSlices,
        use_locking: bool = False,
        name: str | None = None,
    ) -> Variable:
        if not isinstance(sparse_delta, IndexedSlices):
            raise TypeError(f"sparse_delta must be an IndexedSlices, not {sparse_delta!r:.80}.")
        updates = self._operand(ops.SCATTER[how], sparse_delta._values)
        ops.SCATTER[how].run((self._handle, updates, sparse_delta.indices))
        return self

    scatter.__doc__ = f"{doc} the rows that an `IndexedSlices` names, in order."
    scatter.__name__ = f"scatter_{how.lower()}"
    scatter.__qualname__ = f"Variable.{scatter.__name__}"
    return scatter


def _scatter_nd_method(how: str, doc: str) -> Callable[..., Variable]:
    def scatter_nd(
        self: Variable, indices: TensorLike, updates: TensorLike, name: str | None = None
    ) -> Variable:
        updates = self._operand(ops.SCATTER_ND[how], updates)
        ops.SCATTER_ND[how].run((self._handle, updates, as_indices(indices)))
        return self

    scatter_nd.__doc__ = f"{doc} the slices that index vectors point to, in order."
    scatter_nd.__name__ = f"scatter_nd_{how.lower()}"
    scatter_nd.__qualname__ = f"Variable.{scatter_nd.__name__}"
    return scatter_nd


class Variable(gathering.Gatherable):
    """A tensor that can be changed. Each use reads it, and no later write changes that read.

    Args:
        initial_value: The value, or a function without arguments that returns it.
        trainable: Whether tapes watch it without a call of `watch`. True by default.
        shape: Give one with unknown parts to let `assign` change the shape.
        constraint: A function that optimizers apply to the value after each update.

    The methods that write hold the variable's lock, whatever `use_locking` says. Each checks
    everything first, so one that fails changes nothing.
    """

    def __init__(
        self,
        initial_value: TensorLike | Callable[[], TensorLike] | None = None,
        trainable: bool | None = None,
        validate_shape: bool = True,
        caching_device: None = None,
        name: str | None = None,
        variable_def: None = None,
        dtype: DTypeLike | None = None,
        import_scope: None = None,
        constraint: Constraint | None = None,
        synchronization: VariableSynchronization = VariableSynchronization.AUTO,
        aggregation: VariableAggregation = VariableAggregation.NONE,
        shape: ShapeLike = None,
        experimental_enable_variable_lifting: bool = True,
        *,
        use_resource: bool | None = True,
    ) -> None:
        graph_arguments = caching_device, variable_def, import_scope
        if graph_arguments != (None, None, None) or use_resource is False:
            raise errors.UnimplementedError(
                "caching_device, variable_def, import_scope and use_resource=False belong to "
                "TensorFlow 1's graphs, which eagerflow leaves out."
            )
        if initial_value is None:
            raise ValueError("A Variable needs an initial_value. See also Variable.uninitialized.")
        note_change()
        initial_value = initial_value() if callable(initial_value) else initial_value
        value = convert_to_tensor(initial_value, dtype)
        shape = value.shape if shape is None else TensorShape(shape)
        synchronization = VariableSynchronization(synchronization)
        if trainable is None:
            trainable = synchronization is not VariableSynchronization.ON_READ
        self._declare(shape, value.dtype, trainable, name, constraint)
        self.synchronization = synchronization
        self.aggregation = VariableAggregation(aggregation)
        self.assign(value)
        if new_state.listener is not None:
            self._unused_handle = vars(self).pop("_handle")

    def _declare(
        self,
        shape: TensorShape,
        dtype: dtypes.DType,
        trainable: bool,
        name: str | None,
        constraint: Constraint | None,
    ) -> None:
        if constraint is not None and not callable(constraint):
            raise ValueError(f"A constraint must be callable, not {constraint!r:.80}.")
        self._shape = shape
        full_name = f"{threads.state.name_scope}{name or 'Variable'}:0"
        self._make_resource(dtype, current_device(), full_name)
        self._trainable = bool(trainable)
        self._constraint = constraint
        self._initializer: Callable[..., TensorLike] | None = None
        self.synchronization = VariableSynchronization.AUTO
        self.aggregation = VariableAggregation.NONE

    def _make_resource(self, dtype: dtypes.DType, device: Device, name: str) -> None:
        self._handle = new_handle(dtype, device, name)
        self._origin = Origin(self._handle._id, name, self._shape)

    @functools.cached_property
    def _handle(self) -> Tensor:
        """The handle. Normally an instance attribute of the same name hides this property.

        A variable that is made while a restore waits for variables (see `new_state`) lacks that
        attribute at first. Its first use then comes here and announces it, at a time when its owner
        has stored it and the restore can find it.
        """
        return new_state.unbroken(self._first_use)

    def _first_use(self) -> Tensor:
        handle = vars(self)["_handle"] = self._unused_handle
        new_state.announce([self])
        return handle

    @property
    def _resource(self) -> Resource:
        return resource_of(self._handle)

    @classmethod
    def uninitialized(
        cls,
        shape: ShapeLike,
        dtype: DTypeLike,
        initializer: Callable[..., TensorLike] | None = None,
        trainable: bool = True,
        name: str | None = None,
        constraint: Constraint | None = None,
    ) -> Self:
        """A variable without memory, until `initialize`, `assign` or `zero_initializer`."""
        if initializer is not None and not callable(initializer):
            raise ValueError(f"An initializer must be callable, not {initializer!r:.80}.")
        note_change()
        variable = cls.__new__(cls)
        variable._declare(TensorShape(shape), dtypes.as_dtype(dtype), trainable, name, constraint)
        variable._initializer = initializer
        return variable

    @property
    def handle(self) -> Tensor:
        """The tensor that stands for this variable in raw ops."""
        return self._handle

    @property
    def name(self) -> str:
        """The name, followed by `:0`."""
        return self._resource.name

    @property
    def dtype(self) -> dtypes.DType:
        """The type of the elements."""
        return self._resource.dtype

    @property
    def shape(self) -> TensorShape:
        """The shape that every value must fit."""
        return self._shape

    @property
    def device(self) -> str:
        """The name of the device that holds the value."""
        return self._handle.device

    @property
    def trainable(self) -> bool:
        """Whether tapes watch it without a call of `watch`."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._master_copy()._trainable = bool(trainable)

    @property
    def path(self) -> str:
        """The name without `:0`, as Keras has it."""
        return self.name.removesuffix(":0")

    @property
    def constraint(self) -> Constraint | None:
        """What optimizers apply to the value after each update."""
        return self._constraint

    def is_initialized(self, name: str | None = None) -> Tensor:
        """Whether the variable has a value, as a bool scalar."""
        return ops.IS_INITIALIZED.run((self._handle,))

    def initialize(self) -> Self:
        """Assigns `initializer(shape, dtype)`, for a variable made by `uninitialized`."""
        if self._initializer is None:
            raise errors.FailedPreconditionError(f"Variable {self.name!r} has no initializer.")
        note_beyond_ops("it initialised a variable", None)
        self.assign(self._initializer(self._shape, self.dtype))
        return self

    def _as_tensor(self) -> Tensor:
        if self._trainable:
            for interpreter in threads.state.stack.members:
                interpreter.variable_accessed(self)
        return ops.READ.run((self._handle,))

    def _read_part(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Tensor:
        if self._trainable:
            for interpreter in threads.state.stack.members:
                interpreter.variable_accessed(self)
        return op.run((self._handle, *inputs), attrs)

    def _gather(self, indices: Tensor, axis: int, batch_dims: int) -> Tensor:
        return self._read_part(ops.GATHER, (indices,), (axis, batch_dims))

    def _master_copy(self) -> Variable:
        """The variable that reads this resource in its own dtype."""
        return self

    def _operand(self, op: AnyOp, value: TensorLike) -> Tensor:
        try:
            return convert_to_tensor(value, self.dtype)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{op.name}({self._handle._describe()}): {error}") from None

    def _dims(self) -> tuple[int, ...]:
        """The shape of the value, or else the declared one."""
        dims = self._resource.dims
        if dims is None and not self._shape.is_fully_defined():
            self._resource.read()  # raises, and names the variable
        return as_ints(self._shape) if dims is None else dims

    def read_value(self) -> Tensor:
        """A snapshot of the value."""
        return self._as_tensor()

    value = read_value

    def sparse_read(self, indices: TensorLike, name: str | None = None) -> Tensor:
        """A copy of some rows. Its gradient is an `IndexedSlices`."""
        return gathering.gather(self, indices)

    def gather_nd(self, indices: TensorLike, name: str | None = None) -> Tensor:
        """A copy of the slices that index vectors point to."""
        return gathering.gather_nd(self, indices)

    def assign(
        self,
        value: TensorLike,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Usually[Self]:
        """Replaces the value. Returns the variable, or None without `read_value`."""
        tensor = self._operand(ops.ASSIGN, value)
        has_same_shape = tensor._array.shape == self._shape._dims
        if not (has_same_shape or self._shape.is_compatible_with(tensor.shape)):
            raise ValueError(
                f"AssignVariableOp: variable {self.name!r} of shape {self._shape} cannot take a "
                f"value of shape {tensor.shape}."
            )
        ops.ASSIGN.run((self._handle, tensor), (False,))
        return self if read_value else None

    def assign_add(
        self,
        delta: TensorLike,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Usually[Self]:
        """Adds a value of its shape. Returns the variable, or None without `read_value`."""
        ops.ASSIGN_ADD.run((self._handle, self._operand(ops.ASSIGN_ADD, delta)))
        return self if read_value else None

    def assign_sub(
        self,
        delta: TensorLike,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Usually[Self]:
        """Subtracts a value of its shape. Returns the variable, or None without `read_value`."""
        ops.ASSIGN_SUB.run((self._handle, self._operand(ops.ASSIGN_SUB, delta)))
        return self if read_value else None

    scatter_update = _scatter_method("Update", "Replaces")
    scatter_add = _scatter_method("Add", "Adds to")
    scatter_sub = _scatter_method("Sub", "Subtracts from")
    scatter_mul = _scatter_method("Mul", "Multiplies")
    scatter_div = _scatter_method("Div", "Divides")
    scatter_min = _scatter_method("Min", "Takes the minimum with")
    scatter_max = _scatter_method("Max", "Takes the maximum with")
    scatter_nd_update = _scatter_nd_method("Update", "Replaces")
    scatter_nd_add = _scatter_nd_method("Add", "Adds to")
    scatter_nd_sub = _scatter_nd_method("Sub", "Subtracts from")
    scatter_nd_min = _scatter_nd_method("Min", "Takes the minimum with")
    scatter_nd_max = _scatter_nd_method("Max", "Takes the maximum with")

    def __getitem__(self, key: Subscript) -> Usually[VariableSlice]:
        if subscripts.is_mask(key):
            return subscripts.getitem(self, key)
        indices: list[Tensor] = []
        try:
            plain = slicing.as_key(key, indices)
        except slicing.NotASlice:
            return subscripts.getitem(self, key)
        if indices:
            part = SLICE_AT.run((self._as_tensor(), *indices), (plain,))
        else:
            part = self._read_part(ops.SLICE, (), (plain,))
        return VariableSlice(part, self, plain, indices)

    def __setitem__(self, key: Subscript, value: TensorLike) -> NoReturn:
        raise TypeError("A variable does not support item assignment. Use v[key].assign(value).")

    def _refuse_in_place(self, other: TensorLike) -> NoReturn:
        raise RuntimeError(
            "An operator such as += would replace the variable with a tensor. Use assign(), "
            "assign_add() or assign_sub() to change it, or write `x = v + value` for a tensor."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse_in_place

    def __copy__(self) -> Self:
        """Another name for the same resource. `copy.deepcopy` makes a new one."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, object]:
        resource = self._resource
        value = None if resource.buffer is None else ops.READ.run((self._handle,))
        state = {k: v for k, v in vars(self).items() if k not in ("_origin", "_unused_handle")}
        state["_handle"] = resource.dtype, resource.name, resource.device.short_name, value
        return state

    def __setstate__(self, state: dict[str, Structure]) -> None:
        dtype, name, place, value = state["_handle"]
        device = available().get(place) or current_device()
        vars(self).update(state)
        self._make_resource(dtype, device, name)
        if value is not None:
            self.assign(value)

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if spec else repr(self)

    def __repr__(self) -> str:
        value = "<uninitialized>" if self._resource.buffer is None else shown(self)
        return (
            f"<tf.{type(self).__name__} {self.name!r} shape={self._shape} "
            f"dtype={self.dtype.name}, numpy={value}>"
        )


class VariableSlice(Tensor):
    """What `variable[key]` gives: a tensor that can also write to its place in the variable."""

    __slots__ = ("_indices", "_key", "_original", "_variable")

    def __init__(
        self, tensor: Tensor, variable: Variable, key: slicing.Key, indices: list[Tensor]
    ) -> None:
        self._array, self._kind, self._id = tensor._array, tensor._kind, tensor._id
        self._original = tensor  # a tangent lives as long as the tensor that the op made
        self._variable, self._key, self._indices = variable, key, indices

    def assign(self, val: TensorLike, name: str | None = None) -> Variable:
        """Replaces this part of the variable with `val`, which broadcasts. Returns the variable."""
        value = self._variable._operand(ops.ASSIGN_SLICE, val)
        ops.ASSIGN_SLICE.run((self._variable._handle, value, *self._indices), (self._key,))
        return self._variable


def assign_all(variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
    """Assigns each variable its value. If a shape does not fit, it raises and assigns none."""
    for variable, value in zip(variables, values, strict=True):
        if variable.shape != value.shape:
            raise ValueError(f"{variable.name!r} has shape {variable.shape}, not {value.shape}.")
    ops.all_or_none(lambda: [v.assign(x) for v, x in zip(variables, values, strict=True)])


def is_resource_variable(x: object) -> bool:
    """Whether `x` is a variable. All of eagerflow's are resource variables."""
    return isinstance(x, Variable)


def zero_initializer(ref: Variable, use_locking: bool = True, name: str | None = None) -> Variable:
    """Gives an uninitialised variable one zeroed buffer, without running its initializer.

    It always holds the variable's lock, so of racing callers exactly one wins. The others, like any
    caller on an initialised variable, get `InvalidArgumentError`.
    """
    if not isinstance(ref, Variable):
        raise ValueError(f"zero_initializer needs a Variable, not {ref!r:.80}.")
    if ref.dtype.is_complex:
        raise ValueError(f"zero_initializer needs a real dtype, but {ref.name!r} is complex.")
    if not ref.shape.is_fully_defined():
        raise ValueError(f"zero_initializer needs a known shape, but {ref.name!r} has {ref.shape}.")
    ops.ZERO_INITIALIZE.run((ref._handle,), (as_ints(ref.shape),))
    return ref
