"""This node's lease, and its view of the others'."""

import asyncio
import contextlib
import functools

from gradientmail.errors import MailboxError, SupersededError
from gradientmail.events import PeerJoined, PeerLeft
from gradientmail.protocol import keys
from gradientmail.protocol.concurrency import each
from gradientmail.protocol.records import Lease
from gradientmail.protocol.sealing import seal
from gradientmail.rounds.roster import RENEWAL
from gradientmail.runtime.context import Context

_IDLE_SECONDS = 60.0
_IDLE_STEPS = 10
_FAREWELL_SECONDS = 3.0

_parse_lease = functools.lru_cache(maxsize=4096)(keys.LeaseKey.parse)


class Presence:
    """Renews the lease, and lists the board, where leases and requests for repairs are posted.

    Attributes:
        requests: What other nodes are asking for, as of the last listing.
    """

    def __init__(self, context: Context, framework: str) -> None:
        self.requests: list[keys.RequestKey] = []
        self._context, self._framework = context, framework
        self._key: keys.LeaseKey | None = None
        self._beats = 0
        self._steps, self._progressed_at = 0, context.now()
        self._listing = asyncio.Lock()
        self._holding: asyncio.Task[None] | None = None
        self._stopped = False

    async def start(self) -> None:
        """Take the lease, and keep it until ``stop`` or a failure."""
        self._progressed_at = self._context.now()
        await self._renew()
        # Not one of the context's tasks: a renewal cut short could land after the deletion.
        self._holding = asyncio.create_task(self._hold())
        await self.refresh(self._context.now())
        self._context.spawn(self._watch())

    async def stop(self) -> None:
        """Drop the lease. If the store does not answer soon, it is left to run out."""
        self._stopped = True
        self._context.pulse.notify()
        if self._holding is not None:
            await asyncio.wait([self._holding], timeout=_FAREWELL_SECONDS)
            self._holding.cancel()

    async def refresh(self, since: float) -> None:
        """Make sure that the roster comes from a listing that began at ``since`` or later."""
        context, roster = self._context, self._context.roster
        async with self._listing:
            if roster.listed_at >= since:
                return
            began, before = context.now(), roster.members
            entries = await context.run.mailbox.list(keys.BOARD)
            leases = {key: entry.tag for entry in entries if (key := _parse_lease(entry.key))}
            roster.observe(leases, began)
            others = (entry.key for entry in entries if not _parse_lease(entry.key))
            self.requests = sorted(filter(None, map(keys.RequestKey.parse, others)))
        if roster.superseded(context.learner, context.incarnation):
            raise superseded(context)
        for learner in sorted((before.keys() ^ roster.members.keys()) - {context.learner}):
            context.emit(PeerLeft(learner) if learner in before else PeerJoined(learner))
        context.pulse.notify()

    async def anyone_has_read(self, round: int, first: str | None) -> bool:
        """Whether the lease of ``first``, or of a few other nodes, shows that round as decided."""
        context = self._context

        others = [key for name, key in context.roster.members.items() if name != context.learner]
        leases = await each(context.run.lease, sorted(others, key=lambda k: k.learner != first)[:3])
        return any(lease is not None and lease.head >= round for lease in leases)

    def _state(self) -> keys.State:
        context, desk = self._context, self._context.desk
        if context.leaving:
            return "leaving"
        if context.specs is None:
            return "serving"
        if desk.steps != self._steps or desk.waiting:
            self._steps, self._progressed_at = desk.steps, context.now()
        allowed = max(_IDLE_SECONDS, _IDLE_STEPS * desk.step_seconds)
        return "training" if context.now() - self._progressed_at < allowed else "idle"

    async def _renew(self) -> None:
        context, state, old = self._context, self._state(), self._key
        if old is None or old.state != state:
            self._key = keys.LeaseKey(
                context.learner,
                context.incarnation,
                self._beats,
                state,
                context.options.closes_rounds,
                round(context.options.lease_seconds * 1000),
            )
        lease = Lease(
            learner=context.learner,
            incarnation=context.incarnation,
            state=state,
            framework=self._framework,
            beat=self._beats,
            head=context.desk.head,
            steps=context.desk.steps,
            pace=context.pace(),
            time=context.clock.wall(),
        )
        self._beats += 1
        await context.run.mailbox.put(str(self._key), seal(str(self._key), lease)[1])
        if old is not None and old != self._key:
            await context.run.mailbox.delete([str(old)])

    async def _hold(self) -> None:
        context = self._context

        def over() -> bool:
            return self._stopped or context.desk.error is not None

        def changed() -> bool:
            return over() or (context.leaving and getattr(self._key, "state", "") != "leaving")

        try:
            while True:
                await context.pulse.until(changed, RENEWAL * context.options.lease_seconds)
                if over():
                    break
                await self._renew()
        except Exception as error:
            context.fail(error)
        with contextlib.suppress(MailboxError):
            await context.run.mailbox.delete([str(self._key)])

    async def _watch(self) -> None:
        """List the board often while a round drags on, and seldom while nothing happens."""
        context, desk = self._context, self._context.desk
        tick, head = context.options.lease_seconds / 5, desk.head
        while True:
            await context.clock.sleep(tick)
            dragging = desk.opened > desk.head == head
            ticks = 1 if dragging else 2 if desk.head > head or desk.opened > desk.head else 8
            head = desk.head
            await self.refresh(context.now() - (ticks - 0.5) * tick)
            await context.run.mailbox.delete([str(key) for key in context.roster.abandoned()])


def superseded(context: Context) -> SupersededError:
    """The error for a node whose id has been taken over."""
    return SupersededError(
        f"Another process joined {context.run.mailbox.url} as {context.learner!r}, and takes this"
        " one's place. Give each live process its own learner_id."
    )
