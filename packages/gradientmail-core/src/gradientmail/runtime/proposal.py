"""Turning a round's deltas into an update and the record that would commit it."""

import asyncio
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from gradientmail.backends import NumpyBackend
from gradientmail.codecs import codec_named
from gradientmail.codecs.base import blocks, norm
from gradientmail.errors import CorruptObjectError, DivergedError
from gradientmail.protocol import keys
from gradientmail.protocol.concurrency import on_worker, together
from gradientmail.protocol.payload import PartReader, Payload
from gradientmail.protocol.records import OuterStep, Participant, RoundRecord, Update
from gradientmail.protocol.replica import Replica
from gradientmail.rounds import screening
from gradientmail.runtime.context import Context
from gradientmail.runtime.inbox import Inbox
from gradientmail.runtime.merging import Contribution, Merger, UnusableError
from gradientmail.serialization import Floats


@dataclass(frozen=True)
class Proposal:
    """A record that lacks only its place in the chain, its update, and what it makes needless."""

    record: RoundRecord
    payload: Payload | None = None
    litter: Sequence[str] = ()

    def amended(self, **fields: object) -> Self:
        """The same proposal, with these fields of its record replaced."""
        return dataclasses.replace(self, record=msgspec.structs.replace(self.record, **fields))


def unchanged(
    context: Context, replica: Replica, round: int, earlier: RoundRecord | None
) -> Proposal:
    """A round that merges nothing: it carries the bytes of ``replica`` and the tallies forward."""
    fragment = replica.layout.index
    version = context.run.version_at(fragment, round)
    record = RoundRecord(
        round=round,
        fragment=fragment,
        version=version,
        digest=replica.digest,
        closer=context.learner,
        spent=screening.spend(earlier.spent if earlier else (), (), round),
        scale=earlier.scale if earlier else 0.0,
        steps=earlier.steps if earlier else 0,
        samples=earlier.samples if earlier else 0,
    )
    return Proposal(record)


async def propose(context: Context, blank: Proposal, replica: Replica, inbox: Inbox) -> Proposal:
    """Merge what is sound in the inbox onto ``replica``, and upload the update."""
    record, payload = blank.record, None
    exact = await _resolve_absolute(context, replica, inbox)
    await _screen(replica, inbox, record.scale)
    while members := [inbox.accepted[key] for key in sorted(inbox.accepted)]:
        weights = _weights(context, members)
        try:
            async with context.merging:
                update, payload = await _merge(context, record, replica, members, weights, exact)
        except UnusableError as error:
            inbox.reject(error.contribution.key, error.reason, error.damaged)
            continue
        backend = context.setup.exact_backend
        digesting = asyncio.to_thread(replica.next_digest, backend, payload, update.step)
        digest, _ = await together(digesting, context.run.upload(update.stem, payload.parts))
        record = msgspec.structs.replace(
            record,
            digest=digest,
            update=update,
            participants=tuple(
                _participant(member, weight, record.round)
                for member, weight in zip(members, weights, strict=True)
            ),
            scale=screening.next_scale(record.scale, list(map(_rate, members))),
            steps=record.steps + sum(member.header.steps for member in members),
            samples=record.samples + sum(member.header.samples for member in members),
        )
        break
    record = msgspec.structs.replace(
        record,
        rejected=tuple(inbox.rejected[key] for key in sorted(inbox.rejected)),
        spent=screening.spend(record.spent, [*inbox.accepted, *inbox.rejected], record.round),
    )
    return Proposal(record, payload, inbox.litter())


