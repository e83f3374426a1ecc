"""Noticing an optimizer that keeps its own copy of the weights, and so undoes each commit.

A session writes the model, and the optimizer takes a step. If the weights are then where they would
have been without the write, the next delta would take the run back to this learner's own past.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradientmail.errors import ConfigurationError
from gradientmail.protocol.layout import Layout
from gradientmail.runtime.train.model import Model
from gradientmail.serialization import Floats, Region

_SAMPLE_SIZE = 4096
# A write that moves few values, or moves all of them alike, may be cancelled by one honest step.
_FEWEST_VALUES = 16
# How many times better one explanation of a step must fit than the other.
_TO_CONVICT = 3.0
_TO_ACQUIT = 2.0
# For how many steps after a write it asks to see each one, while they change nothing.
_PATIENCE = 16


@dataclass(frozen=True)
class _Sample:
    values: Floats
    steps: int


class UndoWatch:
    """Follows a sample of one fragment's values, until a commit is seen to survive a step.

    Such an optimizer undoes every write, so from then on this costs nothing.
    """

    def __init__(self, model: Model, layout: Layout) -> None:
        self._model = model
        self._sizes = _sampled_regions(layout)
        self._acquitted = False
        # Before the write that no step has followed yet, and as last read.
        self._before: _Sample | None = None
        self._last: _Sample | None = None
        self._usual_step: Floats | float = 0.0
        # The values before the learner's first step, and that step's length.
        self._origin: Floats | None = None
        self._first_step = 0.0

    @property
    def waiting(self) -> bool:
        """Whether it needs to see the next step."""
        if self._before is None or self._last is None:
            return False
        return self._last.steps < self._before.steps + _PATIENCE

    @contextlib.contextmanager
    def writing(self, steps: int) -> Iterator[None]:
        """Goes around each write to the fragment."""
        if not self._acquitted and self._before is None:
            self._before = self._read(steps)
            if self._last is not None and steps > self._last.steps:
                moved = self._before.values - self._last.values
                self._usual_step = moved / np.float32(steps - self._last.steps)
        yield
        if not self._acquitted:
            self._last = self._read(steps)

    @np.errstate(all="ignore")
    def check(self, steps: int) -> None:
        """Raise if the steps since the last write have undone it."""
        before, after = self._before, self._last
        if before is None or after is None or steps == after.steps:
            return
        now = self._last = self._read(steps)
        if now.values.tobytes() == after.values.tobytes():
            # The optimizer skipped this step.
            return
        self._before = None
        if self._origin is None:
            self._origin = after.values
            self._first_step = _distance(now.values, after.values)
        if not _distinctive(after.values - before.values):
            return
        unexplained = now.values - self._usual_step * (steps - after.steps)
        if_kept = _distance(unexplained, after.values)
        if_undone = _distance(unexplained, before.values)
        # The usual step is only an estimate, so the weights themselves must have gone back too.
        went_back = 1.5 * _distance(now.values, before.values) < _distance(now.values, after.values)
        if went_back and _TO_CONVICT * if_undone < if_kept and not self._converges_at_once(before):
            raise _undone(next(iter(self._sizes)).name, joining=before.steps == 0)
        # An optimizer may make its copy at its first step, so surviving that proves nothing.
        self._acquitted = before.steps > 0 and _TO_ACQUIT * if_kept < if_undone

    def _converges_at_once(self, before: _Sample) -> bool:
        """A learner that reaches its optimum in one step goes back there honestly."""
        if before.steps == 0 or self._origin is None:
            return False
        return 2 * self._first_step > _distance(before.values, self._origin)

    def _read(self, steps: int) -> _Sample:
        targets = {region: np.empty(size, np.float32) for region, size in self._sizes.items()}
        if complete := self._model.adapter.read(targets):
            complete()
        return _Sample(np.concatenate(list(targets.values())), steps)


def _sampled_regions(layout: Layout) -> dict[Region, int]:
    """The first rows of the largest tensors, with their sizes. Few rows of a table ever move."""
    sizes: dict[Region, int] = {}
    for piece in sorted(layout.pieces, key=lambda piece: (piece.embedding, -piece.size)):
        if (wanted := _SAMPLE_SIZE - sum(sizes.values())) <= 0:
            break
        if piece.size <= wanted:
            sizes[piece.region] = piece.size
        else:
            row = piece.size // piece.shape[0]
            rows = math.ceil(wanted / row)
            first = piece.region.rows[0] if piece.region.rows else 0
            sizes[Region(piece.region.name, (first, first + rows))] = rows * row
    return sizes


def _distinctive(shift: Floats) -> bool:
    sizes = np.unique(np.abs(shift))
    return bool(np.count_nonzero(sizes > sizes[-1] / 10) >= _FEWEST_VALUES)


def _distance(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.linalg.norm(left - right))


def _undone(tensor: str, joining: bool) -> ConfigurationError:
    undone = "the weights that joining gave it" if joining else "a commit"
    return ConfigurationError(
        f"A step took {tensor!r} back to where it was before {undone}. The optimizer seems to keep"
        " its own copy of the weights, as with master weights or CPU offload. None of this reached"
        " the run. Pass on_weights_changed, a function that brings that copy up to date."
    )
