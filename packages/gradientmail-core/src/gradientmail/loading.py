"""Reading a run's model without joining."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradientmail.adapters import adapt
from gradientmail.clock import MonotonicClock
from gradientmail.learner.background import run_blocking
from gradientmail.mailbox import Location, open_mailbox
from gradientmail.protocol.concurrency import each
from gradientmail.protocol.history import History
from gradientmail.protocol.patience import PatientMailbox
from gradientmail.protocol.replica import Replica
from gradientmail.protocol.run import Run
from gradientmail.runtime.corrections import anchor_of
from gradientmail.runtime.model import Model
from gradientmail.settings import Options


def load(model: object, mailbox: Location) -> None:
    """Copy a run's newest commit into ``model``. It only reads, and on an error changes nothing.

    Args:
        model: Anything that ``Session`` takes. Its frozen tensors must be the run's.
        mailbox: A URL, a folder or a ``Mailbox``.
    """
    target = Model(adapt(model))
    run = run_blocking(open_run(mailbox))
    target.check(run.manifest, run.mailbox.url, training=False)
    for name, values in _tensors(run_blocking(_newest(run))):
        target.assign({name: values})


async def open_run(location: Location) -> Run:
    """The run at a location, for a reader that does not join."""
    mailbox = PatientMailbox(open_mailbox(location), MonotonicClock(), Options.connect_timeout)
    return await Run.open(mailbox)


async def _newest(run: Run) -> list[Replica]:
    history, head = History(run), await run.head()

    async def newest(fragment: int) -> Replica:
        return anchor_of(await history.newest(fragment, head))

    return await each(newest, range(run.fragments), 2)


def _tensors(replicas: Sequence[Replica]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Every stored tensor, with those that span fragments put together again."""
    stretches: dict[str, list[tuple[tuple[int, ...], NDArray[Any]]]] = {}
    for replica in replicas:
        yield from replica.buffers.items()
        for piece in replica.layout.pieces:
            values = replica.weights[piece.span].reshape(piece.shape)
            stretches.setdefault(piece.region.name, []).append((piece.region.rows or (), values))
    for name, found in stretches.items():
        ordered = [values for _, values in sorted(found, key=lambda stretch: stretch[0])]
        yield name, ordered[0] if len(ordered) == 1 else np.concatenate(ordered)
