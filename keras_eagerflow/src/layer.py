"""Lets eagerflow's modules and checkpoints look into a Keras layer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import eagerflow as tf
from eagerflow.variables.module import VariableHolder
from keras_eagerflow.src import private
from keras_eagerflow.src.amendments import amend


class BackendLayer(VariableHolder):
    def __init_subclass__(cls: private.Keras) -> None:
        super().__init_subclass__()
        amend(cls)

    def _held_variables(self: private.Keras) -> Iterable[tf.Variable]:
        return self.variables

    def _saved_children(self) -> Mapping[str, object]:
        """The names are part of the checkpoint's format."""
        plain = {
            name: value
            for name, value in vars(self).items()
            if type(value) is tf.Variable or isinstance(value, tf.Module | tf.random.Generator)
        }
        return {
            **private.own_state(self),
            "attributes": plain,
            "optimizer": vars(self).get("optimizer"),
        }
