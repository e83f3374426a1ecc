"""Reading a run's model without joining."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradientmail.adapters import adapt
from gradientmail.clock import MonotonicClock
from gradientmail.learner import tenancy
from gradientmail.learner.background import run_blocking
from gradientmail.mailbox import Location, open_mailbox
from gradientmail.protocol import blueprints
from gradientmail.protocol.checkpoints import replica_at, resolve
from gradientmail.protocol.concurrency import each
from gradientmail.protocol.history import History
from gradientmail.protocol.layout import Layout
from gradientmail.protocol.manifest import Manifest
from gradientmail.protocol.patience import PatientMailbox
from gradientmail.protocol.replica import Replica
from gradientmail.protocol.run import Run
from gradientmail.runtime.train.corrections import anchor_of
from gradientmail.runtime.train.model import Model
from gradientmail.serialization import Floats
from gradientmail.settings import Options


def load(model: object, mailbox: Location, *, round: int | str | None = None) -> None:
    """Copy a run's commit into ``model``. It only reads, and on an error changes nothing.

    A session that still has the model is ended, as it would publish the change as work. One
    inside ``committed()`` goes on, since that block restores the model.

    Args:
        model: Anything that ``Session`` takes. Its frozen tensors and its LoRA scaling must be the
            run's.
        mailbox: A URL, a folder or a ``Mailbox``.
        round: A round's number or a checkpoint's name. The default is the newest round, and -1
            is the model that the run began with.
    """
    target = Model(adapt(model))
    run = run_blocking(open_run(mailbox))
    target.check(run.manifest, run.mailbox.url, training=False)
    if target.scales:
        target.check_scales(run_blocking(blueprints.of_founder(run)), run.mailbox.url)
    assembler = Assembler(run.manifest)
    replicas = run_blocking(_replicas(run, round))
    tenancy.evict(target, "gm.load", once=True)
    for replica in replicas:
        for name, values in assembler.tensors(replica):
            target.assign({name: values})


def open_patiently(location: Location) -> PatientMailbox:
    """The mailbox at a location, with the deadline of a reader that does not join."""
    return PatientMailbox(open_mailbox(location), MonotonicClock(), Options.connect_timeout)


async def open_run(location: Location) -> Run:
    """The run at a location, for a reader that does not join."""
    return await Run.open(open_patiently(location))


async def _replicas(run: Run, wanted: int | str | None) -> list[Replica]:
    history, head = History(run), await run.head()
    round = None if wanted is None else await resolve(run, wanted, head)

    async def fetch(fragment: int) -> Replica:
        if round is None:
            return anchor_of(await history.newest(fragment, head))
        return anchor_of(await replica_at(run, fragment, round))

    return await each(fetch, range(run.fragments), 2)


class Assembler:
    """Turns fragments, given one by one, into whole tensors. It holds those that span several."""

    def __init__(self, manifest: Manifest) -> None:
        self._shapes = {spec.name: spec.shape for spec in manifest.tensors}
        self._partial: dict[str, tuple[Floats, int]] = {}

    def tensors(self, replica: Replica) -> Iterator[tuple[str, NDArray[Any]]]:
        """The replica's buffers, and the weights that it completes."""
        yield from replica.buffers.items()
        yield from self.trainable(replica.layout, replica.weights)

    def trainable(self, layout: Layout, flat: Floats) -> Iterator[tuple[str, Floats]]:
        """The tensors that one fragment's flat array completes."""
        for piece in layout.pieces:
            name, values = piece.region.name, flat[piece.span].reshape(piece.shape)
            if piece.region.rows is None:
                yield name, values
                continue
            shape = self._shapes[name]
            whole, rows = self._partial.pop(name, None) or (np.empty(shape, np.float32), 0)
            whole[piece.region.index] = values
            if rows + len(values) < len(whole):
                self._partial[name] = (whole, rows + len(values))
            else:
                yield name, whole
