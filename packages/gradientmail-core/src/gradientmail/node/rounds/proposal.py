"""Turning a round's deltas into an update and a record."""

import asyncio
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from gradientmail.algorithms import Merge
from gradientmail.algorithms.policy import RoundPlan, Work, plan_round
from gradientmail.backends import Backend, NumpyBackend
from gradientmail.concurrency.tasks import on_worker, together
from gradientmail.errors import CorruptObjectError, DivergedError
from gradientmail.format import chain, keys
from gradientmail.format.buffers import Buffers
from gradientmail.format.payload import PartReader, Payload, norms_of
from gradientmail.format.records import Participant, RoundRecord, Steering, Update
from gradientmail.format.replica import Replica
from gradientmail.format.state import RunState
from gradientmail.node.fleet import outliers
from gradientmail.node.log.log import Log
from gradientmail.node.member import Member
from gradientmail.node.rounds import screening
from gradientmail.node.rounds.ages import Past
from gradientmail.node.rounds.boosting import with_boost
from gradientmail.node.rounds.inbox import Inbox
from gradientmail.node.rounds.merging import Contribution, Merger, UnusableError, merge_buffers
from gradientmail.serialization import Floats
from gradientmail.store import blobs
from gradientmail.store.run import Run


@dataclass(frozen=True)
class Proposal:
    """A record that lacks only its place in the chain, its update, and what it makes needless.

    Attributes:
        merged_under: The state whose settings the merge followed.
        ordered: The newest order that its closer has found.
    """

    record: RoundRecord
    payload: Payload | None = None
    litter: Sequence[str] = ()
    merged_under: RunState | None = None
    ordered: Steering = dataclasses.field(default_factory=Steering)

    def amended(self, **fields: object) -> Self:
        """The same proposal, with these fields of its record replaced."""
        return dataclasses.replace(self, record=msgspec.structs.replace(self.record, **fields))


async def propose(
    member: Member,
    blank: Proposal,
    replica: Replica,
    inbox: Inbox,
    log: Log,
    foresee: Callable[[Replica], None],
) -> Proposal:
    """Merge what is sound in the inbox onto ``replica``, and upload the update.

    Args:
        foresee: Takes the version that the record would commit.
    """
    oldest = min((delta.basis for delta in inbox.accepted.values()), default=replica.version)
    past = await Past.read(member.run, log, replica, oldest)
    expected = _expected(member, replica.layout.index, inbox)
    state = log.state
    if replica.file:
        await asyncio.to_thread(replica.check)
    record = blank.record
    algorithm = state.algorithm
    merge = algorithm.merger
    payload = None
    stem = keys.update(record.fragment, record.round, member.learner, member.incarnation)
    await screening.reject_unwelcome(member, state, inbox)
    exact = await _resolve_absolute(replica, inbox)
    usual_rate = await screening.check_scales(member, replica, inbox, record)
    while deltas := [inbox.accepted[key] for key in sorted(inbox.accepted)]:
        work = [_work(delta, past, algorithm.sync_every) for delta in deltas]
        coming = expected - {key.learner for key in inbox.rejected}
        plan = plan_round(work, algorithm, coming, usual_rate, inbox.earlier_learners)
        plan, booster = await with_boost(plan, deltas, replica, state, record)
        try:
            async with member.room_to_merge():
                buffers = await merge_buffers(replica, deltas, inbox.buffers, work, plan)
                merger = Merger(
                    member.backend, merge, replica, deltas, plan.weights, plan.scales, booster
                )
                merged = await merger.run()
                opposition = merger.opposition() if not any(one.stale for one in work) else None
                del merger
                if booster:
                    plan = plan.with_momentum(booster.momentum_share)
                weights = None if plan.step else exact[deltas[0].key]
                update, payload = await on_worker(
                    _encode, member.backend, merge, plan, replica, merged, weights, buffers, stem
                )
                del merged
        except UnusableError as error:
            inbox.reject(error.contribution.key, error.reason, error.damaged)
            continue
        backend = member.replaying_backend(state.steering)
        digesting = _digest(backend, replica, payload, plan, foresee)
        digest, _ = await together(digesting, blobs.upload(member.run.mailbox, stem, payload.parts))
        participants = _participants(member.run, record.round, deltas, work, plan)
        record = msgspec.structs.replace(
            record,
            digest=digest,
            update=update,
            participants=participants,
            scale=outliers.next_scale(record.scale, _healthy_rates(deltas, plan)),
            opposition=opposition,
            boost=booster.after if booster else record.boost,
            steps=record.steps + sum(delta.header.steps for delta in deltas),
            samples=record.samples + sum(delta.header.samples for delta in deltas),
            tally=chain.tallied(record.tally, participants),
        )
        break
    record = msgspec.structs.replace(
        record,
        rejected=tuple(inbox.rejected[key] for key in sorted(inbox.rejected)),
        spent=chain.spend(record.spent, [*inbox.accepted, *inbox.rejected], record.round),
    )
    return Proposal(record, payload, inbox.litter(), state)


