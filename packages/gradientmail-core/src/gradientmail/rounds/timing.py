"""Measured times, and when to poll for what they predict."""

import statistics
from collections import deque

LONGEST_POLL = 4.0
_SHORTEST_POLL = 0.005


class Recent:
    """The median of the last few measurements, which one outage does not move. Zero at first."""

    def __init__(self) -> None:
        self.value = 0.0
        self._samples: deque[float] = deque(maxlen=5)

    def add(self, sample: float) -> None:
        """Take in one more measurement."""
        self._samples.append(sample)
        self.value = statistics.median_low(self._samples)


def poll_delay(elapsed: float, expected: float) -> float:
    """How long to wait before looking again for something that takes about ``expected`` seconds.

    Few requests go out while it is unlikely, more around its time, and fewer as it fails to come.
    """
    delay = max(0.8 * expected - elapsed, expected / 6, (elapsed - expected) / 2)
    return min(max(delay, _SHORTEST_POLL), LONGEST_POLL)


def steps_before(round: int, sync_every: int, fragments: int) -> int:
    """The steps between the round before and this one. A cycle's add up to ``sync_every``."""
    position = round % fragments
    return (position + 1) * sync_every // fragments - position * sync_every // fragments
