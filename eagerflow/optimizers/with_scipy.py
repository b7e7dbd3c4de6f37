"""Minimises a loss over variables with `scipy.optimize`, which sees them as one float64 vector."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from eagerflow import dtypes
from eagerflow.autodiff.tape import GradientTape
from eagerflow.core.callers import warn_user
from eagerflow.core.conversion import as_tensor
from eagerflow.core.interpreters import note_beyond_ops
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.interrupts import imported, uninterrupted
from eagerflow.variables.variable import Variable

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_Bound: TypeAlias = "tuple[TensorLike | None, TensorLike | None] | None"

_WITHOUT_GRADIENT = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_WITH_GRADIENT = {"l-bfgs-b", "bfgs", "cg", "tnc", "slsqp"}
_WITH_PRODUCTS = {"newton-cg", "trust-ncg", "trust-krylov", "trust-constr"}
_WITH_HESSIAN = {"dogleg", "trust-exact"}
_METHODS = _WITHOUT_GRADIENT | _WITH_GRADIENT | _WITH_PRODUCTS | _WITH_HESSIAN
_WITH_BOUNDS = _WITHOUT_GRADIENT | {"l-bfgs-b", "tnc", "slsqp", "trust-constr"}
# These only ever go downhill, so a high value turns them back from where the loss is not finite.
_DESCENDING = _METHODS - _WITHOUT_GRADIENT - {"trust-constr"}
_STOPPED = {"success": False, "status": 99, "message": "`callback` raised `StopIteration`."}


def _double(dtype: dtypes.DType) -> type[np.inexact]:
    return np.complex128 if dtype.is_complex else np.float64


def _joined(tensors: Iterable[Tensor]) -> np.ndarray:
    """All elements in one vector. A complex one takes two places."""
    parts = [x.numpy().astype(_double(x.dtype)).ravel().view(np.float64) for x in tensors]
    return np.concatenate(parts)


class _Objective:
    """The loss and its derivatives as functions of a vector. All share one run at each point."""

    def __init__(self, loss: Callable[[], TensorLike], variables: list[Variable], method: str):
        self._loss, self._variables, self._method = loss, variables, method
        self._shapes = [each._dims() for each in variables]
        sizes = [
            np.prod(each._dims(), dtype=int) * (1 + each.dtype.is_complex) for each in variables
        ]
        self._starts = np.cumsum(sizes)[:-1]
        self._point: np.ndarray | None = None
        self._has_warned = False
        self._too_high: float | None = None  # a value that is well above the first
        self.has_met_non_finite = False

    def _split(self, vector: np.ndarray) -> list[Tensor]:
        """Undoes `_joined`."""
        parts = np.split(np.array(vector, np.float64), self._starts)
        return [
            as_tensor(part.view(_double(variable.dtype)).reshape(shape), variable.dtype)
            for part, shape, variable in zip(parts, self._shapes, self._variables, strict=True)
        ]

    def assign(self, point: np.ndarray) -> None:
        for variable, value in zip(self._variables, self._split(point), strict=True):
            variable.assign(value)

    def value(self, point: np.ndarray) -> float:
        self._evaluate(point)
        return self._value

    def gradient(self, point: np.ndarray) -> np.ndarray:
        self._evaluate(point)
        return self._gradient.copy()

    def is_finite(self, point: np.ndarray) -> bool:
        """Whether the loss and its gradient are finite there, and so have not been replaced."""
        self._evaluate(point)
        return self._is_finite

    def hessian_times(self, point: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The Hessian times a vector, by one backward pass through the recorded gradient."""
        self._evaluate(point)
        assert self._outer is not None
        if not self._is_finite:  # SciPy may ask for it before it turns back
            return np.array(vector)
        products = self._outer.gradient(
            self._gradients, self._variables, self._split(vector), "zero"
        )
        return _joined(map(as_tensor, products))

    def hessian(self, point: np.ndarray) -> np.ndarray:
        return np.stack([self.hessian_times(point, row) for row in np.eye(len(point))])

    def _evaluate(self, point: np.ndarray) -> None:
        if self._point is not None and np.array_equal(point, self._point):
            return
        self._point = None
        self.assign(point)
        is_second_order = self._method in _WITH_PRODUCTS or self._method in _WITH_HESSIAN
        self._outer = self._new_tape(persistent=True) if is_second_order else None
        if self._method in _WITHOUT_GRADIENT:
            loss = self._scalar_loss()
        else:
            with self._outer or contextlib.nullcontext():
                with self._new_tape(persistent=False) as tape:
                    loss = self._scalar_loss()
                self._gradients = self._dense_gradients(tape, loss)
            self._gradient = _joined(self._gradients)
        self._value, self._is_finite = float(loss.numpy().item()), True
        if self._method in _DESCENDING:
            self._replace_non_finite()
        self._point = np.array(point)

    def _replace_non_finite(self) -> None:
        """SciPy's line searches follow NaN for ever, and take infinity for convergence."""
        self._is_finite = bool(np.isfinite(self._value) and np.isfinite(self._gradient).all())
        if self._too_high is None:
            if not self._is_finite:
                raise ValueError(
                    f"The loss, {self._value}, and its gradient must be finite at the start."
                )
            self._too_high = self._value + max(abs(self._value), 1.0)
        if not self._is_finite:
            self._value, self._gradient = self._too_high, np.zeros_like(self._gradient)
            self.has_met_non_finite = True

    def _new_tape(self, persistent: bool) -> GradientTape:
        with GradientTape(persistent, watch_accessed_variables=False) as tape:
            tape.watch(self._variables)
        return tape

    def _scalar_loss(self) -> Tensor:
        result = self._loss()
        if result is None:
            raise ValueError("The loss must return a real scalar, but it returned None.")
        loss = as_tensor(result)
        if loss._array.size != 1 or not loss.dtype.is_floating:
            raise ValueError(f"The loss must return a real scalar, not {loss._describe()}.")
        return loss

    def _dense_gradients(self, tape: GradientTape, loss: Tensor) -> list[Tensor]:
        found = list(zip(tape.gradient(loss, self._variables), self._variables, strict=True))
        missing = [variable.name for gradient, variable in found if gradient is None]
        if len(missing) == len(found):
            raise ValueError(
                f"The loss has no gradient for any variable: {missing}. "
                "print(tape.explain(loss(), variables)), after a GradientTape, says why."
            )
        if missing and not self._has_warned:
            self._has_warned = True
            warn_user(f"The gradients of {missing} are None, so they count as zero.")
        return [
            as_tensor(np.zeros(variable._dims()), variable.dtype)
            if gradient is None
            else as_tensor(gradient)
            for gradient, variable in found
        ]


