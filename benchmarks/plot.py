"""Draw the ratios of the performance page's table against llama.cpp. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

_DOCS = Path(__file__).parent.parent / "docs"


def rows() -> list[tuple[str, str, str, float]]:
    """The model, the weights, the workload and the ratio. An empty cell repeats the one above."""
    section = (_DOCS / "performance.md").read_text().split("## Against llama.cpp")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("| Model"))
    found, above = [], ["", ""]
    for line in table.splitlines()[2:]:
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        above = [cell or before for cell, before in zip(cells, above, strict=False)]
        found.append((above[0], above[1], cells[2], float(cells[5])))
    return found


def main() -> None:
    table = rows()
    models, weights = (list(dict.fromkeys(row[column] for row in table)) for column in (0, 1))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cairn"})
    figure, panels = plt.subplots(1, len(models), figsize=(9, 4.2), sharex=True, sharey=True)
    workloads = list(dict.fromkeys(row[2] for row in table))
    for panel, model in zip(panels, models, strict=True):
        for number, kind in enumerate(weights):
            own = [row for row in table if row[:2] == (model, kind)]
            places = [workloads.index(row[2]) + 0.28 * (number - 1) for row in own]
            bars = panel.barh(places, [row[3] for row in own], 0.28, label=kind)
            panel.bar_label(bars, fmt="%.2f", padding=2)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=model, xlabel="Times llama.cpp's speed")
        panel.margins(x=0.15)
    panels[0].set_yticks(range(len(workloads)), workloads)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="upper center", ncols=len(weights))
    figure.tight_layout(rect=(0, 0, 1, 0.93))
    figure.savefig(_DOCS / "llama.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
