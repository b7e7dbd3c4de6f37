"""A process has one Keras back end, so these tests run apart from the others: `make test-keras`."""

import os
import sys

os.environ.update(KERAS_BACKEND="eagerflow", KERAS_ALLOW_UNOFFICIAL_BACKEND="1")


class OtherFrameworksAreMissing:
    def find_spec(self, name, path=None, target=None):
        if name in ("tensorflow", "jax", "torch"):
            raise ModuleNotFoundError(name, name=name)


sys.meta_path.insert(0, OtherFrameworksAreMissing())
