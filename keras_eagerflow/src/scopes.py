"""Keras's scopes for names and for devices."""

from __future__ import annotations

from contextlib import AbstractContextManager

import eagerflow as tf
from keras_eagerflow.src import private


class name_scope(private.name_scope):
    """See `keras.name_scope`."""


def device_scope(device_name: str) -> AbstractContextManager[None]:
    """For a name such as "cpu:0"."""
    return tf.device(device_name if device_name.startswith("/") else f"/{device_name}")
