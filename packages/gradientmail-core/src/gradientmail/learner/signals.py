"""Ctrl-C and SIGTERM, turned into exceptions at moments when the model is whole."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Terminated(SystemExit):
    """Raised on SIGTERM, with the exit status that the signal would have given."""


class SignalGuard:
    """Stands in front of the process's handlers, and holds signals back while shielded."""

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()
        self._shields = 0
        self._held: int | None = None

    def install(self) -> None:
        """Take over both signals, if this is the main thread and they are not ignored."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)

    def uninstall(self, leaving: BaseException | None) -> None:
        """Put the handlers back. After a SIGTERM, it is now the turn of the user's own."""
        previous, self._previous = self._previous, {}
        for number, handler in previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)
        chained = previous.get(signal.SIGTERM)
        ours = isinstance(getattr(chained, "__self__", None), SignalGuard)
        if isinstance(leaving, Terminated) and callable(chained) and not ours:
            chained(signal.SIGTERM, None)

    @contextlib.contextmanager
    def shield(self) -> Iterator[None]:
        """Hold a signal back until the block ends."""
        self._shields += 1
        try:
            yield
        finally:
            self._shields -= 1
            if not self._shields and (held := self._held) is not None:
                self._held = None
                signal.raise_signal(held)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous.get(number, signal.SIG_DFL)
        if os.getpid() != self._pid:
            # A forked worker inherits this handler, and has no work of ours to flush.
            signal.signal(number, previous)
            signal.raise_signal(number)
        elif self._shields:
            self._held = number
        elif number == signal.SIGTERM and not isinstance(
            getattr(previous, "__self__", None), SignalGuard
        ):
            raise Terminated(128 + number)
        elif callable(previous):
            previous(number, frame)
        else:
            raise KeyboardInterrupt
