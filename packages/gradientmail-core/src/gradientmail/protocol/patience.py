"""Deadlines and retries for every request."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from gradientmail.clock import Clock
from gradientmail.errors import MailboxUnavailableError
from gradientmail.events import Event, StoreRecovered, StoreUnavailable
from gradientmail.mailbox import Data, Entry, Mailbox

T = TypeVar("T")

_FIRST_TIMEOUT = 5.0
_SLOWEST_BYTES_PER_SECOND = 16_000
_LONGEST_PAUSE = 2.0


class PatientMailbox(Mailbox):
    """Repeats each request until it is answered, or has failed for ``deadline`` seconds."""

    def __init__(
        self,
        inner: Mailbox,
        clock: Clock,
        deadline: float,
        emit: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self.deadline = deadline
        self._inner, self._clock, self._emit = inner, clock, emit
        self._down_since: float | None = None

    @property
    def url(self) -> str:
        return self._inner.url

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

    async def list(self, prefix: str = "", limit: int | None = None) -> Sequence[Entry]:
        return await self._ask(functools.partial(self._inner.list, prefix, limit))

    async def decide(self, key: str, data: bytes, limit: int) -> Data:
        """Try to create ``key``, and return what it then holds, whoever wrote it.

        A refused create may have been this call's own, or may have stored nothing at all.
        """
        waited = 0.0
        while not await self.create(key, data):
            if (stored := await self.get(key, limit)) is not None:
                return stored
            if (waited := waited + 0.1) > self.deadline:
                raise MailboxUnavailableError(
                    f"{self.url} refuses to create {key!r}, yet lacks it."
                )
            await self._clock.sleep(0.1)
        return data

    async def _ask(self, request: Callable[[], Awaitable[T]], size: int = 0) -> T:
        transfer = size / _SLOWEST_BYTES_PER_SECOND
        timeout, pause, waited = min(_FIRST_TIMEOUT, self.deadline) + transfer, 0.05, 0.0
        while True:
            began = self._clock.now()
            try:
                async with asyncio.timeout(timeout):
                    answer = await request()
            except MailboxUnavailableError as error:
                problem = str(error)
            except TimeoutError:
                problem = f"No answer came in {timeout:.0f} s."
            else:
                if self._down_since is not None:
                    self._emit(StoreRecovered(self.url, self._clock.now() - self._down_since))
                    self._down_since = None
                return answer
            # Capped, so that the time for which this process was suspended does not count.
            spent = min(self._clock.now() - began, timeout)
            waited += spent + pause
            if waited >= self.deadline:
                raise MailboxUnavailableError(
                    f"{self.url} has not answered for {waited:.0f} s. {problem} Check the address"
                    " and the network, or allow more time in Options."
                )
            if waited > 2 * _LONGEST_PAUSE and self._down_since is None:
                self._down_since = self._clock.now() - waited
                self._emit(StoreUnavailable(self.url, problem))
            await self._clock.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            longer = min(max(timeout, 2 * spent), 4 * (_FIRST_TIMEOUT + transfer))
            timeout = min(longer, self.deadline - waited + transfer)
