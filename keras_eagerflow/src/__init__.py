"""What Keras asks of a back end. It takes `layer` and `trainer` from their modules later."""

from keras_eagerflow.src import private

private.set_up()

from keras_eagerflow.src import ops, random, rnn  # noqa: E402
from keras_eagerflow.src.scopes import compute_output_spec, device_scope, name_scope  # noqa: E402
from keras_eagerflow.src.variable import Variable  # noqa: E402

SUPPORTS_SPARSE_TENSORS = SUPPORTS_RAGGED_TENSORS = False
SUPPORTS_COMPLEX_DTYPES = SUPPORTS_GRADIENT = True
IS_THREAD_SAFE = False  # it is, but callbacks on other threads would only compete for the GIL
distribution_lib = None  # Keras checks for that, and only `keras.distribution` needs more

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
