"""`keras.ops.numpy`. Keras looks each function up by its name here."""

from keras_eagerflow.src.ops.numpy.creation import *  # noqa: F403
from keras_eagerflow.src.ops.numpy.elementwise import *  # noqa: F403
from keras_eagerflow.src.ops.numpy.indexing import *  # noqa: F403
from keras_eagerflow.src.ops.numpy.products import *  # noqa: F403
from keras_eagerflow.src.ops.numpy.reductions import *  # noqa: F403
from keras_eagerflow.src.ops.numpy.shapes import *  # noqa: F403
