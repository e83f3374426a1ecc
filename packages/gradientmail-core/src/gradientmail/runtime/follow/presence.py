"""This node's lease, and its view of the others'."""

import asyncio
import contextlib
import functools
from collections.abc import Set

from gradientmail.errors import MailboxError
from gradientmail.events import PeerJoined, PeerLeft
from gradientmail.protocol import keys
from gradientmail.protocol.concurrency import each
from gradientmail.protocol.records import Lease
from gradientmail.protocol.sealing import seal
from gradientmail.rounds.pacing import Pacing
from gradientmail.rounds.roster import RENEWAL, Roster
from gradientmail.runtime.follow.log import Log
from gradientmail.runtime.follow.openings import Openings
from gradientmail.runtime.member import Member
from gradientmail.runtime.tasks import Tasks
from gradientmail.runtime.train.odometer import Odometer

_IDLE_SECONDS = 60.0
_IDLE_STEPS = 10
_FAREWELL_SECONDS = 3.0
# What a first step may need to show in its learner's lease, and a renewal to come or fail to.
_ANNOUNCING_SECONDS = 0.5
_ROLL_CALL_SECONDS = 4.0

_parse_lease = functools.lru_cache(maxsize=4096)(keys.LeaseKey.parse)


class Presence:
    """Renews the lease, and lists the board, where leases and requests for repairs are posted.

    Attributes:
        roster: Who is in the run, as of the last listing.
        requests: What other nodes are asking for, as of the last listing.
        leaving: Whether this node is on its way out.
        flushed: Whether it has no work left, and only waits for the others to finish too.
        hurried: Whether a signal has left it little time for that.
    """

    def __init__(
        self,
        member: Member,
        tasks: Tasks,
        pacing: Pacing,
        roster: Roster,
        log: Log,
        openings: Openings,
        odometer: Odometer,
    ) -> None:
        self.roster = roster
        self.requests: list[keys.RequestKey] = []
        self.leaving = False
        self.hurried = False
        self._member = member
        self._clock = member.clock
        self._mailbox = member.run.mailbox
        self._tasks = tasks
        self._pacing = pacing
        self._log = log
        self._openings = openings
        self._odometer = odometer
        self._key: keys.LeaseKey | None = None
        self._beats = 0
        self._steps = 0
        self._progressed_at = member.clock.now()
        self._listing = asyncio.Lock()
        self._holding: asyncio.Task[None] | None = None
        self.flushed = False
        self._stopped = False
        self._tidy = False

    async def start(self) -> None:
        """Take the lease, and keep it until ``stop`` or a failure."""
        self._progressed_at = self._clock.now()
        await self._renew()
        # Not one of the node's tasks: a renewal cut short could land after the deletion.
        self._holding = asyncio.create_task(self._hold())
        await self.refresh(self._clock.now())
        self._tasks.spawn(self._watch())

    def announce_leaving(self) -> None:
        """Stop counting towards quorums. The lease says so from the next ``notify`` on."""
        self.leaving = True

    def hurry(self) -> None:
        """Note that a signal has come."""
        self.hurried = True
        self._tasks.notify()

    async def outlast_learners(self, exempt: Set[str], timeout: float) -> set[str]:
        """Only close rounds, until no other learner has work to come. Returns those that have."""
        self.flushed = True
        self._tasks.notify()
        began = self._clock.now()
        while True:
            await self.refresh(self._clock.now())
            awaited = self.roster.unfinished() - exempt - {self._member.learner}
            elapsed = self._clock.now() - began
            if not awaited or elapsed >= timeout:
                return awaited
            await self._clock.sleep(min(0.02 + elapsed / 10, 2.0))

    async def stop(self, tidy: bool) -> None:
        """Drop the lease. If the store does not answer soon, it is left to run out.

        If ``tidy``, a sign that this node closed cleanly takes its place.
        """
        self._tidy = tidy
        self._stopped = True
        self._tasks.notify()
        if self._holding is not None:
            await asyncio.wait([self._holding], timeout=_FAREWELL_SECONDS)
            self._holding.cancel()

    async def refresh(self, since: float) -> None:
        """Make sure that the roster comes from a listing that began at ``since`` or later."""
        member = self._member
        roster = self.roster
        async with self._listing:
            if roster.listed_at >= since:
                return
            began = self._clock.now()
            before = roster.members
            entries = await self._mailbox.list(keys.BOARD)
            leases = {key: entry.tag for entry in entries if (key := _parse_lease(entry.key))}
            roster.observe(leases, began)
            others = (entry.key for entry in entries if not _parse_lease(entry.key))
            self.requests = sorted(filter(None, map(keys.RequestKey.parse, others)))
        if roster.superseded(member.learner, member.incarnation):
            raise member.superseded()
        for learner in sorted((before.keys() ^ roster.members.keys()) - {member.learner}):
            member.emit(PeerLeft(learner) if learner in before else PeerJoined(learner))
        self._tasks.notify()

    async def wait_for(self, learners: int, timeout: float) -> int:
        """Wait until so many learners have been in the run at once. Returns how many there are."""
        began = self._clock.now()
        while True:
            await self.refresh(self._clock.now())
            found = sum(lease.state != "serving" for lease in self.roster.members.values())
            elapsed = self._clock.now() - began
            if found >= learners or elapsed >= timeout:
                return found
            await self._clock.sleep(min(0.02 + elapsed / 10, 1.0, timeout - elapsed))

    def take_requests(self) -> list[keys.RequestKey]:
        """The requests, which are then forgotten until the next listing."""
        requests = self.requests
        self.requests = []
        return requests

    async def call_the_roll(self) -> None:
        """Wait a little, if the leases leave it open which other learners have work to come."""
        began = self._clock.now()
        while True:
            elapsed = self._clock.now() - began
            others = self.roster.members.keys() - {self._member.learner}
            new = {
                name for name in self.roster.training() if not self.roster.members[name].has_stepped
            }
            unannounced = others & new and elapsed < _ANNOUNCING_SECONDS
            unproven = others & self.roster.doubtful() and elapsed < _ROLL_CALL_SECONDS
            if not (unannounced or unproven):
                return
            await self._clock.sleep(0.02 + elapsed / 5)
            await self.refresh(self._clock.now())

    async def anyone_has_read(self, round: int, first: str | None) -> bool:
        """Whether the lease of ``first``, or of a few other nodes, shows that round as decided."""
        others = [key for name, key in self.roster.members.items() if name != self._member.learner]
        others.sort(key=lambda key: key.learner != first)
        leases = await each(self._member.run.lease, others[:3])
        return any(lease is not None and lease.head >= round for lease in leases)

    def _state(self) -> keys.State:
        odometer = self._odometer
        if self._member.specs is None or self.flushed:
            return "serving"
        if self.leaving:
            return "leaving"
        if odometer.steps != self._steps or odometer.waiting:
            self._steps = odometer.steps
            self._progressed_at = self._clock.now()
        allowed = max(_IDLE_SECONDS, _IDLE_STEPS * odometer.step_seconds)
        return "training" if self._clock.now() - self._progressed_at < allowed else "idle"

    def _first_step_is_news(self) -> bool:
        return self._odometer.steps > 0 and self._key is not None and self._key.revision % 2 == 1

    async def _renew(self) -> None:
        member = self._member
        state = self._state()
        old = self._key
        if old is None or old.state != state or self._first_step_is_news():
            self._key = keys.LeaseKey(
                member.learner,
                member.incarnation,
                2 * self._beats + (self._odometer.steps == 0),
                state,
                member.options.closes_rounds,
                round(member.options.lease_seconds * 1000),
            )
        lease = Lease(
            learner=member.learner,
            incarnation=member.incarnation,
            state=state,
            framework=member.framework,
            beat=self._beats,
            head=self._log.head,
            steps=self._odometer.steps,
            pace=self._pacing.pace(),
            time=self._clock.wall(),
        )
        self._beats += 1
        await self._mailbox.put(str(self._key), seal(str(self._key), lease)[1])
        if old is not None and old != self._key:
            await self._mailbox.delete([str(old)])

    async def _hold(self) -> None:
        def over() -> bool:
            return self._stopped or self._tasks.error is not None

        def changed() -> bool:
            unannounced = self.leaving and getattr(self._key, "state", "") != self._state()
            return over() or unannounced or self._first_step_is_news()

        try:
            while True:
                await self._tasks.until(changed, RENEWAL * self._member.options.lease_seconds)
                if over():
                    break
                await self._renew()
        except Exception as error:
            self._tasks.fail(error)
        with contextlib.suppress(MailboxError):
            if self._tidy:
                sign = keys.departure(self._member.learner, self._member.incarnation)
                await self._mailbox.put(sign, b"")
            await self._mailbox.delete([str(self._key)])

    async def _watch(self) -> None:
        """List the board often while a round drags on, and seldom while nothing happens."""
        tick = self._member.options.lease_seconds / 5
        head = self._log.head
        while True:
            await self._clock.sleep(tick)
            if self._log.head > head:
                ticks = 2
            elif self._openings.opened > head:
                ticks = 1
            else:
                ticks = 8
            head = self._log.head
            await self.refresh(self._clock.now() - (ticks - 0.5) * tick)
            await self._mailbox.delete([str(key) for key in self.roster.abandoned()])
