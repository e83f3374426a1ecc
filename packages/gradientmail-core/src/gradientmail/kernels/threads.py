"""Sharing one fragment's segments among the cores."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from gradientmail.backends import Backend, NumpyBackend

T = TypeVar("T")
R = TypeVar("R")

# These passes are bound by memory, which a few cores saturate. The rest are left to training.
_MOST_THREADS = 4
# Fewer values than this are done before a thread has paid for its start.
_VALUES_PER_THREAD = 1 << 19


def usable_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threads_for(backend: Backend, values: int) -> int:
    """How many threads should work on so many values. Other libraries have threads of their own."""
    if not isinstance(backend, NumpyBackend):
        return 1
    return max(min(usable_cores(), _MOST_THREADS, values // _VALUES_PER_THREAD), 1)


def spread(
    work: Callable[[T], R],
    items: Sequence[T],
    threads: int,
    then: Callable[[T], object] = lambda item: None,
) -> list[R]:
    """``work`` on every item, by so many threads of which the caller's is one.

    Args:
        then: Called with each item after its work, one at a time and in their order.
    """
    job = _Job(work, items, then)
    helpers = []
    # No thread starts once the interpreter is exiting, and the caller's can do it all.
    with contextlib.suppress(RuntimeError):
        for _ in range(min(threads, len(items)) - 1):
            helper = threading.Thread(target=job.help, name="gradientmail-kernel", daemon=True)
            helper.start()
            helpers.append(helper)
    job.help()
    for helper in helpers:
        helper.join()
    if job.errors:
        raise job.errors.pop(0)
    return [job.results[index] for index in range(len(items))]


class _Job(Generic[T, R]):
    def __init__(
        self, work: Callable[[T], R], items: Sequence[T], then: Callable[[T], object]
    ) -> None:
        self.results: dict[int, R] = {}
        self.errors: list[BaseException] = []
        self._work = work
        self._items = items
        self._then = then
        self._indices = iter(range(len(items)))
        self._next_in_order = 0
        self._in_order = threading.Lock()

    @np.errstate(all="ignore")
    def help(self) -> None:
        try:
            for index in self._indices:
                if self.errors:
                    return
                self.results[index] = self._work(self._items[index])
                with self._in_order:
                    while self._next_in_order in self.results:
                        self._then(self._items[self._next_in_order])
                        self._next_in_order += 1
        except BaseException as error:
            self.errors.append(error)
