"""Draws the README's chart from the tables of performance.md: `python docs/plot_ratios.py`."""

from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).with_name("performance.md")
TICKS = [0.1, 0.2, 0.5, 1, 2, 5]


def first_table(section: str) -> list[dict[str, str]]:
    """Its rows, each with its cells by their column. The first column is called "name"."""
    paragraphs = PAGE.read_text("utf-8").partition(f"## {section}\n")[2].split("\n\n")
    lines = next(each for each in paragraphs if each.startswith("|")).splitlines()
    header, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [dict(zip(["name", *header[1:]], row, strict=True)) for row in rows]


models = first_table("Models")
rows = models + first_table("Smaller steps")
plt.rcParams["svg.hashsalt"] = "ratios"
figure, panel = plt.subplots(figsize=(7, 5.5), layout="constrained")
for column, label, marker in [
    ("÷ PyTorch", "eager ÷ eager PyTorch", "o"),
    ("÷ fastest peer", "with function ÷ the fastest peer", "D"),
]:
    panel.scatter(
        [float(row[column]) for row in rows], range(len(rows)), 30, marker=marker, label=label
    )
panel.axvline(1, color="black", linewidth=1)
panel.axhline(len(models) - 0.5, color="grey", linewidth=0.5)
panel.set(xscale="log", xlabel="ratio of times on 2 cores of an AMD EPYC; left of 1 is faster")
panel.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
panel.set_yticks(range(len(rows)), [row["name"] for row in rows])
panel.invert_yaxis()
panel.grid(axis="y", color="0.9")
panel.set_axisbelow(True)
panel.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper center", ncols=2, frameon=False)
figure.savefig(PAGE.with_name("ratios.svg"), metadata={"Date": None})