def _expected(member: Member, fragment: int, inbox: Inbox) -> set[str]:
    """The learners whose work a round should leave room for, if it lacks them."""
    working = member.roster.working()
    if all(delta.header.parting for delta in inbox.accepted.values()):
        return working
    standings = member.pacing.standings
    return {name for name in working if standings.expected(name, fragment, member.run.fragments)}


async def _resolve_absolute(replica: Replica, inbox: Inbox) -> dict[keys.DeltaKey, Floats]:
    """Make ordinary deltas of those that hold weights, and return the weights."""
    layout = replica.layout
    backend = NumpyBackend()
    found = {}

    def subtract(delta: Contribution, readers: Sequence[PartReader]) -> Contribution:
        sent = Payload(layout, "fp32", [reader.part for reader in readers], delta.key.stem)
        weights = found[delta.key] = layout.empty()
        for _, span, block in sent.blocks(backend):
            weights[span] = block
        difference = Payload.encode(backend, layout, "fp32", replica.weights - weights, {})
        if not all(map(math.isfinite, norms := difference.norms(backend))):
            raise CorruptObjectError(delta.first.key, "is not finite")

        async def part(index: int) -> PartReader:
            return difference.reader(index)

        header = msgspec.structs.replace(delta.header, norms=norms)
        return dataclasses.replace(delta, header=header, first=difference.reader(0), part=part)

    for key, delta in list(inbox.accepted.items()):
        if delta.header.absolute:
            try:
                rest = [await delta.part(index) for index in range(1, len(layout.parts))]
                inbox.accepted[key] = await asyncio.to_thread(subtract, delta, [delta.first, *rest])
            except CorruptObjectError as error:
                inbox.reject(key, str(error), damaged=True)
    return found


def _work(delta: Contribution, past: Past, sync_every: int) -> Work:
    header = delta.header
    return Work(
        learner=delta.key.learner,
        steps=header.steps,
        samples=header.samples,
        codec=header.codec,
        norm=delta.norm,
        parting=header.parting,
        age=past.age(delta.basis, min(header.steps, sync_every)),
        rivals=past.rivals(delta.basis),
        absolute=header.absolute,
    )


def _encode(
    backend: Backend,
    merge: Merge,
    plan: RoundPlan,
    replica: Replica,
    merged: Floats,
    weights: Floats | None,
    buffers: Buffers,
    stem: str,
) -> tuple[Update, Payload]:
    """The update, which holds the ``merged`` delta unless it is to hold the ``weights``."""
    length = math.hypot(*norms_of(replica.layout, merged))
    if not math.isfinite(length):
        raise DivergedError(f"The merge {merge.name!r} gave NaN or infinity.")
    values = merged if weights is None else weights
    payload = Payload.encode(backend, replica.layout, plan.codec, values, buffers)
    update = Update(
        stem=stem, codec=plan.codec, size=payload.size, norm=length, step=plan.step, pull=plan.pull
    )
    return update, dataclasses.replace(payload, stem=stem)


async def _digest(
    backend: Backend,
    replica: Replica,
    update: Payload,
    plan: RoundPlan,
    foresee: Callable[[Replica], None],
) -> str:
    successor = await asyncio.to_thread(replica.stepped, backend, update, plan.step)
    foresee(successor)
    return successor.digest


def _healthy_rates(deltas: Sequence[Contribution], plan: RoundPlan) -> list[float]:
    """A delta that had to be shortened must not raise what counts as usual."""
    return [delta.rate for delta, scale in zip(deltas, plan.scales, strict=True) if scale == 1]


def _participants(
    run: Run, now: int, deltas: Sequence[Contribution], work: Sequence[Work], plan: RoundPlan
) -> tuple[Participant, ...]:
    return tuple(
        Participant(
            learner=delta.key.learner,
            incarnation=delta.key.incarnation,
            sequence=delta.key.sequence,
            steps=delta.header.steps,
            taken=delta.header.taken,
            samples=delta.header.samples,
            weight=plan.weights[position],
            scale=plan.scales[position],
            norm=delta.norm,
            size=delta.size,
            loss=delta.header.loss,
            late=delta.key.round < now,
            missed=(now - delta.key.round) // run.fragments,
            age=round(work[position].age, 4),
            parting=delta.header.parting,
            pace=delta.header.pace,
        )
        for position, delta in enumerate(deltas)
    )
