"""Gathering the deltas of one round."""

import math
from collections import Counter

import numpy as np

from gradientmail.codecs import codec_named
from gradientmail.errors import CorruptObjectError
from gradientmail.limits import MAX_LEARNERS
from gradientmail.protocol import keys
from gradientmail.protocol.concurrency import each, together
from gradientmail.protocol.payload import PartReader
from gradientmail.protocol.records import DeltaHeader, Marker, Rejection, RoundRecord
from gradientmail.protocol.sealing import Part, parse
from gradientmail.rounds import screening
from gradientmail.rounds.closing import Tally
from gradientmail.runtime.context import Context
from gradientmail.runtime.merging import Contribution
from gradientmail.runtime.outbox import Delta, Outbox
from gradientmail.runtime.presence import Presence

_LEAVERS_GRACE = 2.0


class Inbox:
    """What a closer has found for a round.

    Attributes:
        accepted: The deltas whose first part is sound.
        rejected: The others.
        seen: Every key that was listed, by the delta that it belongs to.
    """

    def __init__(
        self, context: Context, outbox: Outbox, round: int, earlier: RoundRecord | None
    ) -> None:
        self.accepted: dict[keys.DeltaKey, Contribution] = {}
        self.rejected: dict[keys.DeltaKey, Rejection] = {}
        self.seen: dict[str, keys.DeltaKey] = {}
        self._context, self._outbox, self._round = context, outbox, round
        self._layout = context.run.layouts[round % context.run.fragments]
        self._spent = screening.by_process(earlier.spent if earlier else ())

    async def gather(self, presence: Presence, marker: Marker, opened_at: float) -> None:
        """Wait for the quorum, and then for the punctual learners until grace ends."""
        context, began = self._context, self._context.now()
        deadline = math.inf
        while True:
            await together(self._look(), presence.refresh(began))
            tally, now = self._tally(marker), context.now()
            if not tally.quorate(context.algorithm.quorum):
                deadline = math.inf
            elif deadline == math.inf:
                # Until lags have been measured, the time that the quorum took is the best hint.
                hint = (
                    0.0 if context.standings.typical.lag or context.lag.value else now - opened_at
                )
                deadline = now + max(context.grace(), hint)
            if context.leaving and deadline < math.inf:
                deadline = min(deadline, now + _LEAVERS_GRACE)
            if now >= deadline or (deadline < math.inf and tally.complete):
                return
            delay = context.poll_delay(now - opened_at, context.standings.typical.lag)
            await self._pause(min(delay, deadline - now))

    def reject(self, key: keys.DeltaKey, reason: str, damaged: bool) -> None:
        """Leave a delta out, and say why in the record."""
        self.accepted.pop(key, None)
        self.rejected[key] = Rejection(
            learner=key.learner,
            incarnation=key.incarnation,
            sequence=key.sequence,
            reason=reason[:400],
            damaged=damaged,
        )

    def litter(self) -> list[str]:
        """The objects that nobody needs once this round's record lists what is here."""
        round, listed = self._round, self.accepted.keys() | self.rejected.keys()
        return [
            name
            for name, key in self.seen.items()
            if key in listed or key.until <= round or screening.settled(key, round, self._spent)
        ]

    async def _pause(self, seconds: float) -> None:
        """Wait, unless this node's own part in the round changes, or a peer comes or goes."""
        context = self._context
        own, leaving, members = self._own(), context.leaving, context.roster.members
        await context.pulse.until(
            lambda: (
                self._own() is not own
                or context.leaving != leaving
                or context.roster.members != members
            ),
            seconds,
        )

    def _own(self) -> Delta | None:
        """This node's delta. A leaver need not wait for its upload, as it is about to close."""
        delta = self._outbox.outstanding.get(self._layout.index)
        return delta if delta and (delta.stored or self._context.leaving) else None

    def _tally(self, marker: Marker) -> Tally:
        context = self._context
        arrived = {key.learner for key in (*self.accepted, *self.rejected)}
        leavers = {name for name, key in context.roster.members.items() if key.state == "leaving"}
        parting = any(contribution.header.parting for contribution in self.accepted.values())
        training = context.roster.training() - ({context.learner} if context.leaving else set())
        grace = context.grace()
        punctual = {name for name in training if context.standings.punctual(name, grace)}
        return Tally(
            arrived=arrived,
            training=training,
            punctual=set() if marker.parting else punctual,
            waived=marker.parting or context.leaving or parting or bool(arrived & leavers),
        )

    async def _look(self) -> None:
        entries = await self._context.run.mailbox.list(keys.folder("deltas", self._layout.index))
        sizes: Counter[keys.DeltaKey] = Counter()
        whole = set()
        for entry in entries:
            if key := keys.DeltaKey.parse(entry.key):
                self.seen[entry.key] = key
                sizes[key] += entry.size
                if entry.key == keys.part(key.stem, 0):
                    whole.add(key)
        if own := self._own():
            whole.add(own.key)
            sizes[own.key] = sizes[own.key] or own.payload.size
            self.seen.update(dict.fromkeys(self._layout.keys(own.key.stem), own.key))
        fresh = [
            key
            for key in sorted(whole - self.accepted.keys() - self.rejected.keys())
            if key.round <= self._round and not screening.settled(key, self._round, self._spent)
        ]
        room = MAX_LEARNERS - len(self.accepted) - len(self.rejected)
        await each(lambda key: self._read(key, sizes[key]), fresh[:room], 16)

    async def _read(self, key: keys.DeltaKey, size: int) -> None:
        run, layout, name = self._context.run, self._layout, keys.part(key.stem, 0)
        own = self._outbox.outstanding.get(layout.index)

        async def part(index: int) -> Part:
            if own and own.key == key:
                return own.payload.parts[index]
            return await run.part(key.stem, layout, index)

        async def reader(index: int) -> PartReader:
            return PartReader(keys.part(key.stem, index), header.codec, await part(index))

        try:
            first = await part(0)
        except CorruptObjectError as error:
            return self.reject(key, str(error), damaged=True)
        try:
            header = own.header if own and own.key == key else parse(name, first.note, DeltaHeader)
            opened = PartReader(name, header.codec, first)
            buffers = opened.buffers(layout)
        except CorruptObjectError as error:
            return self.reject(key, str(error), damaged=False)
        codec = codec_named(self._context.algorithm.codec)
        allowed = ("fp32",) if header.absolute else (codec.name, codec.parting_codec)
        if len(header.norms) != len(layout.pieces) or header.codec not in allowed:
            return self.reject(key, "its header does not fit the run", damaged=False)
        for buffer, values in buffers.items():
            if not np.isfinite(values).all():
                return self.reject(key, f"{buffer} is not finite", damaged=False)
        self.accepted[key] = Contribution(key, header, size, opened, buffers, reader)
        return None
