"""Installs the package into a clean environment, and runs the examples of the README and of Keras.

python tests/wheel.py          from a wheel; then runs the docs' shell blocks too
python tests/wheel.py --git    from this repository's URL, at its last commit
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE, KERAS_EXAMPLE = [
    re.search(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)[1]
    for page in ("README.md", "docs/keras.md")
]
CHECKS = """
import pathlib
assert abs(w.numpy().ravel() - [1, -2, 0.5]).max() < 0.02
assert "site-packages" in tf.__file__ and pathlib.Path(tf.__file__).with_name("py.typed").exists()
assert all(hasattr(tf, name) for name in tf.__all__)
model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(1)])
model.save_weights("weights")
model.load_weights("weights")
"""

TRAIN = """
import eagerflow as tf
tf.distributed.init()
assert tf.distributed.allreduce(2.0) == 2.0
"""


def run_shell_blocks(folder):
    """In a copy of the project, whose `.venv` is the clean environment."""
    clone, scripts = Path(folder, "clone"), Path(folder, "venv", "bin")
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    (clone / ".venv").symlink_to(scripts.parent)
    (clone / "train.py").write_text(TRAIN)
    environment = {**os.environ, "PATH": f"{scripts}:{os.environ['PATH']}", "MPLBACKEND": "Agg"}
    for page in [*ROOT.glob("docs/*.md"), ROOT / "tutorials" / "README.md", ROOT / "README.md"]:
        for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.S | re.M):
            commands = block.replace("make test\n", "")  # CI runs that itself
            subprocess.run(["bash", "-exc", commands], cwd=clone, env=environment, check=True)


with tempfile.TemporaryDirectory() as folder:
    venv.create(Path(folder, "venv"), with_pip=True)

    def python(*arguments):
        subprocess.run([Path(folder, "venv", "bin", "python"), *arguments], cwd=folder, check=True)

    source = f"git+{ROOT.as_uri()}"
    if "--git" not in sys.argv:
        python("-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        (source,) = Path(folder).glob("*.whl")
    python("-m", "pip", "install", "--quiet", source)
    python("-c", EXAMPLE + CHECKS)
    python(
        "-m",
        "pip",
        "install",
        "--quiet",
        f"eagerflow[keras] @ {source}" if "--git" in sys.argv else f"{source}[keras]",
    )
    Path(folder, "fit.py").write_text(KERAS_EXAMPLE)
    python("-m", "eagerflow", "--keras", "fit.py")
    if "--git" not in sys.argv:
        run_shell_blocks(folder)
print(f"The README's example runs from {Path(source).name} on Python {sys.version.split()[0]}.")
