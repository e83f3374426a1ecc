"""Runs a blocking request without blocking the event loop, and without waiting for it at exit."""

import _thread
import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

# For each write that has not returned, an event for when it does, and the loop that asked for it.
_writes: dict[threading.Event, asyncio.AbstractEventLoop] = {}


async def on_own_thread(call: Callable[..., _T], *arguments: object) -> _T:
    """Like ``asyncio.to_thread``, except that a cancelled call is simply left behind.

    A request to a dead server outlives its deadline. In a pool, a few of those would hold up all
    later requests, and then the interpreter's exit.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[_T] = loop.create_future()

    def settle(outcome: Callable[[object], None], value: object) -> None:
        if not future.done():
            outcome(value)

    def report(outcome: Callable[..., None], value: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(settle, outcome, value)

    def work() -> None:
        try:
            report(future.set_result, call(*arguments))
        except BaseException as error:
            report(future.set_exception, error)

    try:
        # Thread.start would make the loop wait while the new thread queues for the GIL.
        _thread.start_new_thread(work, ())
    except RuntimeError:  # No thread starts once the interpreter is exiting.
        work()
    return await future


async def write_on_own_thread(call: Callable[..., _T], *arguments: object) -> _T:
    """Like ``on_own_thread``, for a call that ``outlast_writes`` should wait for."""
    returned = threading.Event()
    _writes[returned] = asyncio.get_running_loop()

    def write() -> _T:
        try:
            return call(*arguments)
        finally:
            del _writes[returned]
            returned.set()

    return await on_own_thread(write)


def outlast_writes(loop: asyncio.AbstractEventLoop, seconds: float) -> None:
    """Block until the writes that ``loop`` has begun have returned, or for ``seconds`` at most."""
    deadline = time.monotonic() + seconds
    for returned, owner in _writes.copy().items():
        if owner is loop:
            returned.wait(max(deadline - time.monotonic(), 0))
