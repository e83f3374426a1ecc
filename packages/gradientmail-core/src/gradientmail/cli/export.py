"""``gradientmail export`` and ``verify``."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from gradientmail import inspection
from gradientmail.cli import terminal
from gradientmail.cli.terminal import AsJson, Round, Url
from gradientmail.display import counted, size
from gradientmail.errors import ConfigurationError, GradientMailError
from gradientmail.inspection import Audit, Receipt


def export(
    url: Url,
    out: Annotated[Path, typer.Argument(metavar="OUT.safetensors", help="The file to write.")],
    round: Round = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's model to a safetensors file, with a receipt."""
    with terminal.progress() as bar:
        done = inspection.export(url, out, round=terminal.chosen(round), on_progress=bar)
    if as_json:
        return terminal.say_json(done)
    terminal.say(f"Wrote {counted(done.tensors, 'tensor')} to {done.path} ({size(done.size)}).")
    if done.frozen:
        terminal.say(
            f"It lacks the {counted(done.frozen, 'frozen tensor')}, which a run never stores. Load"
            " it over the base model, with strict=False."
        )
    return terminal.say(*_receipt(done.receipt))


def verify(
    what: Annotated[
        str, typer.Argument(metavar="URL|FILE", help="A run's mailbox, or an exported file.")
    ],
    against: Annotated[
        str | None, typer.Option(metavar="URL", help="The run that a file should come from.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Audit a run from its store, or check an exported file against its receipt."""
    is_file = _is_file(what)
    if against is not None and not is_file:
        raise ConfigurationError(f"--against checks an exported file, and {what} is not a file.")
    with terminal.progress() as bar:
        if is_file:
            audit = inspection.verify_file(what, against=against, on_progress=bar)
        else:
            audit = inspection.verify(what, on_progress=bar)
    if as_json:
        terminal.say_json({"ok": audit.ok, **msgspec.to_builtins(audit)})
    else:
        terminal.say(*map(str, audit.problems), *audit.notes, *_findings(audit, is_file))
    if not audit.ok:
        found = counted(len(audit.problems), "problem")
        raise GradientMailError(f"Verification found {found}, first that {audit.problems[0]}.")


def _is_file(what: str) -> bool:
    try:
        path = Path(what).expanduser()
        return "://" not in what and (
            path.is_file() or (path.suffix == ".safetensors" and not path.is_dir())
        )
    except (OSError, RuntimeError):
        return False


def _findings(audit: Audit, is_file: bool) -> Iterator[str]:
    if audit.ok and is_file:
        yield f"Verified {counted(audit.objects, 'tensor')} ({size(audit.size)})."
    elif audit.ok:
        yield (
            f"Verified {counted(audit.objects, 'object')} ({size(audit.size)}) and a chain of"
            f" {counted(audit.records, 'record')}."
        )
    if audit.receipt:
        yield from _receipt(audit.receipt)
    if audit.ok and not is_file:
        swept = "; the others have been swept" if audit.replayed < audit.updates else ""
        yield f"  replayed  {audit.replayed:,} of {counted(audit.updates, 'update')}{swept}"


def _receipt(receipt: Receipt) -> Iterator[str]:
    for label, value in vars(receipt).items():
        yield f"  {label:<10}{value}"
