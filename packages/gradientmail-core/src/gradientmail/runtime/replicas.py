"""Keeping each fragment's replica at the head of the log."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext

from gradientmail.errors import CorruptObjectError
from gradientmail.events import DamageFound
from gradientmail.protocol import keys
from gradientmail.protocol.replica import Replica
from gradientmail.rounds.roster import REPAIR_LEASES
from gradientmail.rounds.timing import Recent
from gradientmail.runtime.context import Context
from gradientmail.runtime.corrections import Correction, anchor_of
from gradientmail.runtime.keeper import keyframe_period
from gradientmail.runtime.log import Log
from gradientmail.runtime.outbox import Outbox


class Replicas:
    """Applies each record's update, and leaves the trainer a correction.

    Attributes:
        held: By fragment, the newest version that this node has.
        lost: The fragments whose next version nobody has supplied, with the damage.
    """

    def __init__(self, context: Context, log: Log, outbox: Outbox) -> None:
        self.held: dict[int, Replica] = {}
        self.lost: dict[int, CorruptObjectError] = {}
        self._context, self._log, self._outbox = context, log, outbox
        # A version in the making costs as much memory as the one it replaces. Large ones take
        # turns, and hide the latency behind their own parts. Small ones hide it behind each other.
        self._at_once = 1 if context.large else 4
        self._turns = asyncio.Semaphore(self._at_once)
        self._seconds = Recent()
        self._handed_over = False

    def start(self, founding: list[Replica]) -> None:
        """Follow every fragment, from a keyframe or from the founder's own version 0."""
        self.held.update(enumerate(founding))
        for fragment in range(self._context.run.fragments):
            self._context.spawn(self._follow(fragment))

    def reached(self, fragment: int, head: int) -> bool:
        """Whether the fragment's replica holds every round up to ``head``."""
        replica = self.held.get(fragment)
        return replica is not None and replica.version >= self._context.run.version_at(
            fragment, head
        )

    async def reach(self, head: int) -> None:
        """Wait until each replica holds the rounds up to ``head``, or all of them that it can."""
        fragments = range(self._context.run.fragments)
        await self._context.pulse.until(
            lambda: all(self.reached(index, head) or index in self.lost for index in fragments)
        )

    def hand_over(self) -> list[Replica]:
        """The anchors for a trainer that copies the newest commit. Corrections start from them."""
        self._handed_over = True
        return [anchor_of(self.held[fragment]) for fragment in sorted(self.held)]

    async def _follow(self, fragment: int) -> None:
        context = self._context
        while True:
            await context.pulse.until(lambda: not self.reached(fragment, context.desk.head))
            try:
                async with self._turns, self._room():
                    await self._adopt(await self._next(fragment))
                    await self._let_trainer_take(fragment)
            except _OutOfReach as failure:
                await self._recover(fragment, failure.damage)

    def _room(self) -> AbstractAsyncContextManager[None]:
        return self._context.merging if self._context.cramped else nullcontext()

    async def _let_trainer_take(self, fragment: int) -> None:
        """Give a trainer that keeps up a step to free this correction, before making another."""
        desk, before = self._context.desk, self._context.desk.released
        if self._at_once == 1 and list(desk.corrections) == [fragment]:
            seconds = min(2 * desk.step_seconds, self._context.expected_gap() / 2)
            await self._context.pulse.until(lambda: desk.released > before, seconds)

    async def _next(self, fragment: int) -> Replica:
        context, run = self._context, self._context.run
        held = self.held.get(fragment)
        version, began = -1 if held is None else held.version, context.now()
        newest = run.version_at(fragment, context.desk.head)
        try:
            if held is not None and newest - version <= keyframe_period(context, fragment):
                replica = await self._log.successor(held)
                if fragment not in context.desk.stuck and newest - version > 2:
                    self._seconds.add(context.now() - began)
                    self._outbox.warn_of_overload(self._seconds.value / self._at_once)
                return replica
            damage: CorruptObjectError = run.no_keyframe(fragment)
        except CorruptObjectError as error:
            held, damage = None, error
        try:
            if jumped := await self._log.keyframe(fragment, version + 1, newest):
                return jumped
        except CorruptObjectError as error:
            damage = error if version < 0 else damage
        try:
            if held is not None:
                return await self._log.successor(held)
        except CorruptObjectError as error:
            damage = error
        raise _OutOfReach(damage)

    async def _adopt(self, replica: Replica) -> None:
        context, desk, fragment = self._context, self._context.desk, replica.layout.index
        base = anchor_of(self.held[fragment]) if self._handed_over else None
        settlement = await self._outbox.settle(base, replica) if base else None
        self.held[fragment] = replica
        self.lost.pop(fragment, None)
        desk.stuck.discard(fragment)
        context.pulse.notify()
        if base is not None and context.specs is not None:
            # A correction that the trainer has not taken is replaced. The arithmetic is then left
            # to the trainer, so that one that is busy elsewhere does not pile up arrays.
            if untaken := desk.corrections.pop(fragment, None):
                settlement = settlement or untaken.settlement
                correction = Correction(untaken.base, anchor_of(replica), settlement)
            else:
                correction = Correction(base, anchor_of(replica), settlement)
                correction = await asyncio.to_thread(correction.prepare, context.specs)
            desk.corrections[fragment] = correction
        context.alert()

    async def _recover(self, fragment: int, damage: CorruptObjectError) -> None:
        """Ask for a keyframe until one comes: from a node that holds the version, or by a reset."""
        context, run = self._context, self._context.run
        # The update may just have been swept, in a run that has moved on.
        await self._log.catch_up()
        held = self.held.get(fragment)
        wanted = held.version + 1 if held else run.version_at(fragment, context.desk.head)
        request = str(keys.RequestKey("keyframe", run.round_of(fragment, wanted)))
        pause, waited = context.options.lease_seconds / 5, 0.0
        while True:
            try:
                async with self._turns:
                    return await self._adopt(await self._next(fragment))
            except _OutOfReach:
                pass
            if not waited:
                context.desk.stuck.add(fragment)
                context.emit(DamageFound(damage.key, damage.problem))
            # A keyframe weighs up to twice as many deltas as there are versions between two.
            upload = context.standings.typical.upload * keyframe_period(context, fragment)
            if waited > REPAIR_LEASES * context.options.lease_seconds + 2 * upload:
                if held is None:
                    raise damage
                self.lost[fragment] = damage
            context.alert()
            await run.mailbox.put(request, b"")
            await context.clock.sleep(pause)
            waited += pause


class _OutOfReach(Exception):
    def __init__(self, damage: CorruptObjectError) -> None:
        self.damage = damage
