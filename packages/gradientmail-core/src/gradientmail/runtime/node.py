"""The background half of a node: its parts, and how it starts, leaves and stops."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from gradientmail.errors import GradientMailError, StalledError
from gradientmail.events import Joined
from gradientmail.protocol.replica import Replica
from gradientmail.runtime.closer import Closer
from gradientmail.runtime.context import Context
from gradientmail.runtime.keeper import Keeper
from gradientmail.runtime.log import Log
from gradientmail.runtime.openings import Openings
from gradientmail.runtime.outbox import Outbox
from gradientmail.runtime.presence import Presence
from gradientmail.runtime.replicas import Replicas

T = TypeVar("T")


class Node:
    """Every method runs on the event loop. Those that wait raise the node's error, if it fails."""

    def __init__(self, context: Context, framework: str) -> None:
        self.context = context
        self.openings = Openings(context)
        self.log = Log(context, self.openings)
        self.outbox = Outbox(context, self.log)
        self.replicas = Replicas(context, self.log, self.outbox)
        self._presence = Presence(context, framework)
        self._keeper = Keeper(context, self.log, self._presence, self.replicas.held)
        self._closer = Closer(
            context, self.log, self._presence, self.outbox, self.replicas, self._keeper
        )
        if context.options.closes_rounds:
            self.openings.on_open = self._closer.tend

    async def start(self, founding: list[Replica]) -> None:
        """Load the newest commit, and then take a lease. Takes the founder's replicas over."""
        context = self.context

        async def start() -> None:
            await self.log.start()
            self.openings.start()
            self.replicas.start(founding)
            founding.clear()
            await self.replicas.reach(context.desk.head)
            if context.specs is not None:
                await self.outbox.lay_out_blank()
            await self._presence.start()
            self._keeper.start()

        await self.guarded(start())
        context.run.mailbox.deadline = context.options.stall_timeout
        context.emit(Joined(context.run.mailbox.url, context.learner, context.desk.head + 1))

    async def wait(self, condition: Callable[[], object], timeout: float | None) -> bool:
        """Wait for a condition. False if ``timeout`` seconds pass first."""
        return await self.guarded(self.context.pulse.until(condition, timeout))

    async def wait_for(self, learners: int, timeout: float) -> int:
        """Wait until so many learners have been in the run at once. Returns how many there are."""
        context, began = self.context, self.context.now()

        async def count() -> int:
            while True:
                await self._presence.refresh(context.now())
                members = context.roster.members.values()
                found = sum(lease.state != "serving" for lease in members)
                elapsed = context.now() - began
                if found >= learners or elapsed >= timeout:
                    return found
                await context.clock.sleep(min(0.02 + elapsed / 10, 1.0, timeout - elapsed))

        return await self.guarded(count())

    async def begin_leaving(self) -> None:
        """Stop counting towards quorums, and see that every delta from now on gets a round."""
        context = self.context
        await self._presence.refresh(context.now())
        await self.log.catch_up()
        await self.replicas.reach(context.desk.head)
        context.leaving = True
        context.spawn(self._open_parting_rounds())
        if not context.options.closes_rounds:
            context.spawn(self._expect_a_closer())
        context.pulse.notify()

    async def finish_leaving(self) -> None:
        """Bring the replicas to the newest commit."""
        await self.log.catch_up()
        await self.replicas.reach(self.context.desk.head)
        for damage in self.replicas.lost.values():
            raise damage

    async def hand_over(self) -> list[Replica]:
        """Each fragment's newest version, for the trainer to copy. Corrections follow from it."""
        return self.replicas.hand_over()

    def fail_after(self, seconds: float, error: GradientMailError) -> None:
        """Fail with ``error``, unless the node stops within ``seconds``."""

        async def expire() -> None:
            await self.context.clock.sleep(seconds)
            raise error

        self.context.spawn(expire())

    async def stop(self, tidy: bool = False) -> None:
        """Drop the lease and end every task. If ``tidy``, keyframes and sweeps finish first."""
        context = self.context
        await self._presence.stop()
        await context.pulse.until(
            lambda: not tidy or context.desk.error or (self._keeper.idle and self._closer.idle)
        )
        context.cancel()

    async def guarded(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of ``work``, or the node's error as soon as it has one."""
        desk = self.context.desk
        result = await self.context.pulse.unless(lambda: desk.error, work)
        if desk.error:
            raise desk.error
        return cast(T, result)

    def _last_needed_round(self) -> int:
        """The furthest round that may open or close now on the way to this leaver's last delta."""
        context, desk, run = self.context, self.context.desk, self.context.run
        furthest = -1
        for round in range(desk.head + 1, desk.head + 1 + run.fragments):
            fragment = round % run.fragments
            delta = self.outbox.outstanding.get(fragment)
            offered = delta is not None and (delta.stored or context.options.closes_rounds)
            if fragment in desk.stuck or (offered and self.replicas.reached(fragment, desk.head)):
                furthest = round
            elif delta is not None or fragment in desk.owed:
                # This round has to wait until it is clear what the leaver has for it.
                break
        return furthest

    async def _open_parting_rounds(self) -> None:
        closer = self._closer
        while await self.context.pulse.until(lambda: self._last_needed_round() > closer.claimed):
            closer.claimed = self._last_needed_round()
            self.openings.request(closer.claimed, parting=True)

    async def _expect_a_closer(self) -> None:
        context, outstanding = self.context, self.outbox.outstanding

        def hopeful() -> bool:
            closers = any(lease.closes for lease in context.roster.members.values())
            return closers or not outstanding or bool(context.desk.uploading)

        while await context.pulse.until(lambda: not hopeful()):
            if not await context.pulse.until(hopeful, context.options.lease_seconds):
                raise StalledError(
                    f"No node of {context.run.mailbox.url} closes rounds. The last deltas of"
                    f" {context.learner!r} are in the mailbox, and count once a Session joins."
                )
