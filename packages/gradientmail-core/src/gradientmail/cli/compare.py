"""``gradientmail compare``."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from gradientmail import comparison
from gradientmail.cli import terminal
from gradientmail.comparison import Comparison, Difference
from gradientmail.display import as_text


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The first model's scores.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The second's, on the same examples.")],
    seed: Annotated[int, typer.Option(help="Seeds the resampling.")] = 0,
    resamples: Annotated[int, typer.Option(help="How often clusters are redrawn.")] = 10_000,
    decimal: Annotated[
        str | None, typer.Option(help="The decimal mark, . or , where a file leaves it open.")
    ] = None,
    as_json: terminal.AsJson = False,
) -> None:
    """Give the mean difference between two models' scores, with a 95% interval.

    Each file is CSV or JSON Lines, with id, score, and optionally cluster and group.
    """
    result = comparison.compare(a, b, seed=seed, resamples=resamples, decimal=decimal)
    if as_json:
        typer.echo(result.to_json())
    else:
        terminal.say(*_lines(result))


def _lines(result: Comparison) -> Iterator[str]:
    for letter, source in ("A", result.a), ("B", result.b):
        yield f"{letter}  {source.name}  sha256 {source.sha256}"
    yield ""
    rows = [["", "examples", "clusters", "A", "B", "B - A", f"{result.confidence:.0%} interval"]]
    rows.append(_row("overall", result.overall))
    rows += [_row(f"  {as_text(name)}", found) for name, found in result.groups.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures, interval in rows:
        aligned = map(str.rjust, figures, widths[1:])
        yield "  ".join([name.ljust(widths[0]), *aligned, interval])
    yield ""
    if result.overall.interval is not None:
        low, high = result.overall.interval
        if low <= 0 <= high:
            yield "The interval includes zero: these examples do not show which scores higher."
        else:
            yield f"B scores {'higher' if low > 0 else 'lower'} than A: the interval excludes zero."
    if not result.clustered:
        yield "There is no cluster column, so the examples are taken to be independent."
    yield f"Paired cluster bootstrap, {result.resamples:,} resamples, seed {result.seed}."


def _row(name: str, found: Difference) -> list[str]:
    if found.interval is None:
        interval = f"none ({found.no_interval})"
    else:
        interval = "{:+.4g} to {:+.4g}".format(*found.interval)
    means = f"{found.mean_a:.6g}", f"{found.mean_b:.6g}", f"{found.difference:+.4g}"
    return [name, f"{found.examples:,}", f"{found.clusters:,}", *means, interval]
