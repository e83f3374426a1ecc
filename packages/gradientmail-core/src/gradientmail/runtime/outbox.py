"""A learner's deltas, from draft to settlement."""

import asyncio
import itertools
import math
from dataclasses import dataclass

import msgspec

from gradientmail.errors import DivergedError, GradientMailError
from gradientmail.events import DeltaRejected, DeltaSent, FallingBehind
from gradientmail.protocol import keys
from gradientmail.protocol.payload import Payload
from gradientmail.protocol.records import DeltaHeader, Participant, Rejection
from gradientmail.protocol.replica import Replica
from gradientmail.protocol.sealing import Part
from gradientmail.rounds.advice import advise
from gradientmail.runtime.context import Context
from gradientmail.runtime.corrections import Settlement
from gradientmail.runtime.desk import Draft
from gradientmail.runtime.encoding import Encoder
from gradientmail.runtime.log import Log

_LIFETIME = 4
_REJECTIONS = 3


@dataclass
class Delta:
    """An outstanding delta. With error feedback, its ``work`` is more than its ``payload``."""

    key: keys.DeltaKey
    header: DeltaHeader
    payload: Payload
    work: Payload
    stored: bool = False


class Outbox:
    """Uploads deltas, and settles them. A fragment has at most one outstanding delta."""

    def __init__(self, context: Context, log: Log) -> None:
        self.outstanding: dict[int, Delta] = {}
        self._context, self._log = context, log
        self._sequence = itertools.count()
        self._encoder = Encoder(context)
        self._rejections = [0] * context.run.fragments
        self._lifetimes = [_LIFETIME] * context.run.fragments
        self._advised_at = -math.inf

    def send(self, draft: Draft) -> None:
        """Turn a draft into a delta, and keep that in the mailbox until it is settled."""
        self._context.spawn(self._send([draft]))

    async def lay_out_blank(self) -> None:
        """Leave the trainer the array for its next draft. There is one, which bounds memory."""
        context = self._context
        largest = max(context.run.layouts, key=lambda layout: layout.size)
        context.desk.blank = await asyncio.to_thread(largest.pool.touched, largest.size)
        context.alert()

    async def settle(self, before: Replica, after: Replica) -> Settlement | None:
        """What the rounds between two versions made of the fragment's delta, if anything."""
        run, fragment = self._context.run, after.layout.index
        if (delta := self.outstanding.get(fragment)) is None:
            return None
        first = max(run.round_of(fragment, before.version + 1), delta.key.round)
        last = run.round_of(fragment, after.version)
        for round in range(first, last + 1, run.fragments):
            record = await self._log.insist(round)
            if (outcome := record.outcome(delta.key)) is None:
                continue
            reset_to = (await self._log.insist(last)).reset_to
            del self.outstanding[fragment]
            self._context.desk.uploading.discard(fragment)
            if isinstance(outcome, Rejection):
                return self._rejected(round, fragment, outcome)
            if not isinstance(outcome, Participant):
                self._expired(delta)
            elif reset_to is None or reset_to >= record.version:
                return await self._listed(round, delta)
            return Settlement(round)
        return None

    def warn_of_overload(self, seconds: float) -> None:
        """Advise the user, now and then, if one transfer of ``seconds`` overloads the link."""
        context, algorithm = self._context, self._context.algorithm
        gap = context.expected_gap()
        if seconds > max(gap, 1.0) and gap and context.now() > self._advised_at + 600:
            self._advised_at = context.now()
            context.emit(
                FallingBehind(advise(algorithm.codec, algorithm.sync_every, seconds / gap))
            )

    async def _send(self, drafts: list[Draft]) -> None:
        # The draft comes in a list, so that this frame does not keep its arrays alive.
        context, fragment = self._context, drafts[0].anchor.layout.index
        wanted_at = drafts[0].wanted_at
        delta = self.outstanding[fragment] = await self._address(drafts.pop())
        context.spawn(self.lay_out_blank())
        context.pulse.notify()
        await context.pulse.unless(
            lambda: self.outstanding.get(fragment) is not delta, self._deliver(delta, wanted_at)
        )

    async def _address(self, draft: Draft) -> Delta:
        context, run, fragment = self._context, self._context.run, draft.anchor.layout.index
        cohort = len(context.roster.cohort(draft.begun) | {context.learner}) if draft.parting else 1
        round = run.next_round(fragment, context.desk.head)
        # Subtracting and adding back does not give the same bytes, so a lone leaver sends weights.
        # They mean nothing against another version, so they expire with this round.
        absolute = draft.parting and cohort == 1
        absolute &= round == run.round_of(fragment, draft.anchor.version + 1)
        header, payload, work = await asyncio.to_thread(
            self._encoder.encode, draft, cohort, absolute
        )
        if not absolute:
            round = run.next_round(fragment, context.desk.head)
        until = round if absolute else round + (self._lifetimes[fragment] - 1) * run.fragments
        key = keys.DeltaKey(
            context.learner, context.incarnation, next(self._sequence), fragment, round, until
        )
        return Delta(key, header, payload, work)

    async def _deliver(self, delta: Delta, wanted_at: float) -> None:
        context, key, began = self._context, delta.key, self._context.now()
        first, *rest = delta.payload.parts
        parts = [Part(first.arrays, msgspec.json.encode(delta.header).decode()), *rest]
        await context.run.upload(key.stem, parts)
        seconds, delta.stored = context.now() - began, True
        context.upload.add(seconds)
        # A learner notices a round only at its next step.
        context.lag.add(context.desk.step_seconds + context.now() - wanted_at)
        context.desk.uploading.discard(key.fragment)
        context.alert()
        size = delta.payload.size
        context.emit(DeltaSent(key.round, key.fragment, delta.header.steps, size, seconds))
        # Two uploads share the link, so each takes twice what it would alone.
        self.warn_of_overload(context.upload.value / 2)
        # If the delta is deleted, a quorum could wait for it for ever.
        while True:
            head = context.desk.head
            await context.clock.sleep(2 * context.patience())
            if context.desk.opened > head == context.desk.head:
                listed = await context.run.mailbox.list(keys.folder("deltas", key.fragment))
                present = keys.part(key.stem, 0) in {entry.key for entry in listed}
                if not present and head + 1 == context.run.next_round(key.fragment, head):
                    await context.run.upload(key.stem, parts)

    async def _listed(self, round: int, delta: Delta) -> Settlement:
        fragment = delta.key.fragment
        self._rejections[fragment] = 0
        if delta.header.parting:
            return Settlement(round, committed=True, keep=0.0)
        if delta.work is not delta.payload:
            await asyncio.to_thread(self._encoder.feed_back, delta.work, delta.payload)
        return Settlement.listed(round, self._context.algorithm, delta.work)

    def _expired(self, delta: Delta) -> None:
        if not delta.stored and not delta.header.absolute:
            self._lifetimes[delta.key.fragment] *= 2
            cycle = self._context.expected_gap() * self._context.run.fragments
            self.warn_of_overload(cycle * self._lifetimes[delta.key.fragment] / 4)

    def _rejected(self, round: int, fragment: int, rejection: Rejection) -> Settlement:
        self._context.emit(DeltaRejected(round, fragment, rejection.reason))
        self._rejections[fragment] += 1
        if self._rejections[fragment] >= _REJECTIONS:
            cure = (
                "this node's link and disk" if rejection.damaged else "its learning rate and data"
            )
            raise (GradientMailError if rejection.damaged else DivergedError)(
                f"{_REJECTIONS} deltas in a row from {self._context.learner!r} were rejected, the"
                f" last in round {round}: {rejection.reason!r}. Check {cure}."
            )
        if rejection.damaged:
            return Settlement(round)
        # Unless the weights go back to the commit, the bad work returns with every delta.
        self._encoder.forget(fragment)
        return Settlement(round, keep=0.0)