class _Search:
    """One run of SciPy's optimizer. It knows the last iterate that the method accepted."""

    def __init__(
        self,
        objective: _Objective,
        start: np.ndarray,
        method: str,
        callback: Callable[[OptimizeResult], object] | None,
        limits: np.ndarray,
    ) -> None:
        self.accepted, (self._low, self._high) = start, limits
        self._objective, self._method, self._callback = objective, method, callback
        self._was_stopped = False

    def _accept(self, point: np.ndarray) -> bool:
        is_sound = not self._objective.has_met_non_finite or self._objective.is_finite(point)
        if is_sound:
            self.accepted = np.array(point)
        return is_sound

    def _gradient(self, point: np.ndarray) -> np.ndarray:
        # SLSQP shows its callback a trial point, but asks for gradients only at accepted ones.
        if self._method == "slsqp":
            self._accept(point)
        return self._objective.gradient(point)

    def _after_iteration(self, point: np.ndarray, state: object = None) -> None:
        if len(point) < len(self.accepted):  # SciPy has left out the places that bounds fix
            free, point = point, self._low.copy()
            point[self._low != self._high] = free
        if self._method != "slsqp":
            self._accept(point)
        if self._callback is None:
            return
        iterate = self._iterate()
        self._objective.assign(self.accepted)
        try:
            self._callback(iterate)
        except StopIteration:
            self._was_stopped = True
            raise

    def _iterate(self) -> OptimizeResult:
        value = self._objective.value(self.accepted)
        return imported("scipy.optimize").OptimizeResult(x=self.accepted.copy(), fun=value)

    def run(self, **settings: object) -> OptimizeResult:
        optimize, objective, method = imported("scipy.optimize"), self._objective, self._method
        try:
            result = optimize.minimize(
                objective.value,
                self.accepted.copy(),
                method=method,
                jac=None if method in _WITHOUT_GRADIENT else self._gradient,
                hess=objective.hessian if method in _WITH_HESSIAN else None,
                hessp=objective.hessian_times if method in _WITH_PRODUCTS else None,
                callback=self._after_iteration,
                **settings,
            )
        except StopIteration:  # TNC does not catch it
            if not self._was_stopped:
                raise
            result = optimize.OptimizeResult()
        if self._was_stopped:
            result.update(self._iterate(), **_STOPPED)
        elif objective.has_met_non_finite:  # the value that SciPy holds may be a stand-in
            if not self._accept(result.x):
                result.update(success=False, message="The next step has no finite loss.")
            result.update(self._iterate())
        return result


