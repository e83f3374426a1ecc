"""Fragment-sized arrays, recycled."""

import contextlib
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gradientmail.serialization import Floats

_SMALL = 1 << 16
_KEPT = 3


class Pool:
    """Hands out float32 arrays, and takes each back when its last view is gone.

    Touching fresh pages costs several copies, and the allocator's per-thread heaps hold on to what
    is freed. A few mappings of our own, used again and again, avoid both. Any thread may call it.
    """

    _current: ClassVar[Callable[[], "Pool | None"]] = lambda: None

    @classmethod
    def shared(cls) -> "Pool":
        """The process's pool. It goes, with what it keeps, once no run or array refers to it."""
        pool = cls._current() or cls()
        cls._current = weakref.ref(pool)
        return pool

    def __init__(self) -> None:
        # Finalizers run at any moment, so there is no lock: each use of this is one atomic call.
        self._free: deque[mmap.mmap] = deque(maxlen=_KEPT)

    def empty(self, size: int) -> Floats:
        """An array with arbitrary contents."""
        if size < _SMALL:
            return np.empty(size, np.float32)
        pages = self._reused(4 * size) or _mapped(4 * size)
        array = np.frombuffer(pages, np.float32, size)
        weakref.finalize(array, self._free.append, pages).atexit = False
        return array

    def touched(self, size: int) -> Floats:
        """Like ``empty``, for a taker who should not have to wait for the pages."""
        array = self.empty(size)
        array[:: mmap.PAGESIZE // 4] = 0
        return array

    def drain(self) -> None:
        """Give the spare pages back to the system."""
        self._free.clear()

    def _reused(self, length: int) -> mmap.mmap | None:
        with contextlib.suppress(IndexError):
            for _ in range(_KEPT):
                if length <= len(pages := self._free.popleft()) <= length * 1.25:
                    return pages
                self._free.append(pages)
        return None


def off_heap(array: NDArray[Any]) -> NDArray[Any]:
    """A long-lived array in pages of its own, which go back to the system with it."""
    if array.nbytes < _SMALL:
        return array
    moved = np.frombuffer(_mapped(array.nbytes), array.dtype, array.size).reshape(array.shape)
    moved[...] = array
    return moved


def _mapped(length: int) -> mmap.mmap:
    # The margin lets a slightly larger fragment use it later, and costs nothing until then.
    pages = mmap.mmap(-1, length + length // 8, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, 0, length)
    return pages
