"""Text as bytes, split into a part to train on and a part to hold out."""

import codecs
import sys
import sysconfig
import unicodedata
from pathlib import Path

import numpy as np

CONTEXT = 64
BATCH = 8
SMALLEST = 20 * CONTEXT

# UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class Corpus:
    """The text of ``path``, or else the standard library's source. A tenth is held out."""

    def __init__(self, path: Path | None = None) -> None:
        text = _standard_library() if path is None else read_text(path)
        self.data = np.frombuffer(text.encode(), np.uint8)
        if len(self.data) < SMALLEST:
            sys.exit(f"{path} is too short to train on. Give at least {SMALLEST} bytes of text.")
        self._train, self._held_out = np.split(self.data, [len(self.data) * 9 // 10])

    def batches(self):
        """Random windows of ``CONTEXT + 1`` bytes, until the model would learn them by heart."""
        generator = np.random.default_rng()
        for _ in range(max(60, 10 * len(self._train) // (BATCH * CONTEXT))):
            yield _windows(self._train, generator.integers(len(self._train) - CONTEXT, size=BATCH))

    def held_out(self) -> np.ndarray:
        """Windows that no learner trains on, the same on every node."""
        last = len(self._held_out) - CONTEXT - 1
        return _windows(self._held_out, np.linspace(0, last, 128, dtype=int))


def read_text(path: Path) -> str:
    """The same text, whichever encoding and line ends the file was saved with."""
    try:
        raw = path.expanduser().read_bytes()
        text = _decode(raw, path)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Give the path of a text file.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not valid {error.encoding} at byte {error.start}. Save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"{path} is not plain text: it holds NUL bytes. Save it as UTF-8 text.")
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n")
    return unicodedata.normalize("NFC", text.replace("\r", "\n")).rstrip("\n\x1a") + "\n"


def _decode(raw: bytes, path: Path) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return raw.decode(encoding)
    # UTF-16 without a mark shows by the zero bytes on one side of its spaces and line ends.
    even, odd = raw[0::2].count(0), raw[1::2].count(0)
    if max(even, odd) > 10 * min(even, odd) + len(raw) // 100:
        return raw.decode("utf-16-be" if even > odd else "utf-16-le")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        if b"\0" not in raw:
            print(f"{path} is not UTF-8. Reading it as Windows-1252.", file=sys.stderr)
        return raw.decode("cp1252", errors="replace")


def _standard_library() -> str:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(source.read_text("utf-8", errors="replace") for source in sources)


def _windows(data: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return data[starts[:, None] + np.arange(CONTEXT + 1)].astype(np.int32)
