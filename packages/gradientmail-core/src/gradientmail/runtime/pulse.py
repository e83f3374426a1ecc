"""Waiting for conditions on one event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from gradientmail.protocol.concurrency import abandon

T = TypeVar("T")


class Pulse:
    """Whoever changes a node's state calls ``notify``, and waiters whose condition holds wake."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}

    def notify(self) -> None:
        """Check every waiter's condition."""
        for future, condition in self._waiters.items():
            if not future.done() and condition():
                future.set_result(None)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for ``condition``. False if ``timeout`` seconds pass first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    future = asyncio.get_running_loop().create_future()
                    self._waiters[future] = condition
                    try:
                        await future
                    finally:
                        del self._waiters[future]
            return True
        return bool(condition())

    async def unless(
        self, condition: Callable[[], object], work: Coroutine[Any, Any, T]
    ) -> T | None:
        """The result of ``work``, or None if ``condition`` holds first, which cancels it."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.notify())
        try:
            await self.until(lambda: task.done() or condition())
            return task.result() if task.done() else None
        finally:
            abandon(task)
