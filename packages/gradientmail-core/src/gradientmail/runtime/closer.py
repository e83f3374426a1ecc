"""Closing rounds: waiting for this node's turn, and committing a proposal."""

import math

from gradientmail.protocol.replica import Replica
from gradientmail.rounds import closing
from gradientmail.runtime.context import Context
from gradientmail.runtime.inbox import Inbox
from gradientmail.runtime.keeper import Keeper
from gradientmail.runtime.log import Log
from gradientmail.runtime.openings import Opening
from gradientmail.runtime.outbox import Outbox
from gradientmail.runtime.presence import Presence
from gradientmail.runtime.proposal import Proposal, propose, unchanged
from gradientmail.runtime.replicas import Replicas

# Updates that a closer may hold before their commits, and again before their replays.
_AT_ONCE = 2


class Closer:
    """Stands by for every open round. Only creating the record decides one, so closers may race.

    Attributes:
        claimed: A leaver closes the rounds up to this one itself.
    """

    def __init__(
        self,
        context: Context,
        log: Log,
        presence: Presence,
        outbox: Outbox,
        replicas: Replicas,
        keeper: Keeper,
    ) -> None:
        self.claimed = -1
        self._context, self._log, self._presence = context, log, presence
        self._outbox, self._replicas, self._keeper = outbox, replicas, keeper
        self._closing: set[int] = set()

    @property
    def idle(self) -> bool:
        """Whether nothing remains to do for the rounds that this node has committed."""
        return all(round > self._context.desk.head for round in self._closing)

    def tend(self, round: int, opening: Opening) -> None:
        """Close a round that has opened, should that fall to this node."""
        self._context.spawn(self._tend(round, opening))

    async def _tend(self, round: int, opening: Opening) -> None:
        context = self._context
        try:
            proposal = await context.pulse.unless(
                lambda: context.desk.head >= round, self._prepare(round, opening)
            )
            if proposal is not None:
                await self._commit(proposal)
        finally:
            self._closing.discard(round)
            context.pulse.notify()

    async def _prepare(self, round: int, opening: Opening) -> Proposal | None:
        context, replicas, run = self._context, self._replicas, self._context.run
        fragment, tick = round % run.fragments, context.options.lease_seconds / 10
        while (wait := self._wait_for_turn(round, opening)) > 0:
            await context.pulse.until(lambda: round <= self.claimed, min(wait, tick))
        self._closing.add(round)
        await context.pulse.until(
            lambda: replicas.reached(fragment, round - 1) or fragment in replicas.lost
        )
        earlier = await self._log.insist(round - run.fragments) if round >= run.fragments else None
        replica = replicas.held[fragment]
        proposal = unchanged(context, replica, round, earlier)
        if not replicas.reached(fragment, round - 1):
            proposal = await self._reset(proposal, replica)
        else:
            if context.cramped:
                await context.pulse.until(lambda: all(r >= round for r in self._closing))
            inbox = Inbox(context, self._outbox, round, earlier)
            await inbox.gather(self._presence, opening.marker, opening.at)
            # Each proposal holds its update until its turn in the log comes.
            await context.pulse.until(lambda: sum(r < round for r in self._closing) < _AT_ONCE)
            proposal = await propose(context, proposal, replica, inbox)
        proposal = proposal.amended(seconds=context.now() - opening.at)
        await context.pulse.until(lambda: context.desk.head >= round - 1)
        if await self._was_decided(round, opening):
            self._log.accept(await self._log.insist(round))
            return None
        return proposal

    def _wait_for_turn(self, round: int, opening: Opening) -> float:
        context, named = self._context, opening.marker.closer
        if named == context.learner or round <= self.claimed:
            return 0.0
        gone = context.roster.listed_at > opening.at and named not in context.roster.members
        ahead = 0 if gone or named is None else 1
        # Nobody is late with a round while the one before it is open.
        next_up = context.desk.head == round - 1
        waited = context.now() - max(opening.at, self._log.advanced_at) if next_up else 0.0
        if ahead and waited < context.patience():
            return context.patience() - waited
        ranking = closing.rank(round, context.roster, context.standings)
        others = [name for name in ranking if name != named]
        ahead += others.index(context.learner) if context.learner in others else len(others)
        # The queue gets faster as it goes, so that a run of silent candidates cannot stall a round.
        return math.log2(1 + ahead) * context.patience() - waited

    async def _was_decided(self, round: int, opening: Opening) -> bool:
        """Whether the round has had a record, which may be gone. Filling that hole would fork."""
        context, named = self._context, opening.marker.closer
        punctual = context.now() - opening.at < context.patience()
        if punctual and named == context.learner:
            return False
        return await context.run.decided(round + 1) or await self._presence.anyone_has_read(
            round, named
        )

    async def _reset(self, blank: Proposal, held: Replica) -> Proposal:
        """Go back to the last version that can be rebuilt. Its keyframe must precede the record."""
        run, version, replica = (
            self._context.run,
            held.version,
            held.renumbered(blank.record.version),
        )
        await run.upload(replica.theta.key, replica.keyframe())
        then = (
            await self._log.insist(run.round_of(replica.layout.index, version)) if version else None
        )
        steps, samples = (then.steps, then.samples) if then else (0, 0)
        return blank.amended(reset_to=version, steps=steps, samples=samples)

    async def _commit(self, proposal: Proposal) -> None:
        context, log, round = self._context, self._log, proposal.record.round
        before = log.recent.get(round - 1)
        if context.desk.head >= round:
            return
        previous, time = (before or context.run.manifest).checksum, context.clock.wall()
        record = proposal.amended(previous=previous, elapsed=log.elapsed(), time=time).record
        # Keeping it spares a download, but a backlog of replays must not pile them up.
        if proposal.payload and len(log.own_updates) < _AT_ONCE:
            log.own_updates[record.fragment] = proposal.payload
        stored, won = await context.run.commit(record)
        log.accept(stored)
        if won:
            self._keeper.consider(record.fragment, record.version)
            await context.run.mailbox.delete(proposal.litter)
        elif record.update:
            log.own_updates.pop(record.fragment, None)
            layout = context.run.layouts[record.fragment]
            await context.run.mailbox.delete(layout.keys(record.update.stem))
