import subprocess
import sys

import einops
import numpy as np
import pytest

import eagerflow as tf

X = np.random.default_rng(0).normal(size=(2, 6, 4))
CALLS = {
    "rearrange": lambda x: einops.rearrange(x, "b (h w) c -> c h (w b) 1", h=2),
    "a list": lambda x: einops.rearrange([x, x * 2], "n b t c -> (b n) c t"),
    "repeat": lambda x: einops.repeat(x, "b ... -> (b 2) ... k", k=3),
    "einsum": lambda x: einops.einsum(x, x, "b time c, b key c -> b time key"),
    "pack": lambda x: einops.pack([x, x[:, 0]], "b * c")[0],
    "unpack": lambda x: einops.unpack(x, [[2, 2], [-1]], "b * c")[0],
    **{
        kind: lambda x, kind=kind: einops.reduce(x, "b (t 2) c -> t b", kind)
        for kind in ("sum", "mean", "max", "min", "prod")
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name):
    for make in (tf.constant, tf.Variable):
        result = CALLS[name](make(X))
        assert isinstance(result, tf.Tensor)
        np.testing.assert_allclose(result, CALLS[name](X))
    assert tf.test.check_gradients(CALLS[name], (X,))


def test_parse_shape_and_asnumpy():
    np.testing.assert_array_equal(einops.asnumpy(tf.constant(X)), X, strict=True)
    assert einops.parse_shape(tf.constant(X), "b _ c") == {"b": 2, "c": 4}


@pytest.mark.parametrize(
    "imports",
    [
        "import einops, eagerflow as tf",
        "import eagerflow as tf; assert 'einops' not in sys.modules; import einops",
    ],
)
def test_either_may_be_imported_first(imports):
    use = "gc.collect(); print(einops.rearrange(tf.ones([2, 3]), 'a b -> b a').shape)"
    command = [sys.executable, "-c", f"import gc, sys; {imports}; {use}"]
    assert subprocess.check_output(command, text=True) == "(3, 2)\n"
