"""Draws the README's plot from the first table of performance.md: `python docs/plot_ratios.py`."""

from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).with_name("performance.md")


def column(table_start: str, name: str) -> dict[str, float]:
    lines = (table_start + PAGE.read_text().partition(table_start)[2]).split("\n\n")[0].splitlines()
    header, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {row[0]: float(row[header.index(name)]) for row in rows}


eager = column("| workload | eagerflow", "÷ PyTorch")
gains = column("| with `function`", "÷ eager")
plt.rcParams["svg.hashsalt"] = "ratios"
figure, panel = plt.subplots(figsize=(7, 4), layout="constrained")
for shift, label, values in [
    (-0.2, "eager", list(eager.values())),
    (0.2, "with function", [eager[name] * gains[name] for name in eager]),
]:
    panel.barh([row + shift for row in range(len(eager))], values, 0.38, label=label)
panel.axvline(1, color="black", linewidth=1)
panel.set_yticks(range(len(eager)), list(eager))
panel.set(xlabel="time of a step, where eager PyTorch is 1", ylim=(len(eager) - 0.4, -0.6))
panel.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper center", ncols=2, frameon=False)
figure.savefig(PAGE.with_name("ratios.svg"), metadata={"Date": None})
