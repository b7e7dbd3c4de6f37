"""`keras.ops.nn`. Keras looks each function up by its name here."""

from keras_eagerflow.src.ops.nn.activations import *  # noqa: F403
from keras_eagerflow.src.ops.nn.ctc import *  # noqa: F403
from keras_eagerflow.src.ops.nn.layers import *  # noqa: F403
from keras_eagerflow.src.ops.nn.losses import *  # noqa: F403
from keras_eagerflow.src.ops.nn.windows import *  # noqa: F403
