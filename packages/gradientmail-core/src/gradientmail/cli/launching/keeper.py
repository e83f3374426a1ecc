"""A small process between ``launch`` and one command, which sees to it that nothing is left behind.

It is a process of its own so that it outlives a ``launch`` that is killed, and so that the orphans
which it adopts are known to be this command's. It runs as a script, on the standard library alone.

Its standard input is a socket. ``launch`` writes signal numbers to it, a byte each. The keeper
answers with a line that holds the command's pid, or why it could not start. When the command and
all that it started have ended, a second line holds the command's return code.
"""

import contextlib
import ctypes
import math
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

# For processes that nobody waits for any more. It leaves room for the default signal_timeout.
GRACE_SECONDS = 30.0

_CHANNEL = 0
_POLL_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36


class Keeper:
    """Starts a command, and follows it until the last of its processes has ended."""

    def __init__(self, command: list[str]) -> None:
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        self.pid = self._process.pid
        self._channels = [_CHANNEL]
        self._deadline = math.inf
        # As for os.kill, a negative id stands for a process group.
        self._signalled: set[int] = set()

    def wait(self) -> int:
        """Pass signals on until every process has ended, and give the command's return code."""
        while True:
            self._reap()
            if self._process.returncode is None:
                remaining = [self.pid]
            elif remaining := self._orphans():
                self._end(remaining)
            else:
                return self._process.returncode
            if time.monotonic() >= self._deadline:
                for target in remaining:
                    _send(target, signal.SIGKILL)
            if select.select(self._channels, [], [], _POLL_SECONDS)[0]:
                self._obey(remaining)

    def _obey(self, remaining: list[int]) -> None:
        try:
            order = os.read(_CHANNEL, 1)
        except ConnectionError:
            order = b""
        if not order:
            # launch itself has been killed.
            self._channels = []
            self._end(remaining)
        elif order[0] == signal.SIGKILL:
            self._deadline = -math.inf
        elif self._process.returncode is None and order[0] == signal.SIGINT:
            # As from a terminal: a shell script does not pass Ctrl-C on.
            self._signal_once(-self.pid, signal.SIGINT)
        elif self._process.returncode is None:
            # Not to the group: the death of a DataLoader's workers would raise inside the flush.
            self._signal_once(self.pid, signal.SIGTERM)

    def _end(self, targets: list[int]) -> None:
        self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
        for target in targets:
            self._signal_once(target, signal.SIGTERM)

    def _signal_once(self, target: int, number: int) -> None:
        """A second signal would cut short the flush that the first has begun."""
        names = {target}
        if target > 0:
            with contextlib.suppress(ProcessLookupError):
                names.add(-os.getpgid(target))
        if not names & self._signalled:
            self._signalled.add(target)
            _send(target, number)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self._process.returncode = os.waitstatus_to_exitcode(ended[1])

    def _orphans(self) -> list[int]:
        if sys.platform == "linux":
            return _children()
        return [-self.pid] if _send(-self.pid, 0) else []


def _children() -> list[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    found = []
    for entry in Path("/proc").iterdir():
        with contextlib.suppress(OSError):
            if entry.name.isdigit():
                # The name in brackets may hold anything. The state and the parent follow it.
                fields = (entry / "stat").read_bytes().rpartition(b")")[2].split()
                if fields and int(fields[1]) == os.getpid():
                    found.append(int(entry.name))
    return found


def _send(target: int, number: int) -> bool:
    try:
        os.kill(target, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _answer(line: object) -> None:
    with contextlib.suppress(ConnectionError):
        os.write(_CHANNEL, f"{line}\n".encode())


def main(command: list[str]) -> None:
    """Run ``command`` for the ``launch`` at the other end of the standard input."""
    # A scheduler may signal every process of a job. Unlike SIG_IGN, a handler is not inherited.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        # torchrun gives each worker a process group of its own, so only adoption finds them all.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    try:
        keeper = Keeper(command)
    except OSError as error:
        _answer(error.strerror)
        return
    _answer(keeper.pid)
    _answer(keeper.wait())


if __name__ == "__main__":
    main(sys.argv[1:])