async def _resolve_absolute(
    context: Context, replica: Replica, inbox: Inbox
) -> dict[keys.DeltaKey, Floats]:
    """Make ordinary deltas of those that hold weights, and return the weights."""
    layout, backend, found = replica.layout, NumpyBackend(), {}

    def subtract(member: Contribution, readers: Sequence[PartReader]) -> Contribution:
        sent = Payload(layout, "fp32", [reader.part for reader in readers], member.key.stem)
        weights = found[member.key] = layout.empty()
        for _, span, block in sent.blocks(backend):
            weights[span] = block
        delta = Payload.encode(backend, layout, "fp32", replica.weights - weights, {})
        if not all(map(math.isfinite, norms := delta.norms(backend))):
            raise CorruptObjectError(member.first.key, "is not finite")

        async def part(index: int) -> PartReader:
            return delta.reader(index)

        header = msgspec.structs.replace(member.header, norms=norms)
        return dataclasses.replace(member, header=header, first=delta.reader(0), part=part)

    for key, member in list(inbox.accepted.items()):
        if member.header.absolute:
            try:
                rest = [await member.part(index) for index in range(1, len(layout.parts))]
                inbox.accepted[key] = await asyncio.to_thread(
                    subtract, member, [member.first, *rest]
                )
            except CorruptObjectError as error:
                inbox.reject(key, str(error), damaged=True)
    return found


async def _screen(replica: Replica, inbox: Inbox, scale: float) -> None:
    """Reject what is out of scale and also outweighs the weights, as no warm-up's delta does."""
    members, backend = list(inbox.accepted.values()), NumpyBackend()
    if suspects := screening.suspects(list(map(_rate, members)), scale):
        size = await asyncio.to_thread(norm, backend, blocks(backend, replica.weights))
        for position, excess in suspects.items():
            if members[position].norm > size:
                reason = f"out of scale: its norm per step is {excess:.3g} times the usual"
                inbox.reject(members[position].key, reason, damaged=False)


def _weights(context: Context, members: Sequence[Contribution]) -> list[float]:
    headers = [member.header for member in members]
    weights = [context.algorithm.weight(h.steps, h.samples) if h.steps else 0.0 for h in headers]
    return weights if any(weights) else [1.0] * len(members)


async def _merge(
    context: Context,
    record: RoundRecord,
    replica: Replica,
    members: Sequence[Contribution],
    weights: Sequence[float],
    exact: dict[keys.DeltaKey, Floats],
) -> tuple[Update, Payload]:
    algorithm, backend = context.algorithm, context.setup.backend
    counted = [member for member, weight in zip(members, weights, strict=True) if weight]
    merger = Merger(backend, algorithm.merger, replica.layout, counted, list(filter(None, weights)))
    merged = await merger.run()
    step: OuterStep | None = OuterStep(
        optimizer=algorithm.outer_optimizer, lr=algorithm.outer_lr, momentum=algorithm.momentum
    )
    if all(member.header.parting for member in members):
        # Parting deltas come one by one. At full weight they would sum instead of averaging.
        share = len(members) / max(member.header.cohort for member in members)
        step = OuterStep(optimizer="nesterov", lr=min(share, 1.0), momentum=0.0)
    used = [codec_named(member.header.codec) for member in members]
    densest = max(used, key=lambda codec: codec.bits)
    codec, values = densest.update_codec or densest.name, merged
    if len(members) == 1 and members[0].key in exact:
        step, values = None, exact[members[0].key]

    def encode() -> tuple[float, Payload]:
        if not math.isfinite(length := norm(backend, blocks(backend, merged))):
            raise DivergedError(f"The merge {algorithm.merger.name!r} gave NaN or infinity.")
        return length, Payload.encode(backend, replica.layout, codec, values, merger.buffers())

    length, payload = await on_worker(encode)
    stem = keys.update(record.fragment, record.round, context.learner, context.incarnation)
    return Update(
        stem=stem, codec=codec, size=payload.size, norm=length, step=step
    ), dataclasses.replace(payload, stem=stem)


def _rate(member: Contribution) -> float:
    return member.norm / max(member.header.steps, 1)


def _participant(member: Contribution, weight: float, round: int) -> Participant:
    key, header = member.key, member.header
    return Participant(
        learner=key.learner,
        incarnation=key.incarnation,
        sequence=key.sequence,
        steps=header.steps,
        tokens=header.samples,
        weight=weight,
        norm=member.norm,
        size=member.size,
        loss=header.loss,
        late=key.round < round,
        parting=header.parting,
        pace=header.pace,
    )
