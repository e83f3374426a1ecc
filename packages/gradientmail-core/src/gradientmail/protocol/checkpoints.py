"""Checkpoints: rounds whose model a sweep leaves within reach."""

from dataclasses import dataclass

from gradientmail.protocol import keys
from gradientmail.protocol.run import Run


@dataclass(frozen=True, order=True)
class Checkpoint:
    """The model after ``round``. It has a ``name`` if it was pinned, and none if it is periodic."""

    round: int
    name: str = ""


async def checkpoints(run: Run, head: int) -> list[Checkpoint]:
    """The checkpoints up to ``head``, oldest first."""
    entries = await run.mailbox.list(keys.PINS)
    found = [Checkpoint(*pin) for entry in entries if (pin := keys.parse_pin(entry.key))]
    if every := run.manifest.retention.checkpoint_every:
        stride = every * run.fragments
        found += map(Checkpoint, range(stride - 1, head + 1, stride))
    return sorted(found)
