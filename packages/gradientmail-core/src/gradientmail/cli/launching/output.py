"""The output of several learners, as whole lines that each start with a label."""

import contextlib
import math
import os
import re
import sys
import threading
import time
from typing import TextIO

from gradientmail.display import as_text

_BAR_SECONDS = 5.0
_LONGEST_LINE = 1 << 20
# Colours and cursor movements. The latter would overwrite another learner's lines.
_STYLING = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")

# One lock for both streams, as they often lead to one place.
_writing = threading.Lock()


def write(stream: TextIO | None, lines: list[str]) -> None:
    """Write whole lines. If nobody reads them any more, they are dropped and training goes on."""
    if stream is None or not lines:
        return
    text = "".join(as_text(line) + "\n" for line in lines)
    data = text.encode(stream.encoding, "backslashreplace")
    # Past the stream's buffer, which would fail again when Python exits.
    with _writing, contextlib.suppress(OSError):
        while data:
            data = data[os.write(stream.fileno(), data) :]


def note(text: str) -> None:
    """Say something in the name of ``launch`` itself."""
    write(sys.stderr, [f"launch: {text}"])


class Relay:
    """Copies one stream of one learner to ``stream``."""

    def __init__(self, label: str, stream: TextIO | None) -> None:
        self._label = label
        self._stream = stream
        self._pending = b""
        self._next_bar = -math.inf

    def feed(self, data: bytes) -> None:
        """Write the lines that ``data`` completes, and now and then the state of a progress bar."""
        *lines, rest = (self._pending + data).split(b"\n")
        # A carriage return at the very end may be the first half of a line end.
        drawn = rest.rstrip(b"\r").rpartition(b"\r")[0]
        self._pending = rest[len(drawn) :]
        if drawn.strip() and time.monotonic() >= self._next_bar:
            self._next_bar = time.monotonic() + _BAR_SECONDS
            lines.append(drawn)
        write(self._stream, [self._labelled(line) for line in lines])
        if len(self._pending) > _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        """Write a line that has not been ended."""
        if self._pending.strip():
            write(self._stream, [self._labelled(self._pending)])
        self._pending = b""

    def _labelled(self, line: bytes) -> str:
        newest = line.rstrip(b"\r").rpartition(b"\r")[2]
        text = _STYLING.sub("", newest.decode(errors="backslashreplace"))
        return f"[{self._label}] {text.expandtabs()}"
