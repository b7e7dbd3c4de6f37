import os
from pathlib import Path

import hypothesis

# Tests keep their kernels out of the user's own cache.
os.environ.setdefault("EAGERFLOW_CACHE_DIR", str(Path(__file__).parents[1] / ".kernel_cache"))

hypothesis.settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None)
hypothesis.settings.load_profile("quick")
