"""The names that Keras looks up in a back end. It imports `layer` and `trainer` itself, later."""

from keras_eagerflow.src import private

private.set_up()

from keras_eagerflow.src import distribution as distribution_lib  # noqa: E402
from keras_eagerflow.src import ops, random, rnn  # noqa: E402
from keras_eagerflow.src.scopes import device_scope, name_scope  # noqa: E402
from keras_eagerflow.src.shape_inference import compute_output_spec  # noqa: E402
from keras_eagerflow.src.variable import Variable  # noqa: E402

SUPPORTS_SPARSE_TENSORS = SUPPORTS_RAGGED_TENSORS = False
SUPPORTS_COMPLEX_DTYPES = SUPPORTS_GRADIENT = True
# eagerflow is thread-safe. But with True, Keras runs callbacks on other threads, where they would
# only compete for the GIL.
IS_THREAD_SAFE = False

__all__ = [
    "IS_THREAD_SAFE",
    "SUPPORTS_COMPLEX_DTYPES",
    "SUPPORTS_GRADIENT",
    "SUPPORTS_RAGGED_TENSORS",
    "SUPPORTS_SPARSE_TENSORS",
    "Variable",
    "compute_output_spec",
    "device_scope",
    "distribution_lib",
    "name_scope",
    "ops",
    "random",
    "rnn",
]
