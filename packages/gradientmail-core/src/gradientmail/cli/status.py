"""``gradientmail status``, ``watch`` and ``report``."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from gradientmail import inspection
from gradientmail.cli import dashboards, terminal
from gradientmail.cli.terminal import AsJson, Url, plain
from gradientmail.display import counted, duration, size
from gradientmail.inspection import LearnerStatus, Status, tables

_STYLES = {
    "training": "green",
    "serving": "green",
    "idle": "yellow",
    "silent": "red",
    "evicted": "red",
}


def status(url: Url, as_json: AsJson = False) -> None:
    """Show a run's progress, who contributes to it, and what is wrong."""
    found = inspection.status(url)
    if as_json:
        terminal.say_json(found)
    else:
        terminal.console().print(_view(found))


def watch(
    url: Url,
    interval: Annotated[float, typer.Option(help="Seconds between two looks.")] = 2.0,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after so many looks.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON a look.")] = False,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write the metrics for TensorBoard.")
    ] = None,
    wandb: Annotated[
        str | None, typer.Option(metavar="PROJECT", help="Also log them to Weights & Biases.")
    ] = None,
) -> None:
    """Keep a run's status on the screen, until Ctrl-C."""
    screen = terminal.console()
    seen = itertools.islice(inspection.watch(url, interval=interval), count)
    with (
        contextlib.suppress(KeyboardInterrupt),
        dashboards.recording(seen, url, tensorboard, wandb) as looks,
    ):
        if screen.is_terminal and not as_json:
            with Live(console=screen, auto_refresh=False) as live:
                for found in looks:
                    live.update(_view(found), refresh=True)
            return
        for found in looks:
            if as_json:
                terminal.say_json(found, indent=None)
            else:
                screen.print(_view(found), "")


def report(
    url: Url,
    out: Annotated[Path, typer.Argument(metavar="OUT.html", help="The page to write.")],
    every_round: Annotated[
        bool, typer.Option("--every-round", help="Read every record of a long run, not a sample.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained page with a run's loss, participation, norms and traffic."""
    with terminal.progress() as bar:
        page = inspection.report(url, out, every_round=every_round, on_progress=bar)
    if as_json:
        terminal.say_json(page)
    else:
        drawn = f"{page.records:,} of {counted(page.rounds, 'record')}"
        terminal.say(f"Wrote {page.path} ({size(page.size)}), from {drawn}.")


def _view(found: Status) -> Group:
    return Group(*_parts(found))


def _parts(found: Status) -> Iterator[RenderableType]:
    quiet = "" if found.quiet is None else f", last commit {duration(found.quiet)} ago"
    state = plain(found.state, _STYLES.get(found.state, ""))
    yield Text.assemble(plain(found.url, "bold"), "  ", state, quiet)
    yield plain(tables.summary(found), "dim")
    yield from map(plain, tables.steering(found))
    figures = tables.figures(found)
    yield ""
    yield terminal.table(list(figures), [[plain(one, "bold") for one in figures.values()]], 99)
    # Above the learners, who may be more than the screen holds.
    if found.warnings:
        yield ""
        yield from (plain(f"! {warning}", "yellow") for warning in found.warnings)
    if found.metrics:
        yield ""
        yield terminal.table(tables.METRIC_COLUMNS, map(tables.metric_cells, found.metrics))
    if found.learners:
        yield ""
        yield terminal.table(tables.COLUMNS, map(_row, found.learners), left=3)
        note = f"Shares cover the last {counted(found.window, 'round')}; ~ marks an estimate."
        if any(learner.judged_by == "wall clocks" for learner in found.learners):
            note += " Who is live is judged by wall clocks."
        yield plain(note, "dim")


def _row(learner: LearnerStatus) -> list[Text]:
    row = [plain(cell, "" if learner.judged_by else "dim") for cell in tables.cells(learner)]
    row[tables.COLUMNS.index("state")].stylize(_STYLES.get(learner.state, ""))
    return row
