"""Deadlines and retries for every request."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from gradientmail.clock import Clock
from gradientmail.errors import MailboxError, MailboxUnavailableError
from gradientmail.events import Event, StoreRecovered, StoreUnavailable
from gradientmail.mailbox import Data, Entry, Mailbox
from gradientmail.protocol.concurrency import abandon

T = TypeVar("T")

_FIRST_TIMEOUT = 5.0
# The time that a transfer gets at first. Slower links earn more.
_SECONDS_PER_BYTE = 1 / 32_000
_LARGE = 1 << 16
_LONGEST_PAUSE = 2.0
_LISTING_SECONDS = 1800.0


class PatientMailbox(Mailbox):
    """Repeats each request until it is answered, or has failed for ``deadline`` seconds."""

    def __init__(
        self,
        inner: Mailbox,
        clock: Clock,
        deadline: float,
        emit: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self._deadline = deadline
        self._inner, self._clock, self._emit = inner, clock, emit
        self._down_since: float | None = None
        self._answered_at = clock.now()
        self._seconds_per_byte = _SECONDS_PER_BYTE

    @property
    def url(self) -> str:
        return self._inner.url

    def allow(self, deadline: float) -> None:
        """Set a new deadline, for the requests that are under way too."""
        self._deadline = deadline

    async def get(self, key: str, limit: int | None = None, expected: int = 0) -> Data | None:
        """See ``Mailbox.get``. A download gets time for its ``expected`` bytes."""
        return await self._ask(functools.partial(self._inner.get, key, limit), expected)

    async def put(self, key: str, data: Data) -> None:
        await self._ask(functools.partial(self._inner.put, key, data), len(data))

    async def create(self, key: str, data: Data) -> bool:
        return await self._ask(functools.partial(self._inner.create, key, data), len(data))

    async def delete(self, keys: Sequence[str]) -> None:
        if keys:
            await self._ask(functools.partial(self._inner.delete, keys), 100 * len(keys))

    async def discard(self, keys: Sequence[str]) -> bool:
        """Delete objects that do no harm if they stay. False if these credentials may not."""
        try:
            await self.delete(keys)
        except MailboxUnavailableError:
            raise
        except MailboxError:
            return False
        return True

    async def list(self, prefix: str = "", limit: int | None = None) -> Sequence[Entry]:
        return await self._ask(functools.partial(self._inner.list, prefix, limit))

    async def list_all(self, prefix: str = "") -> Sequence[Entry]:
        """A listing that may run to hundreds of pages, which the deadline does not allow for."""
        return await self._ask(functools.partial(self._inner.list, prefix), free=_LISTING_SECONDS)

    async def decide(self, key: str, data: bytes, limit: int) -> Data:
        """Try to create ``key``, and return what it then holds, whoever wrote it.

        A refused create may have been this call's own, or may have stored nothing at all.
        """
        waited = 0.0
        while not await self.create(key, data):
            if (stored := await self.get(key, limit)) is not None:
                return stored
            if (waited := waited + 0.1) > self._deadline:
                raise MailboxUnavailableError(
                    f"{self.url} refuses to create {key!r}, yet lacks it."
                )
            await self._clock.sleep(0.1)
        return data

    async def _ask(
        self, request: Callable[[], Coroutine[Any, Any, T]], size: int = 0, free: float = 0.0
    ) -> T:
        """An attempt that takes too long is joined by another, not ended: it may be progressing.

        The first ``free`` seconds of each attempt do not count towards the deadline.
        """
        transfer, began = size * self._seconds_per_byte, self._clock.now()
        timeout, pause, waited = _FIRST_TIMEOUT + transfer, 0.05, 0.0
        attempts: list[asyncio.Task[T]] = []
        try:
            while True:
                attempts.append(asyncio.create_task(request()))
                allowed, since = min(timeout, self._deadline + transfer - waited), self._clock.now()
                await asyncio.wait(
                    attempts, timeout=free + allowed, return_when=asyncio.FIRST_COMPLETED
                )
                # Capped, so that the time for which this process was suspended does not count.
                waited += min(max(self._clock.now() - since - free, 0.0), allowed)
                if (finished := next((task for task in attempts if task.done()), None)) is None:
                    problem = f"No answer came in {free + allowed:.0f} s."
                    timeout = min(2 * timeout, 4 * (_FIRST_TIMEOUT + transfer))
                else:
                    attempts.remove(finished)
                    try:
                        answer = finished.result()
                    except MailboxUnavailableError as error:
                        problem = str(error)
                    else:
                        self._answered(size, self._clock.now() - began)
                        return answer
                    await self._clock.sleep(pause)
                    waited, pause = waited + pause, min(2 * pause, _LONGEST_PAUSE)
                self._failed(
                    problem, waited, waited >= self._deadline + (0 if finished else transfer)
                )
        finally:
            for attempt in attempts:
                abandon(attempt)

    def _answered(self, size: int, seconds: float) -> None:
        self._answered_at = self._clock.now()
        if self._down_since is not None:
            self._emit(StoreRecovered(self.url, self._answered_at - self._down_since))
            self._down_since = None
        elif size > _LARGE:
            self._seconds_per_byte = max(3 * seconds / size, _SECONDS_PER_BYTE)

    def _failed(self, problem: str, waited: float, for_good: bool) -> None:
        if for_good:
            raise MailboxUnavailableError(
                f"{self.url} has not answered for {waited:.0f} s. {problem} If it is only slow, a"
                " session's Options can allow more time."
            )
        silence = min(waited, self._clock.now() - self._answered_at)
        if silence > _FIRST_TIMEOUT and self._down_since is None:
            self._down_since = self._clock.now() - silence
            self._emit(StoreUnavailable(self.url, problem))
