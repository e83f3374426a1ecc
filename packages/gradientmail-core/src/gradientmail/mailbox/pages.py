"""Large objects, in pages that go back to the system as soon as the object is dropped.

The C allocator would keep them, in a heap for each thread that has handled one. A node that has
read a few keyframes would then stay hundreds of megabytes larger, even after it has closed.
"""

import contextlib
import mmap
from collections.abc import Iterable

from gradientmail.mailbox.base import Data

# Above the parts of deltas and updates, which come so often that they should reuse their pages.
LARGE = 6 << 20


def joined(chunks: Iterable[Data], size: int) -> bytes | memoryview:
    """The chunks end to end. Together they have at most ``size`` bytes."""
    if size < LARGE:
        return b"".join(chunks)
    pages = mapped(size)
    for chunk in chunks:
        pages.write(chunk)
    return memoryview(pages)[: pages.tell()]


def mapped(size: int, margin: int = 0) -> mmap.mmap:
    """So many bytes of private memory, and a margin behind them that may stay unused."""
    pages = mmap.mmap(-1, size + margin, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, 0, size)
    return pages
