"""Following the records."""

from gradientmail.errors import CorruptObjectError
from gradientmail.events import DamageFound, FragmentReset, RoundCommitted
from gradientmail.protocol import keys
from gradientmail.protocol.concurrency import each
from gradientmail.protocol.history import History
from gradientmail.protocol.layout import Layout
from gradientmail.protocol.payload import Payload
from gradientmail.protocol.records import RoundRecord, Update, mean_loss
from gradientmail.rounds.roster import REPAIR_LEASES
from gradientmail.rounds.timing import LONGEST_POLL, record_poll_delay
from gradientmail.runtime.context import Context
from gradientmail.runtime.desk import Progress
from gradientmail.runtime.openings import Openings
from gradientmail.runtime.presence import superseded


class Log(History):
    """Keeps the desk's ``head`` current.

    Attributes:
        recent: The newest records, which spare requests and can mend the store.
        own_updates: By fragment, a few updates that this node made, until they are applied.
        advanced_at: When the head last moved.
    """

    def __init__(self, context: Context, openings: Openings) -> None:
        super().__init__(context.run, context.setup.exact_backend)
        self.recent: dict[int, RoundRecord] = {}
        self.own_updates: dict[int, Payload] = {}
        self.advanced_at = context.now()
        self._context, self._desk, self._openings = context, context.desk, openings
        self._window = 64 + 4 * context.run.fragments
        self._clock_offset = -context.now()

    async def start(self) -> None:
        """Find the head, and follow it from there."""
        await self._jump(await self._run.head())
        self._context.spawn(self._watch())

    def elapsed(self) -> float:
        """The run's clock: no record that this node has read is from its future."""
        return max(self._context.now() + self._clock_offset, 0.0)

    async def record(self, round: int) -> RoundRecord:
        return self.recent.get(round) or await super().record(round)

    async def update(self, layout: Layout, update: Update) -> Payload:
        own = self.own_updates.pop(layout.index, None)
        return own if own and own.stem == update.stem else await super().update(layout, update)

    async def insist(self, round: int) -> RoundRecord:
        """A decided round's record. If it is damaged, another node gets time to restore it."""
        context, request, attempt = self._context, str(keys.RequestKey("record", round)), 0
        while True:
            try:
                return await self.record(round)
            except CorruptObjectError as error:
                if attempt == 10 * REPAIR_LEASES:
                    await self._run.mailbox.delete([request])
                    raise
                if attempt == 0:
                    context.emit(DamageFound(error.key, error.problem))
            if attempt % 10 == 0:
                await self._run.mailbox.put(request, b"")
            await context.clock.sleep(context.options.lease_seconds / 10)
            attempt += 1

    async def catch_up(self) -> None:
        """Read the records that exist now, or only the last of them if they are many."""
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
        for entry in record.participants:
            if entry.learner == context.learner and entry.incarnation > context.incarnation:
                raise superseded(context)
            if entry.parting:
                context.roster.saw_work(entry.learner, context.now())
            else:
                self._openings.call(round)
        self._advance(record)
        context.emit(_committed(record))
        if record.reset_to is not None:
            context.emit(FragmentReset(round, record.fragment, record.reset_to))

    async def _jump(self, head: int) -> None:
        rounds = range(max(head + 1 - self._run.fragments, 0), head + 1)
        records = await each(self.insist, rounds, 8)
        if head > self._desk.head:
            self.recent.clear()
            for record in records:
                self._advance(record)

    def _advance(self, record: RoundRecord) -> None:
        context, desk, still_open = self._context, self._desk, self._openings.open
        self.recent[record.round] = record
        self.recent.pop(record.round - self._window, None)
        for round in [round for round in still_open if round <= record.round]:
            del still_open[round]
        self.advanced_at = context.now()
        self._clock_offset = max(self._clock_offset, record.elapsed - context.now())
        context.latency.add(record.seconds)
        context.standings.observe(record, context.roster.training())
        # Every step reaches every fragment in the end, so the fragment that is furthest counts.
        steps, samples = desk.progress.steps, desk.progress.samples
        desk.progress = Progress(
            record.round + 1, max(steps, record.steps), max(samples, record.samples)
        )
        desk.head = max(desk.head, record.round)
        desk.opened = max(desk.opened, desk.head)
        context.alert()

    async def _watch(self) -> None:
        context, surprises, looked_for = self._context, 0, -1
        while True:
            round = self._desk.head + 1
            opening = self._openings.open.get(round)
            hurried = surprises or (opening and opening.backlog and looked_for < round)
            if not hurried and await self._overtaken_while_waiting(round):
                continue
            looked_for = round
            try:
                record = await self._run.record(round)
            except CorruptObjectError:
                record = await self.insist(round)
            if record is not None:
                self.accept(record)
            overdue = opening is None or context.now() - opening.at > context.patience()
            if record is None and overdue and not surprises and await self._run.decided(round + 1):
                # The record was there, and has been deleted.
                await self.catch_up()
            # A record that came without a marker, or after its time, hints at a backlog.
            surprises = surprises + 1 if record and overdue else 0
            if surprises > 4:
                await self.catch_up()
                surprises = 0

    async def _overtaken_while_waiting(self, round: int) -> bool:
        """Wait until the record is worth a look. True if there is other news first."""
        context, desk = self._context, self._desk
        if (opening := self._openings.open.get(round)) is None:
            # With no round open, looking is a mere safeguard against a marker that was swept.
            return await context.pulse.until(lambda: desk.opened >= round, 4 * LONGEST_POLL)
        now, gap = context.now(), context.expected_gap()
        delay = context.setup.poll_interval or record_poll_delay(
            now - opening.at, now - self.advanced_at, context.latency.value, gap
        )
        return await context.pulse.until(lambda: desk.head >= round, delay)


def _committed(record: RoundRecord) -> RoundCommitted:
    learners = tuple(entry.learner for entry in record.participants)
    loss = mean_loss(record.participants)
    return RoundCommitted(record.round, record.fragment, record.version, learners, loss)
