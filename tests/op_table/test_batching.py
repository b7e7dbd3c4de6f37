"""Each row under `vmap`, against a loop over the examples."""

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import vmap
from eagerflow.autodiff.batch_rules import RULES
from eagerflow.autodiff.forward import _Escapes
from eagerflow.core.examples import BatchedValueError
from eagerflow.core.op import OPS, Effect
from tests.helpers import assert_close, listening, wide
from tests.op_table import ROWS
from tests.op_table.rows import arrays_of, is_inexact

SIZE = 3
# These give shapes that depend on values, serve an optimizer's own step, or are for checks.
WITHOUT_A_RULE = {"AllFinite", "CheckNumerics", "Unique", "UniquePositions", "Where"}
REFUSED = {"math.bincount", "math.bincount weighted", "math.confusion_matrix"}  # shapes vary
SMALL = [name for name, row in ROWS.items() if 0 < sum(x.size for x in row.inputs) < 3000]
pytestmark = pytest.mark.filterwarnings("ignore:.*has no batching rule")


def examples_of(x):
    """Floats move a little, and integers change places."""
    if is_inexact(x):
        return np.stack([x * (1 - 0.002 * i) for i in range(SIZE)]).astype(x.dtype)
    return np.stack([x, x[::-1] if x.ndim else x, x])


def repeated(x):
    return tf.stack([x * (1 - 0.001 * i) if x.dtype.is_floating else x for i in range(SIZE)])


def in_a_loop(function, axes):
    def looped(*args):
        pairs = list(zip(args, axes, strict=True))
        results = [function(*[x if a is None else x[i] for x, a in pairs]) for i in range(SIZE)]
        return [tf.stack(each) for each in zip(*results, strict=True)]

    return looped


def with_gradients(function):
    def both(*args):
        floats = [x for x in args if x._kind.differentiable]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = function(*args)
            targets = [tf.sin(y) for y in outputs if y._kind.differentiable]
        gradients = tape.gradient(targets, floats, unconnected_gradients="zero") if targets else []
        return [*outputs, *map(tf.convert_to_tensor, gradients)]

    return both


def assert_same(first, second):
    for actual, expected in zip(first, second, strict=True):
        assert actual.dtype == expected.dtype
        scale = np.abs(np.nan_to_num(wide(expected), posinf=0, neginf=0)).max(initial=1)
        assert_close(wide(actual) / scale, wide(expected) / scale, 1e-5)


@pytest.mark.parametrize("name", SMALL)
def test_a_batch_equals_a_loop(name):
    row = ROWS[name]
    arrays = arrays_of(row, "float64" if "float64" in row.dtypes else row.dtypes[-1])

    def function(*args):
        return list(map(tf.convert_to_tensor, tf.nest.flatten(row.function(tf, *args))))

    tensors = list(map(tf.constant, arrays))
    with listening() as heard, _Escapes() as escapes:
        function(*tensors)
    effects = {OPS[each].effect for each in heard.names if each in OPS}
    is_pure = effects <= {Effect.NONE, Effect.READ}
    if Effect.DRAW in effects:
        return  # see tests/autodiff/test_vmap.py
    # Integers that Python looks at, such as a shape or an axis, cannot differ between examples.
    free = [i for i, x in enumerate(tensors) if x.dtype.is_floating or x._id not in escapes.ids]
    for chosen in dict.fromkeys([tuple(free), *[(i,) for i in free]] if free else []):
        axes = tuple([0 if i in chosen else None for i in range(len(arrays))])
        given = [x if a is None else examples_of(x) for x, a in zip(arrays, axes, strict=True)]
        args = list(map(tf.constant, given))
        try:
            expected = in_a_loop(function, axes)(*args)
        except (tf.errors.InvalidArgumentError, ValueError):  # such examples are no valid inputs
            with pytest.raises((tf.errors.InvalidArgumentError, ValueError, BatchedValueError)):
                vmap(function, axes)(*args)
            continue
        try:
            assert_same(vmap(function, axes)(*args), expected)
        except BatchedValueError:
            assert name in REFUSED or not is_pure
            continue
        if row.has_gradient:
            for mapped in (
                lambda mapper, axes=axes: with_gradients(mapper(function, axes)),
                lambda mapper, axes=axes: mapper(with_gradients(function), axes),
            ):
                assert_same(mapped(vmap)(*args), mapped(in_a_loop)(*args))
        if not is_pure or name in REFUSED:  # the first may put a float into a variable
            continue
        outer = tuple([0 if i in free else None for i in range(len(arrays))])
        stacked = [x if a is None else repeated(x) for x, a in zip(args, outer, strict=True)]
        nested = [mapper(mapper(function, axes), outer)(*stacked) for mapper in (vmap, in_a_loop)]
        assert_same(*nested)


def test_the_ops_without_a_rule():
    def has_rule(op):
        return op in RULES or op.pointwise or op.composite or op.overrides_gradient

    left = {name for name, op in OPS.items() if not has_rule(op) and op.effect is Effect.NONE}
    # A batch never meets these: they belong to replays, or to a fused gradient.
    unseen = {"DotProductAttentionGrad", "RecurrentSequenceGrad"}
    unseen |= {"MarkLossesStale", "ShapeGuard", "ValueGuard"}
    assert left - unseen == WITHOUT_A_RULE
