"""Runs a TensorFlow script on eagerflow: python -m eagerflow script.py [arguments]"""

from __future__ import annotations

import functools
import os
import runpy
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

import eagerflow
from eagerflow.namespaces import SEE_ALSO


class _Redirect(MetaPathFinder, Loader):
    """Resolves `tensorflow`, `keras` and all below them to eagerflow's own modules."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, *rest = name.split(".")
        if top not in ("tensorflow", "keras"):
            return None
        try:
            module = functools.reduce(
                getattr, rest, eagerflow.keras if top == "keras" else eagerflow
            )
        except AttributeError as error:
            raise ModuleNotFoundError(f"No module named {name!r}: {error}", name=name) from None
        if not isinstance(module, ModuleType):
            return None
        return ModuleSpec(name, self, loader_state=module, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        # Python takes whatever is in this place afterwards, and leaves its attributes alone.
        assert module.__spec__ is not None
        sys.modules[module.__name__] = module.__spec__.loader_state


def main() -> None:
    if len(sys.argv) < 2:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    if sys.argv[1] in ("-h", "--help"):
        print(__doc__)
        sys.exit(0)
    sys.argv.pop(0)
    if not os.path.exists(script := sys.argv[0]):
        sys.exit(f"eagerflow: there is no script {script!r}.")
    sys.meta_path.insert(0, _Redirect())
    eagerflow.__version__ = f"2.22.0+eagerflow.{eagerflow.__version__}"  # scripts check for 2
    vars(eagerflow.keras)["__version__"] = "3.16" + eagerflow.__version__.removeprefix("2.22")
    sys.path[0] = os.path.dirname(os.path.realpath(script))  # as `python script.py` has it
    try:
        runpy.run_path(script, run_name="__main__")
    except ImportError as error:
        is_ours = (error.name or "").startswith(("eagerflow", "tensorflow"))
        if is_ours and SEE_ALSO not in str(error):
            error.add_note(SEE_ALSO)
        raise


if __name__ == "__main__":
    main()
