"""Speed-up: the steps that one machine needs for a fleet's loss, over the fleet's steps."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchmarks.quality.plan import FLEETS, GPT, LENGTHS, SEEDS, SHORT, alone, methods
from benchmarks.quality.trial import Trial

COLOURS = {"data parallel": "#777777", "Auto": "#3b6ea5", "DiLoCo()": "#b5443c"}


def speedups(trials: Mapping[str, dict]) -> dict[str, dict[int, float]]:
    """By method and learners, on the short run. Empty until every trial that it needs is done.

    One machine's steps are interpolated between whole runs, each with a schedule of its own length.
    """

    def loss(trial: Trial) -> float:
        return float(np.mean([trials[trial.key(seed)]["losses"] for seed in SEEDS]))

    try:
        curve = [-loss(alone(steps)) for steps in LENGTHS]
        losses = {name: {n: loss(methods(SHORT, GPT, n)[name]) for n in FLEETS} for name in COLOURS}
    except KeyError:
        return {}

    def speedup(loss: float) -> float:
        steps = np.exp(np.interp(-loss, curve, np.log(LENGTHS), left=np.nan, right=np.nan))
        return round(float(steps) / SHORT, 2)

    return {name: {n: speedup(each) for n, each in row.items()} for name, row in losses.items()}


def draw(found: Mapping[str, Mapping[int, float]], path: Path) -> None:
    """The picture in the README."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, row in found.items():
        style = "--" if name == "data parallel" else "-"
        axes.plot(list(row), list(row.values()), style, marker="o", color=COLOURS[name], label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(FLEETS, map(str, FLEETS))
    axes.set(xlabel="learners", ylabel="speed-up over one machine", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#eeeeee")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
