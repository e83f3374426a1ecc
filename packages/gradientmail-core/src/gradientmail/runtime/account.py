"""How one fragment of the model stands to the run."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradientmail.protocol.replica import Replica
from gradientmail.runtime.corrections import Correction
from gradientmail.runtime.desk import Draft
from gradientmail.runtime.model import Model
from gradientmail.serialization import FLOAT_DTYPES, Floats


@dataclass(frozen=True)
class Mark:
    """A moment in a learner's life: its steps and samples so far, and the time."""

    steps: int
    samples: int
    time: float


class Account:
    """Keeps ``local = anchor + work not yet committed`` for one fragment.

    Attributes:
        anchor: The committed version that the model last applied.
        since: Where the work that is not yet committed begins.
        sent: Where the work in the outstanding delta ends, if there is one.
        wanted_at: Since when a delta has been due, if one is.
        answered: The round that settled the last delta.
    """

    def __init__(self, model: Model, anchor: Replica, now: Mark) -> None:
        self.anchor = anchor
        self.since = now
        self.sent: Mark | None = None
        self.wanted_at: float | None = None
        self.answered = -1
        self._model = model
        self.copy_anchor()

    def copy_anchor(self) -> None:
        """Overwrite the fragment. Arithmetic would miss the exact bytes, and would keep a NaN."""
        self._model.adapter.write(self.anchor.layout.views(self.anchor.weights))
        self._model.assign(self.anchor.buffers)

    def draft(
        self, blank: Floats, now: Mark, loss: Callable[[], float] | None, parting: bool
    ) -> Draft:
        """Copy the fragment out of the model."""
        weights = blank[: self.anchor.layout.size]
        complete = self._model.adapter.read(self.anchor.layout.views(weights))
        buffers = self._model.buffers(self.anchor.layout, unless=self.anchor.buffers)
        steps, samples = now.steps - self.since.steps, now.samples - self.since.samples
        times = (self.since.time, self.wanted_at or now.time)
        self.sent, self.wanted_at = now, None
        return Draft(self.anchor, weights, complete, buffers, steps, samples, loss, *times, parting)

    def apply(self, correction: Correction, now: Mark) -> None:
        """Bring the model to a newer commit."""
        model, target, copy = self._model, correction.target, correction.keep == 0
        if (shift := correction.shift(model.specs)) is not None:
            model.adapter.write(target.layout.views(shift), correction.keep)
        changed = {
            name: values
            for name, values in target.buffers.items()
            if copy or not _same(values, self.anchor.buffers[name])
        }
        if not copy and any(target.layout.buffers[n].dtype not in FLOAT_DTYPES for n in changed):
            # A counter keeps what it has counted since the delta was sent.
            for name, local in model.buffers(target.layout).items():
                if name in changed and target.layout.buffers[name].dtype not in FLOAT_DTYPES:
                    changed[name] = np.asarray(np.maximum(local, changed[name]))
        model.assign(changed)
        self.anchor = target
        if settlement := correction.settlement:
            if copy:
                self.since = now
            elif settlement.committed and self.sent:
                self.since = self.sent
            self.sent, self.answered = None, settlement.round


def _same(left: np.ndarray, right: np.ndarray) -> bool:
    return left is right or left.tobytes() == right.tobytes()
