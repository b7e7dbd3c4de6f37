"""Runs a TensorFlow script on eagerflow: python -m eagerflow [--keras] script.py [arguments]

With --keras, `keras` and `tf.keras` are the real Keras 3, with eagerflow as its back end.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import runpy
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

import eagerflow
from eagerflow.namespaces import REAL_KERAS, SEE_ALSO


class _Redirect(MetaPathFinder, Loader):
    """Resolves the names of some packages, and all below them, to other modules."""

    def __init__(self, **packages: ModuleType) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, *rest = name.split(".")
        if top not in self._packages:
            return None
        try:
            module = functools.reduce(getattr, rest, self._packages[top])
        except AttributeError as error:
            raise ModuleNotFoundError(f"No module named {name!r}: {error}", name=name) from None
        if not isinstance(module, ModuleType):
            return None
        return ModuleSpec(name, self, loader_state=module, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever `sys.modules` holds after this call, with its attributes
        # intact.
        assert module.__spec__ is not None
        sys.modules[module.__name__] = module.__spec__.loader_state


def _redirect(uses_real_keras: bool) -> _Redirect:
    if not uses_real_keras:
        vars(eagerflow.keras)["__version__"] = "3.16" + eagerflow.__version__.removeprefix("2.22")
        return _Redirect(tensorflow=eagerflow, keras=eagerflow.keras)
    if importlib.util.find_spec("keras") is None:
        sys.exit('eagerflow: --keras needs Keras. In eagerflow\'s folder: pip install ".[keras]"')
    return _Redirect(
        tensorflow=importlib.import_module("keras_eagerflow.as_tensorflow").Tensorflow()
    )


def main() -> None:
    if uses_real_keras := sys.argv[1:2] == ["--keras"]:
        sys.argv.pop(1)
    if len(sys.argv) < 2:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    if sys.argv[1] in ("-h", "--help"):
        print(__doc__)
        sys.exit(0)
    sys.argv.pop(0)
    if not os.path.exists(script := sys.argv[0]):
        sys.exit(f"eagerflow: there is no script {script!r}.")
    eagerflow.__version__ = f"2.22.0+eagerflow.{eagerflow.__version__}"  # scripts check for 2
    sys.meta_path.insert(0, _redirect(uses_real_keras))
    sys.path[0] = os.path.dirname(os.path.realpath(script))  # as `python script.py` has it
    try:
        runpy.run_path(script, run_name="__main__")
    except ImportError as error:
        is_ours = (error.name or "").startswith(("eagerflow", "tensorflow"))
        if is_ours and SEE_ALSO not in str(error):
            error.add_note(SEE_ALSO)
        if (error.name or "").startswith("eagerflow.keras") and REAL_KERAS not in str(error):
            error.add_note(REAL_KERAS)
        raise


if __name__ == "__main__":
    main()
