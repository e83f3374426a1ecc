"""From each trial's losses to differences with intervals, and to Markdown."""

from collections.abc import Mapping

import numpy as np

from benchmarks.quality.plan import Table
from gradientmail.comparison import Scores, compare


def summarize(table: Table, trials: Mapping[str, dict]) -> list[dict]:
    """The rows, from the seeds that all have finished. Intervals resample files, not seeds."""
    seeds = [s for s in table.seeds if all(t.key(s) in trials for t in table.rows.values())]
    rows, first = [], None
    for name, trial in table.rows.items() if seeds else ():
        results = [trials[trial.key(seed)] for seed in seeds]
        losses = np.array([result["losses"] for result in results])
        row = {"name": name, "loss": float(f"{losses.mean():.5g}")}
        if first is None:
            first = losses
        else:
            found = compare(Scores.of(first.mean(0)), Scores.of(losses.mean(0))).overall
            percent = 100 / found.mean_a
            row["percent"] = round(found.difference * percent, 2)
            row["interval"] = [round(end * percent, 2) for end in found.interval]
            row["by_seed"] = (100 * (losses.mean(1) / first.mean(1) - 1)).round(2).tolist()
        rows.append(row)
    return rows


def markdown(table: Table, rows: list[dict]) -> str:
    """One table, in full."""
    lines = [f"| {table.title} | Loss | Against the first row | 95% interval | By seed |"]
    lines.append("|---|---|---|---|---|")
    for row in rows:
        cells = [row["name"], f"{row['loss']:.5g}", "", "", ""]
        if "percent" in row:
            cells[2:] = [
                f"{row['percent']:+.2f}%",
                "{:+.2f} to {:+.2f}".format(*row["interval"]),
                ", ".join(f"{percent:+.2f}" for percent in row["by_seed"]),
            ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
