"""How one fragment of the model stands to the run."""

from collections.abc import Callable

import numpy as np

from gradientmail.protocol.payload import Buffers
from gradientmail.protocol.replica import Replica
from gradientmail.runtime.handoff import Draft
from gradientmail.runtime.train.corrections import Correction
from gradientmail.runtime.train.model import Model
from gradientmail.runtime.train.odometer import Mark
from gradientmail.serialization import FLOAT_DTYPES, Floats


class Account:
    """Keeps ``local = anchor + work not yet committed`` for one fragment.

    Attributes:
        anchor: The committed version that the model last applied.
        since: Where the work that is not yet committed begins.
        answered: The round that settled the last delta.
    """

    def __init__(self, model: Model, anchor: Replica, now: Mark) -> None:
        self.anchor = anchor
        self.since = now
        self.answered = -1
        self._model = model
        self._drafted = now
        self._wanted_at: float | None = None
        self.copy_anchor()

    def copy_anchor(self) -> None:
        """Overwrite the fragment. Arithmetic would miss the exact bytes, and would keep a NaN."""
        self._model.adapter.write(self.anchor.layout.views(self.anchor.weights))
        self._model.assign(self.anchor.buffers)

    def want(self, time: float) -> None:
        """Note that a delta is due, unless one has been since earlier."""
        self._wanted_at = self._wanted_at or time

    def draft(
        self, blank: Floats, now: Mark, loss: Callable[[], float] | None, parting: bool
    ) -> Draft:
        """Copy the fragment out of the model."""
        layout = self.anchor.layout
        weights = blank[: layout.size]
        draft = Draft(
            anchor=self.anchor,
            weights=weights,
            complete=self._model.adapter.read(layout.views(weights)),
            buffers=self._model.buffers(layout, unless=self.anchor.buffers),
            steps=now.steps - self.since.steps,
            samples=now.samples - self.since.samples,
            loss=loss,
            begun=self.since.time,
            wanted_at=self._wanted_at or now.time,
            parting=parting,
        )
        self._drafted = now
        self._wanted_at = None
        return draft

    def apply(self, correction: Correction, now: Mark) -> None:
        """Bring the model to a newer commit."""
        target = correction.target
        overwrite = correction.keep == 0
        if (shift := correction.shift(self._model.specs)) is not None:
            self._model.adapter.write(target.layout.views(shift), correction.keep)
        self._model.assign(target.buffers if overwrite else self._changed_buffers(target))
        self.anchor = target
        if settlement := correction.settlement:
            if overwrite:
                self.since = now
            elif settlement.committed:
                self.since = self._drafted
            self.answered = settlement.round

    def _changed_buffers(self, target: Replica) -> Buffers:
        changed = {
            name: values
            for name, values in target.buffers.items()
            if not _same(values, self.anchor.buffers[name])
        }
        counters = {
            name for name in changed if target.layout.buffers[name].dtype not in FLOAT_DTYPES
        }
        if counters:
            # A counter keeps what it has counted since the delta was sent.
            for name, local in self._model.buffers(target.layout).items():
                if name in counters:
                    changed[name] = np.asarray(np.maximum(local, changed[name]))
        return changed


def _same(left: np.ndarray, right: np.ndarray) -> bool:
    return left is right or left.tobytes() == right.tobytes()
