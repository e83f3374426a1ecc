"""Merging a round's deltas as a stream, one part at a time."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gradientmail.algorithms import Merge, MergeInputs
from gradientmail.backends import Backend
from gradientmail.codecs.base import spans
from gradientmail.errors import CorruptObjectError
from gradientmail.protocol import keys
from gradientmail.protocol.concurrency import abandon, each, on_worker
from gradientmail.protocol.layout import Piece, Segment
from gradientmail.protocol.payload import PartReader
from gradientmail.protocol.records import DeltaHeader
from gradientmail.protocol.replica import Replica
from gradientmail.serialization import Floats


@dataclass(frozen=True, eq=False)
class Contribution:
    """A delta that a closer has begun to read. ``part`` fetches any part but the first.

    Attributes:
        basis: The version on which its work was done.
    """

    key: keys.DeltaKey
    header: DeltaHeader
    size: int
    first: PartReader
    part: Callable[[int], Awaitable[PartReader]]
    basis: int = 0

    @property
    def norm(self) -> float:
        return math.hypot(*self.header.norms)


class UnusableError(Exception):
    """A contribution turned out to be damaged, or not to be what its header says."""

    def __init__(self, contribution: Contribution, reason: str, damaged: bool) -> None:
        self.contribution, self.reason, self.damaged = contribution, reason, damaged


class Merger:
    """One attempt at a merge. It holds the result, and two parts of each delta."""

    def __init__(
        self,
        backend: Backend,
        merge: Merge,
        replica: Replica,
        contributions: Sequence[Contribution],
        weights: Sequence[float],
        scales: Sequence[float],
    ) -> None:
        self._backend = backend
        self._merge = merge
        self._layout = replica.layout
        self._momentum = replica.state[0] if replica.state else None
        self._parting = all(contribution.header.parting for contribution in contributions)
        counted = [position for position, weight in enumerate(weights) if weight]
        self._contributions = [contributions[position] for position in counted]
        self._scales = [scales[position] for position in counted]
        total = sum(weights)
        self._shares = [weights[position] / total for position in counted]
        self._merged = replica.layout.empty()
        self._drafts: list[Floats] = []
        self._squares: list[float] = []

    async def run(self) -> Floats:
        """The merged delta.

        Raises:
            UnusableError: For the first contribution that has to be left out.
        """
        readers = [contribution.first for contribution in self._contributions]
        for index in range(len(self._layout.parts)):
            ahead = asyncio.create_task(self._fetch(index + 1))
            try:
                await on_worker(self.add_part, index, readers)
                readers = await ahead
            finally:
                abandon(ahead)
                # A failed task's traceback refers to this frame. Break the cycle, so that the
                # merged array is freed at once.
                del ahead
        return self._merged

    async def _fetch(self, index: int) -> list[PartReader]:
        async def fetch(contribution: Contribution) -> PartReader:
            try:
                return await contribution.part(index)
            except CorruptObjectError as error:
                raise UnusableError(contribution, str(error), damaged=True) from None

        return await each(fetch, self._contributions, 8) if index < len(self._layout.parts) else []

    @np.errstate(all="ignore")
    def add_part(self, index: int, readers: Sequence[PartReader]) -> None:
        """Merge the next part, given that part of every contribution."""
        for segment in self._layout.parts[index]:
            piece = self._layout.pieces[segment.piece]
            norms = [holder.header.norms[segment.piece] for holder in self._contributions]
            inputs = self._inputs(piece, norms)
            if segment.span.start == piece.span.start:
                self._drafts, self._squares = [self._merged[piece.span]], [0.0] * len(readers)
            self._add_segment(segment, readers, inputs)
            if segment.span.stop == piece.span.stop:
                self._check_norms(piece.region.name, norms)
                result = self._merge.finish(self._backend, self._drafts, inputs)
                if result is not self._drafts[0]:
                    self._drafts[0][:] = result

    def _inputs(self, piece: Piece, norms: Sequence[float]) -> MergeInputs:
        momentum = None
        if self._momentum is not None:
            momentum = self._momentum[piece.span]
            momentum.flags.writeable = False
        scaled = [norm * scale for norm, scale in zip(norms, self._scales, strict=True)]
        steps = [contribution.header.steps for contribution in self._contributions]
        return MergeInputs(
            self._shares, scaled, piece.embedding, piece.shape, momentum, self._parting, steps
        )

    def _add_segment(
        self, segment: Segment, readers: Sequence[PartReader], inputs: MergeInputs
    ) -> None:
        backend, xp, drafts = self._backend, self._backend.xp, self._drafts
        offset = segment.span.start - self._layout.pieces[segment.piece].span.start
        streams = [reader.blocks(backend, segment) for reader in readers]
        for span in spans(segment.size):
            deltas = []
            for position, stream in enumerate(streams):
                try:
                    block = next(stream)
                except CorruptObjectError as error:
                    raise UnusableError(self._contributions[position], str(error), False) from None
                self._squares[position] += float(xp.vecdot(block, block))
                scale = self._scales[position]
                deltas.append(block if scale == 1 else block * scale)
            results = self._merge.combine(xp, deltas, inputs)
            drafts += [np.empty_like(drafts[0]) for _ in results[len(drafts) :]]
            for draft, result in zip(drafts, results, strict=True):
                draft[offset + span.start : offset + span.stop] = backend.to_numpy(result)

    def _check_norms(self, name: str, claimed: Sequence[float]) -> None:
        """Screening went by the headers, which a broken learner may have got wrong."""
        for holder, square, norm in zip(self._contributions, self._squares, claimed, strict=True):
            if not math.isfinite(square):
                raise UnusableError(holder, f"{name} is not finite", damaged=False)
            if not math.isclose(math.sqrt(square), norm, rel_tol=0.01, abs_tol=1e-12):
                raise UnusableError(holder, f"{name} lacks the norm in its header", damaged=False)
