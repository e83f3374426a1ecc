"""Error feedback: what a lossy codec left out of one delta is added to the next.

A learner keeps one ``Residual`` for each fragment::

    sent = encode(decay * residual + work)        # to_send, for each delta
    residual = decay * residual + work - sent     # after_commit, if a round merges it

Where a commit leaves a share of ``work - sent`` in the learner's weights, as ``blend`` does, only
the rest goes into the residual.

The residual moves only on a commit, so a delta that expires or is damaged leaves no trace in it.
A learner that leaves sends the residual too: see ``flush``.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gradientmail.serialization import Floats

# A flat array, as blocks with their spans.
Blocks: TypeAlias = Iterable[tuple[slice, Floats]]


@dataclass(frozen=True)
class Residual:
    """What has left a learner's weights without being sent.

    Attributes:
        values: None for zeros.
        deltas: How many deltas have added to it, each counted as far as it has not decayed.
    """

    values: Floats | None = None
    deltas: float = 0.0


def to_send(residual: Residual, decay: float, work: Floats) -> Floats:
    """The values to encode for a delta that holds ``work``."""
    if residual.values is None or not decay:
        return work
    return residual.values * np.float32(decay) + work


def after_commit(
    residual: Residual, decay: float, size: int, work: Blocks, sent: Blocks, kept: float = 0.0
) -> Residual:
    """The next residual of ``size`` values. It takes over the memory of the one before."""
    values = np.zeros(size, np.float32) if residual.values is None else residual.values
    values *= np.float32(decay)
    for span, block in work:
        values[span] += block * np.float32(1 - kept)
    for span, block in sent:
        values[span] -= block * np.float32(1 - kept)
    if not values.any():
        return Residual()
    return Residual(values, decay * residual.deltas + 1)


def flush(residual: Residual) -> Floats | None:
    """What a parting delta takes along: the mean of what the earlier ones left out.

    What is left out also leaves the learner's weights, so the learner does much of it again in
    every cycle. The sum holds those corrections many times over, and would overshoot.
    """
    if residual.values is None:
        return None
    return residual.values / np.float32(residual.deltas)
