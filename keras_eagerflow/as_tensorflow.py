"""What `python -m eagerflow --keras` imports as `tensorflow`: eagerflow, with the real Keras."""

from __future__ import annotations

import importlib
import os
from types import ModuleType

import eagerflow

_FROM_KERAS = ("optimizers", "losses", "metrics", "initializers")
# Keras passes these classes of TensorFlow to `isinstance`, so each gets a class without instances.
_LOOKED_FOR = ("TypeSpec", "RaggedTensor", "RaggedTensorSpec", "SparseTensorSpec")


def _absent(name: str) -> type:
    def refuse(*args: object, **kwargs: object) -> None:
        raise eagerflow.errors.UnimplementedError(f"eagerflow has no tf.{name}.")

    return type(name, (), {"__new__": refuse})


class Tensorflow(ModuleType):
    """A module apart from `eagerflow`, so that `eagerflow.keras` still means its own layers."""

    def __init__(self) -> None:
        super().__init__("tensorflow", eagerflow.__doc__)
        os.environ.update(KERAS_BACKEND="eagerflow", KERAS_ALLOW_UNOFFICIAL_BACKEND="1")
        self.__path__: list[str] = []
        vars(self).update({name: _absent(name) for name in _LOOKED_FOR})

    def __getattr__(self, name: str) -> object:
        if name == "keras":
            importlib.import_module("keras")  # first, since it is Keras that loads its back end
            value = importlib.import_module("keras_eagerflow.src.private").tf_keras()
        else:
            value = getattr(self.keras if name in _FROM_KERAS else eagerflow, name)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return sorted({*dir(eagerflow), *vars(self)})
