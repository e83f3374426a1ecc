"""Following the log: the markers that open rounds, and the records that decide them."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from gradientmail.errors import CorruptObjectError, StalledError
from gradientmail.events import DamageFound, FragmentReset, RoundCommitted, Stalled
from gradientmail.protocol import keys
from gradientmail.protocol.concurrency import each
from gradientmail.protocol.history import History
from gradientmail.protocol.records import Marker, RoundRecord
from gradientmail.rounds import closing
from gradientmail.rounds.timing import LONGEST_POLL
from gradientmail.runtime.context import Context
from gradientmail.runtime.desk import Progress
from gradientmail.runtime.presence import superseded

_REPAIR_LEASES = 3


@dataclass(frozen=True)
class Opening:
    """An open round's marker, and when this node learned of it."""

    marker: Marker
    at: float


class Log(History):
    """Keeps the desk's ``head`` and ``opened`` current, and the recent records at hand.

    Attributes:
        openings: The open rounds.
        called_at: By fragment, when its newest round opened.
        advanced_at: When the head last moved.
        on_open: Called with each round that opens.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context.run, context.setup.exact_backend)
        self.openings: dict[int, Opening] = {}
        self.called_at = [context.now()] * context.run.fragments
        self.advanced_at = context.now()
        self.on_open: Callable[[int], None] = lambda round: None
        self.recent: dict[int, RoundRecord] = {}
        self._context, self._desk = context, context.desk
        self._window = 64 + 4 * context.run.fragments
        self._requested, self._parting = -1, False
        self._opened_at: float | None = None

    async def start(self) -> None:
        """Find the head, and follow it from there."""
        await self._jump(await self._run.head())
        for watch in (self._watch_records, self._watch_markers, self._watch_for_stalls):
            self._context.spawn(watch())

    def request(self, round: int, parting: bool = False) -> None:
        """Open the rounds up to ``round``, unless another node does so first."""
        self._requested, self._parting = max(self._requested, round), parting
        self._context.pulse.notify()

    async def record(self, round: int) -> RoundRecord:
        return self.recent.get(round) or await super().record(round)

    async def insist(self, round: int) -> RoundRecord:
        """A decided round's record. If it is damaged, another node gets time to restore it."""
        context, request = self._context, str(keys.RequestKey("record", round))
        pause, attempts = context.options.lease_seconds / 10, 10 * _REPAIR_LEASES
        for attempt in range(attempts + 1):
            try:
                record = await self.record(round)
                break
            except CorruptObjectError as error:
                if attempt == attempts:
                    await self._run.mailbox.delete([request])
                    raise
                if attempt == 0:
                    context.emit(DamageFound(error.key, error.problem))
                if attempt % 10 == 0:
                    await self._run.mailbox.put(request, b"")
            await context.clock.sleep(pause)
        return record

    async def checksum_before(self, round: int) -> str:
        """What the record of ``round`` must name as its predecessor."""
        return (await self.insist(round - 1)).checksum if round else self._run.manifest.checksum

    async def catch_up(self) -> None:
        """Read the records that exist now."""
        known = self._desk.head
        head = await self._run.head(known)
        if head - known > self._window:
            await self._jump(head)
        else:
            for record in await each(self.insist, range(known + 1, head + 1), 8):
                self.accept(record)

    def accept(self, record: RoundRecord) -> None:
        """Take in the record after the head. Any other is ignored."""
        context, round = self._context, record.round
        if round != self._desk.head + 1:
            return
        before = self.recent[round - 1] if round else self._run.manifest
        if record.previous != before.checksum:
            raise CorruptObjectError(
                keys.record(round - 1) if round else keys.MANIFEST,
                "was replaced after this node read it, so the log no longer continues from it",
            )
        if opening := self.openings.get(round):
            context.latency.add(context.now() - opening.at)
        context.standings.observe(record, context.roster.training())
        for entry in record.participants:
            if entry.learner == context.learner and entry.incarnation > context.incarnation:
                raise superseded(context)
            if entry.parting:
                context.roster.saw_work(entry.learner, context.now())
            elif round > self._desk.called[record.fragment]:
                self._call(round)
        self._advance(record)
        context.emit(_committed(record))
        if record.reset_to is not None:
            context.emit(FragmentReset(round, record.fragment, record.reset_to))

    async def _jump(self, head: int) -> None:
        rounds = range(max(head + 1 - self._run.fragments, 0), head + 1)
        records = await each(self.insist, rounds, 8)
        if head > self._desk.head:
            self.recent = {record.round: record for record in records}
            self.openings = {round: o for round, o in self.openings.items() if round > head}
            for record in records:
                self._advance(record)

    def _advance(self, record: RoundRecord) -> None:
        desk = self._desk
        self.recent[record.round] = record
        self.recent.pop(record.round - self._window, None)
        self.openings.pop(record.round, None)
        self.advanced_at = self._context.now()
        # Every step reaches every fragment in the end, so the fragment that is furthest counts.
        steps, samples = desk.progress.steps, desk.progress.samples
        desk.progress = Progress(
            record.round + 1, max(steps, record.steps), max(samples, record.samples)
        )
        desk.head = max(desk.head, record.round)
        desk.opened = max(desk.opened, desk.head)
        self._context.alert()

    def _call(self, round: int) -> None:
        context, fragment, now = self._context, round % self._run.fragments, self._context.now()
        if round > max(self._desk.called):
            if self._opened_at is not None:
                context.gap.add(now - self._opened_at)
            self._opened_at = now
        self._desk.called[fragment], self.called_at[fragment] = round, now

    async def _watch_records(self) -> None:
        context, desk, streak = self._context, self._desk, 0
        while True:
            round = desk.head + 1
            opening = self.openings.get(round)
            if streak:
                pass
            elif opening:
                delay = context.poll_delay(context.now() - opening.at, context.latency.value)
                if await context.pulse.until(lambda r=round: desk.head >= r, delay):  # type: ignore[misc]
                    continue
            # With no round open this is a mere safeguard, against a marker that was swept.
            elif await context.pulse.until(lambda r=round: desk.opened >= r, 4 * LONGEST_POLL):  # type: ignore[misc]
                continue
            try:
                record = await self._run.record(round)
            except CorruptObjectError:
                record = await self.insist(round)
            if record is not None:
                self.accept(record)
                # Look again at once if the next round is open too, or this one took us by surprise.
                streak = streak + 1 if desk.opened > desk.head or not opening else 0
            overdue = not opening or context.now() - opening.at > context.patience()
            if streak > 2 * self._run.fragments + 4 or (record is None and overdue and not streak):
                await self._look_ahead(round, behind=record is not None)
            if record is None:
                streak = 0

    async def _look_ahead(self, round: int, behind: bool) -> None:
        """Catch up from a long backlog, or from a hole where the record of ``round`` was."""
        if behind or await self._run.decided(round + 1):
            await self.catch_up()

    async def _watch_markers(self) -> None:
        context, desk, began = self._context, self._desk, self._context.now()
        found = True
        while True:
            await context.pulse.until(lambda: desk.opened < desk.head + context.in_flight)
            if not found:
                elapsed = context.now() - (began if self._opened_at is None else self._opened_at)
                delay = context.poll_delay(elapsed, context.expected_gap())
                await context.pulse.until(lambda: self._requested > desk.opened, delay)
            round = desk.opened + 1
            ours = self._requested >= round
            marker = await self._marker(round, ours)
            # After another's marker there may be a backlog. After our own there is none.
            found = marker is not None and marker.opener != context.learner
            if marker is not None and round > desk.opened:
                self.openings[round] = Opening(marker, context.now())
                desk.opened = round
                if not marker.parting:
                    self._call(round)
                self.on_open(round)
                context.alert()

    async def _marker(self, round: int, create: bool) -> Marker | None:
        context, key = self._context, keys.marker(round % self._run.fragments, round)
        try:
            if not create:
                return await self._run.note(key, Marker)
            ranking = closing.rank(round, context.roster, context.standings)
            if context.options.closes_rounds and (self._parting or not ranking):
                ranking = [context.learner]
            closer = ranking[0] if ranking else None
            marker = Marker(opener=context.learner, closer=closer, parting=self._parting)
            return await self._run.decide(key, marker)
        except CorruptObjectError:
            # That a marker exists is all that matters. The rest only saves work.
            return Marker()

    async def _watch_for_stalls(self) -> None:
        """Counts its own ticks, so that a laptop waking up does not find the run stalled."""
        context, desk = self._context, self._desk
        tick = min(context.options.stall_timeout / 4, 2.0)
        head, waited, warned = desk.head, 0.0, 0.0
        while True:
            await context.clock.sleep(tick)
            if desk.head > head or desk.opened == desk.head:
                head, waited, warned = desk.head, 0.0, 0.0
            elif (waited := waited + tick) > context.options.stall_timeout:
                raise StalledError(
                    f"Round {head + 1} of {self._run.mailbox.url} has been open for {waited:.0f} s."
                    " Check that some node closes rounds, and that the others can upload. If"
                    " rounds do take this long, raise Options.stall_timeout."
                )
            elif waited > max(30.0, 2 * context.patience(), 4 * warned):
                warned = waited
                context.emit(Stalled(head + 1, waited))


def _committed(record: RoundRecord) -> RoundCommitted:
    losses = [p.loss for p in record.participants if p.loss is not None and math.isfinite(p.loss)]
    learners = tuple(entry.learner for entry in record.participants)
    loss = statistics.fmean(losses) if losses else None
    return RoundCommitted(record.round, record.fragment, record.version, learners, loss)