def _checked(variables: Variable | Iterable[Variable]) -> list[Variable]:
    listed = [variables] if isinstance(variables, Variable) else list(variables)
    for variable in listed:
        if not isinstance(variable, Variable) or variable.dtype not in dtypes.INEXACT:
            raise TypeError(f"Expected variables of floats, but got {variable!r:.80}.")
        if variable.constraint is not None:
            raise ValueError(f"SciPy cannot keep the constraint of {variable.name!r}: use bounds.")
    if not listed or len({each._handle._id for each in listed}) != len(listed):
        raise ValueError("There must be at least one variable, and each must come only once.")
    return [each._master_copy() for each in listed]


def _limits(bound: _Bound, variable: Variable) -> np.ndarray:
    """The lower and the upper limits of the variable's places in the vector, as two rows."""
    shape = variable._dims()
    if variable.dtype.is_complex:
        if bound is not None:
            raise ValueError(f"The complex variable {variable.name!r} can have no bounds.")
        shape = (*shape, 2)
    try:
        low, high = (None, None) if bound is None else bound
        sides = [-np.inf if low is None else low, np.inf if high is None else high]
        limits = np.stack([np.broadcast_to(np.asarray(x, float), shape).ravel() for x in sides])
    except (TypeError, ValueError):
        raise ValueError(
            f"The bounds of {variable.name!r} must be None, or a pair (low, high) whose sides are "
            f"None or broadcast to {list(shape)}: not {bound!r:.80}."
        ) from None
    if not (limits[0] <= limits[1]).all():
        raise ValueError(f"The bounds of {variable.name!r} must have low <= high, and no NaN.")
    return limits


def minimize_with_scipy(
    loss: Callable[[], TensorLike],
    variables: Variable | Iterable[Variable],
    method: str = "L-BFGS-B",
    *,
    bounds: Sequence[_Bound] | None = None,
    tol: float | None = None,
    options: Mapping[str, object] | None = None,
    callback: Callable[[OptimizeResult], object] | None = None,
) -> OptimizeResult:
    """Minimises `loss()` with `scipy.optimize.minimize`, and returns that function's result.

    The variables end at the result's point. After an error or Ctrl-C, they hold the last iterate
    that the method accepted. A step to where the loss is not finite is taken back.

    Args:
        loss: A function without arguments that computes a scalar from the variables.
        variables: One variable or several. SciPy's vectors hold their elements in this order.
        method: One of SciPy's. It gets the derivatives that it can use, up to the Hessian.
        bounds: For each variable, None or `(low, high)`. A side is None, or broadcasts to it.
        tol: As in SciPy.
        options: As in SciPy, such as `{"maxiter": 1000}`.
        callback: Gets an `OptimizeResult` with `x` and `fun` after each iteration, while the
            variables hold that point. It may raise `StopIteration` to end the search there.
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function without arguments, not {loss!r:.80}.")
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ValueError(f"method must be one of {sorted(_METHODS)}, not {method!r:.80}.")
    method, listed, limits = method.lower(), _checked(variables), None
    rows = np.empty((2, 0))
    if bounds is not None:
        if method not in _WITH_BOUNDS:
            raise ValueError(f"{method} takes no bounds. These do: {sorted(_WITH_BOUNDS)}.")
        if len(bounds) != len(listed):
            raise ValueError(f"There are {len(bounds)} bounds for {len(listed)} variables.")
        rows = np.concatenate(list(map(_limits, bounds, listed)), 1)
        limits = imported("scipy.optimize").Bounds(*rows)
    note_beyond_ops("it runs SciPy's optimizer", "Make only the loss a tf.function.")
    objective = _Objective(loss, listed, method)
    search = _Search(objective, _joined(map(as_tensor, listed)), method, callback, rows)
    try:
        result = search.run(bounds=limits, tol=tol, options=dict(options or {}))
        objective.assign(result.x)
    except BaseException:
        uninterrupted(objective.assign, search.accepted)
        raise
    return result
