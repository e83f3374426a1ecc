"""The picture in docs/performance.md."""

import json
from pathlib import Path

from matplotlib.figure import Figure

PANELS = [
    ("interval_ratio", "Steps between commits ÷ sync_every", 1.15),
    ("busiest_upload", "Busiest upload, bytes a parameter a cycle", 2.0),
    ("busiest_requests", "Requests a round, busiest node", 15),
]


def draw(results: Path, images: Path) -> None:
    """The home-link runs, each measure against its target."""
    cases = json.loads((results / "schedule.json").read_text())["figures"]
    figure = Figure(figsize=(12, 2.8), layout="constrained")
    for axes, (key, title, target) in zip(figure.subplots(1, 3, sharey=True), PANELS, strict=True):
        bars = axes.barh(list(cases), [case[key] for case in cases.values()], color="#3b6ea5")
        axes.bar_label(bars, fmt="%.2f", padding=-32, color="white")
        axes.axvline(target, color="#b5443c", linestyle="--", label="target")
        axes.set_title(title, fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower right", frameon=False)
    figure.savefig(images / "schedule.png", dpi=100)
