import subprocess
import sys

import pytest


def run(tmp_path, source, *arguments):
    (tmp_path / "helper.py").write_text("import tensorflow\n")
    (script := tmp_path / "script.py").write_text(source)
    command = [sys.executable, "-m", "eagerflow", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_imports_resolve_to_eagerflow(tmp_path):
    done = run(
        tmp_path,
        """
import sys, eagerflow, helper, keras
import tensorflow.keras.backend as K
from tensorflow.keras import layers, Model
from tensorflow.keras.datasets import mnist
from tensorflow.keras.optimizers.schedules import CosineDecay
from tensorflow.data import Dataset
from keras.layers import Dense
assert helper.tensorflow is eagerflow and keras is eagerflow.keras and Dense is layers.Dense
assert K.__name__ == "eagerflow.keras.backend" and __name__ == "__main__"
assert keras.__version__.startswith("3.") and eagerflow.__version__.startswith("2.")
print(sys.argv[1:])
sys.exit(3)
""",
        "--help",
        "x y",
    )
    assert (done.returncode, done.stdout) == (3, "['--help', 'x y']\n"), done.stderr


@pytest.mark.parametrize(
    "source",
    [
        "import tensorflow as tf; tf.saved_model",
        "import tensorflow.saved_model",
        "from tensorflow.keras.losses import saved_model",
    ],
)
def test_a_missing_name_points_to_the_compatibility_page(tmp_path, source):
    done = run(tmp_path, source)
    assert done.returncode == 1
    assert "saved_model" in done.stderr and "docs/compatibility.md" in done.stderr
