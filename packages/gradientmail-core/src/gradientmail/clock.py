"""Time, as an interface, so that the runtime also runs under a simulated clock."""

import asyncio
import time
from abc import ABC, abstractmethod


class Clock(ABC):
    """Seconds from an arbitrary origin, at the pace of the running event loop's timers.

    Readings are never compared between nodes.
    """

    @abstractmethod
    def now(self) -> float:
        """The current reading, which never goes back."""

    def wall(self) -> float:
        """Seconds since 1970. They are stored for display, and decide nothing."""
        return time.time()

    async def sleep(self, seconds: float) -> None:
        """Return after ``seconds``."""
        await asyncio.sleep(seconds)


class MonotonicClock(Clock):
    """The operating system's monotonic clock."""

    def now(self) -> float:
        return time.monotonic()
