"""Redraws the pictures of the index: `python tutorials/render.py`. It needs Graphviz."""

import runpy
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
from PIL import Image

HERE = Path(__file__).parent
# For each picture, a tutorial and its name for a tape (to SVG) or a figure (to PNG).
PICTURES = {
    "tape.svg": ("02_inside_the_tape.py", "tape"),
    "cut.svg": ("05_debugging_none_and_nan.py", "cut_tape"),
    "spring.png": ("03_higher_order_and_forward_mode.py", "figure"),
    "optimizers.png": ("06_optimizers.py", "figure"),
}


def render(path: Path, tutorial: str, name: str) -> None:
    with mock.patch.object(plt, "show"):
        subject = runpy.run_path(str(HERE / tutorial))[name]
    if path.suffix == ".svg":
        path.write_text(subject.to_svg(), encoding="utf-8")
    else:
        subject.savefig(path, dpi=90)
        with Image.open(path) as image:  # a palette makes the file much smaller
            small = image.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
        small.save(path, optimize=True)


if __name__ == "__main__":
    plt.switch_backend("Agg")
    (HERE / "pictures").mkdir(exist_ok=True)
    for picture, source in PICTURES.items():
        render(HERE / "pictures" / picture, *source)
