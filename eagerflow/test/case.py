"""`TestCase`: unittest's, with assertions on tensors."""

from __future__ import annotations

import dataclasses
import operator
import random
import tempfile
import unittest
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

import numpy as np

from eagerflow import dtypes, errors, nest
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Convertible, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.random import set_seed

_SEED = 87654321
_MOST_SHOWN = 10


def _array(value: nest.Structure) -> np.ndarray:
    return np.asarray(nest.map_structure(_evaluated, value))


def _evaluated(leaf: object) -> object:
    return as_tensor(leaf).numpy() if isinstance(leaf, Convertible) else leaf


def _is_one_array(value: nest.Structure) -> bool:
    if any(isinstance(each, Mapping) for each in _containers(value)):
        return False
    try:
        return _array(value).dtype != object
    except (TypeError, ValueError):  # its parts differ in shape
        return False


def _containers(value: nest.Structure) -> Iterator[object]:
    yield value
    if isinstance(value, list | tuple):
        for each in value:
            if nest.is_nested(each):
                yield from _containers(each)


def _as_dict(value: nest.Structure) -> nest.Structure:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


class TestCase(unittest.TestCase):
    """A unittest case whose assertions take tensors, variables and arrays."""

    def setUp(self) -> None:
        """Seeds Python, NumPy's global stream and eagerflow, so that each test can be repeated."""
        super().setUp()
        random.seed(_SEED)
        np.random.seed(_SEED)  # noqa: NPY002 - that is the stream that tests use
        set_seed(_SEED)

    def evaluate(self, tensors: nest.Structure) -> nest.Structure:
        """The same structure, with NumPy values for its tensors."""
        return nest.map_structure(_evaluated, tensors)

    def get_temp_dir(self) -> str:
        """A folder for this test alone, which is removed when it ends."""
        if "_temp_dir" not in vars(self):
            self._temp_dir = self.enterContext(tempfile.TemporaryDirectory())
        return self._temp_dir

    def _fail(self, problem: str, msg: str | None) -> NoReturn:
        self.fail(f"{problem} : {msg}" if msg else problem)

    def _pairs(
        self, a: nest.Structure, b: nest.Structure, path: str, msg: str | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
        """The arrays at each place of two structures, which must be alike."""
        a, b = _as_dict(a), _as_dict(b)
        if _is_one_array(a) and _is_one_array(b):
            first, second = _array(a), _array(b)
            if first.shape != second.shape:
                self._fail(f"The shapes of {path} differ: {first.shape}, {second.shape}.", msg)
            yield first, second, path
        elif isinstance(a, Mapping) and isinstance(b, Mapping) and a.keys() == b.keys():
            for key in a:
                yield from self._pairs(a[key], b[key], f"{path}[{key!r}]", msg)
        elif isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
            for position, pair in enumerate(zip(a, b, strict=True)):
                yield from self._pairs(*pair, f"{path}[{position}]", msg)
        elif _is_one_array(a) or _is_one_array(b) or a != b:  # such as None, or dtypes
            self._fail(f"The structures of {path} differ: {a!r:.200}, {b!r:.200}.", msg)

    def _require(self, holds: np.ndarray, claim: str, msg: str | None, *arrays: np.ndarray) -> None:
        if not holds.all():
            places = np.argwhere(~holds)[:_MOST_SHOWN].tolist()
            values = " and ".join(str(x[~holds][:_MOST_SHOWN]) for x in arrays)
            count = f"{np.count_nonzero(~holds)} of {holds.size} elements"
            self._fail(f"{count} are not {claim}. At {places} they are {values}.", msg)

    def _refute(self, assertion: Callable[[], None], problem: str, msg: str | None) -> None:
        try:
            assertion()
        except self.failureException:
            return
        self._fail(problem, msg)

    def assertAllClose(
        self,
        a: nest.Structure,
        b: nest.Structure,
        rtol: float = 1e-6,
        atol: float = 1e-6,
        msg: str | None = None,
    ) -> None:
        """Equal structures and shapes, and `|a - b| <= atol + rtol * |b|`. NaN equals NaN."""
        for x, y, path in self._pairs(a, b, "a and b", msg):
            x, y = (each.astype(np.result_type(each, np.float64)) for each in (x, y))
            close = np.asarray(np.isclose(x, y, rtol, atol, equal_nan=True))
            self._require(close, f"close in {path}, with {rtol=} and {atol=}", msg, x, y)

    def assertAllCloseAccordingToType(
        self,
        a: TensorLike,
        b: TensorLike,
        rtol: float = 1e-6,
        atol: float = 1e-6,
        float_rtol: float = 1e-6,
        float_atol: float = 1e-6,
        half_rtol: float = 1e-3,
        half_atol: float = 1e-3,
        bfloat16_rtol: float = 1e-2,
        bfloat16_atol: float = 1e-2,
        msg: str | None = None,
    ) -> None:
        """`assertAllClose`, with the loosest tolerances that the two dtypes call for."""
        by_dtype = {
            "float32": (float_rtol, float_atol),
            "complex64": (float_rtol, float_atol),
            "float16": (half_rtol, half_atol),
            "bfloat16": (bfloat16_rtol, bfloat16_atol),
        }
        for each in (a, b):
            relative, absolute = by_dtype.get(_array(each).dtype.name, (rtol, atol))
            rtol, atol = max(rtol, relative), max(atol, absolute)
        self.assertAllClose(a, b, rtol, atol, msg)

    def assertNotAllClose(
        self,
        a: nest.Structure,
        b: nest.Structure,
        rtol: float = 1e-6,
        atol: float = 1e-6,
        msg: str | None = None,
    ) -> None:
        """The opposite of `assertAllClose`."""
        self._refute(lambda: self.assertAllClose(a, b, rtol, atol), "All elements are close.", msg)

    def assertAllEqual(self, a: nest.Structure, b: nest.Structure, msg: str | None = None) -> None:
        """Equal structures, shapes and values. NaN equals NaN."""
        for x, y, path in self._pairs(a, b, "a and b", msg):
            equal = np.asarray((x == y) | ((x != x) & (y != y)))
            self._require(equal, f"equal in {path}", msg, x, y)

    def assertNotAllEqual(
        self, a: nest.Structure, b: nest.Structure, msg: str | None = None
    ) -> None:
        """The opposite of `assertAllEqual`."""
        self._refute(lambda: self.assertAllEqual(a, b), "All elements are equal.", msg)

    def assertNear(
        self, f1: TensorLike, f2: TensorLike, err: float, msg: str | None = None
    ) -> None:
        """Two numbers are at most `err` apart."""
        x, y = _array(f1).item(), _array(f2).item()
        if not (x == y or abs(x - y) <= err):
            self._fail(f"{x} and {y} are more than {err} apart.", msg)

    def assertArrayNear(
        self, farray1: TensorLike, farray2: TensorLike, err: float, msg: str | None = None
    ) -> None:
        """`assertNear` for each pair of elements."""
        self.assertShapeEqual(farray1, farray2, msg)
        for pair in zip(_array(farray1).flat, _array(farray2).flat, strict=True):
            self.assertNear(*pair, err, msg)

    def _assert_all(
        self, a: TensorLike, compare: Callable[..., object], words: str, bound: TensorLike
    ) -> None:
        x, y = np.broadcast_arrays(_array(a), _array(bound))
        self._require(np.asarray(compare(x, y)), f"{words} {_array(bound)}", None, x)

    def assertAllGreater(self, a: TensorLike, comparison_target: TensorLike) -> None:
        """Each element is above the target."""
        self._assert_all(a, operator.gt, "above", comparison_target)

    def assertAllGreaterEqual(self, a: TensorLike, comparison_target: TensorLike) -> None:
        """Each element is at least the target."""
        self._assert_all(a, operator.ge, "at least", comparison_target)

    def assertAllLess(self, a: TensorLike, comparison_target: TensorLike) -> None:
        """Each element is below the target."""
        self._assert_all(a, operator.lt, "below", comparison_target)

    def assertAllLessEqual(self, a: TensorLike, comparison_target: TensorLike) -> None:
        """Each element is at most the target."""
        self._assert_all(a, operator.le, "at most", comparison_target)

    def assertAllInRange(
        self,
        target: TensorLike,
        lower_bound: TensorLike,
        upper_bound: TensorLike,
        open_lower_bound: bool = False,
        open_upper_bound: bool = False,
    ) -> None:
        """Each element lies between the bounds. An open bound is itself outside."""
        (self.assertAllGreater if open_lower_bound else self.assertAllGreaterEqual)(
            target, lower_bound
        )
        (self.assertAllLess if open_upper_bound else self.assertAllLessEqual)(target, upper_bound)

    def assertAllInSet(self, target: TensorLike, expected_set: nest.Structure) -> None:
        """Each element is one of these values."""
        x, allowed = _array(target), _array(list(expected_set))
        self._require(np.asarray(np.isin(x, allowed)), f"among {allowed}", None, x)

    def assertShapeEqual(
        self, input_a: TensorLike, input_b: TensorLike, msg: str | None = None
    ) -> None:
        """Two tensors or arrays have one shape."""
        self.assertEqual(_array(input_a).shape, _array(input_b).shape, msg)

    def assertDTypeEqual(self, target: TensorLike, expected_dtype: DTypeLike) -> None:
        """A tensor or array has this dtype."""
        self.assertEqual(_array(target).dtype.name, dtypes.as_dtype(expected_dtype).name)

    def assertLen(self, container: Sized, expected_len: int, msg: str | None = None) -> None:
        """A container has so many items."""
        if len(container) != expected_len:
            self._fail(f"{container!r:.200} has {len(container)} items, not {expected_len}.", msg)

    def assertEmpty(self, container: Sized, msg: str | None = None) -> None:
        """A container has no items."""
        self.assertLen(container, 0, msg)

    def assertNotEmpty(self, container: Sized, msg: str | None = None) -> None:
        """A container has an item."""
        self._refute(lambda: self.assertEmpty(container), f"{container!r} is empty.", msg)

    def assertRaisesOpError(
        self, expected_err_re_or_predicate: str | Callable[[errors.OpError], object]
    ) -> AbstractContextManager:
        """The `with` block raises an `OpError` that has this pattern, or passes this predicate."""
        if callable(expected_err_re_or_predicate):
            return self._raises_op_error_that(expected_err_re_or_predicate)
        return self.assertRaisesRegex(errors.OpError, expected_err_re_or_predicate)

    @contextmanager
    def _raises_op_error_that(
        self, predicate: Callable[[errors.OpError], object]
    ) -> Iterator[None]:
        with self.assertRaises(errors.OpError) as caught:
            yield
        if not predicate(caught.exception):
            self.fail(f"The predicate does not hold for {caught.exception!r}.")


def main(argv: list[str] | None = None) -> None:
    """Runs the test cases of the script, and exits."""
    unittest.main(argv=argv)
