"""What `keras.distribution` calls in a back end. It is left out, so each function says that."""

from __future__ import annotations

from typing import NoReturn

from keras_eagerflow.src.ops.conversion import decline


def _left_out(*args: object, **kwargs: object) -> NoReturn:
    decline("keras.distribution; tf.distributed trains on several processes")


list_devices = get_device_count = initialize = distribute_tensor = _left_out
