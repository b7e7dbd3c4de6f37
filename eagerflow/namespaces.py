"""What a namespace does for its names: it loads them late, or says that they are missing."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType

from eagerflow.interrupts import imported

SEE_ALSO = "docs/compatibility.md in eagerflow's repository lists what it has and leaves out."
TO_ONNX = (
    "To run a model elsewhere, write it with tf.export.to_onnx(model, input_signature, path). To "
    "keep its weights, use tf.train.Checkpoint."
)
REAL_KERAS = "For all of Keras, run `python -m eagerflow --keras script.py`: see docs/keras.md."
_OF_KERAS = ("keras", "optimizers", "losses", "metrics", "initializers")
_INSTEAD = {"tf.saved_model": f"{TO_ONNX} {SEE_ALSO}"} | {
    f"tf.image.decode_{kind}": "Read the file with tf.keras.utils.load_img and img_to_array."
    for kind in ("image", "jpeg", "png")
}


def _let_pickle_find(function: FunctionType, module: ModuleType, name: str) -> None:
    """Renames a function that a factory made, so that pickle finds it by its module and name."""
    home = vars(sys.modules[function.__module__])
    if home.get(function.__qualname__) is not function:
        function.__module__, function.__qualname__ = module.__name__, name


def explain_missing_names(module_name: str, late: Mapping[str, str] | None = None) -> None:
    """Makes a public module, and those below it, say what to use in place of a missing name.

    `late` maps the names that load at their first use to "module:attribute" paths.
    """
    module, places = sys.modules[module_name], late or {}

    def find(name: str) -> object:
        if name not in places:
            missing = f"{module.__name__.replace('eagerflow', 'tf', 1)}.{name}"
            is_of_keras = missing.split(".")[1] in _OF_KERAS
            advice = _INSTEAD.get(missing, f"{REAL_KERAS} {SEE_ALSO}" if is_of_keras else SEE_ALSO)
            raise AttributeError(f"eagerflow has no {missing}. {advice}", name=name)
        source, _, path = places[name].partition(":")
        found = imported(f"eagerflow.{source}")
        value = operator.attrgetter(path)(found) if path else found
        setattr(module, name, value)
        return value

    vars(module)["__getattr__"] = find
    vars(module)["__dir__"] = lambda: sorted({*vars(module), *places})
    for name in module.__all__:
        member = vars(module).get(name)
        if isinstance(member, FunctionType):
            _let_pickle_find(member, module, name)
        elif isinstance(member, ModuleType):
            sys.modules.setdefault(f"{module.__name__}.{name}", member)  # an alias can be imported
            if "__getattr__" not in vars(member):
                explain_missing_names(member.__name__)
