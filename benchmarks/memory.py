"""A process's anonymous memory, which is what the system cannot take back. Linux only."""

import threading
from pathlib import Path


def anonymous_bytes() -> int:
    """What this process holds now."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("RssAnon:")[2].split()[0])


class Peak(threading.Thread):
    """The system keeps no high-water mark of it, so this looks every 2 ms.

    Attributes:
        growth: The most that it has been above what it was at the start.
    """

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.growth = 0
        self._start = anonymous_bytes()
        self._over = threading.Event()

    def __enter__(self) -> "Peak":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self.join()

    def run(self) -> None:
        while not self._over.wait(0.002):
            self.growth = max(self.growth, anonymous_bytes() - self._start)
