"""A round's arithmetic done again, in float64 and without the kernels that the nodes use.

It follows the work from end to end: a delta holds its learner's steps, an update is the merge of
the deltas that its record lists, and a version is the outer step on that update. Each check starts
from the stored bytes, so a codec's rounding does not add up from one to the next.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gradientmail.backends import NumpyBackend
from gradientmail.format import keys
from gradientmail.format.payload import Payload
from gradientmail.format.records import DeltaHeader, Participant, RoundRecord, Update
from gradientmail.format.replica import Replica
from gradientmail.format.sealing import parse, unpack
from gradientmail.testing.simulation import bowl, spectra
from gradientmail.testing.simulation.learners import Job, Life
from gradientmail.testing.simulation.spectra import Values
from gradientmail.testing.simulation.store import WatchedStore

# The most that a codec moves a value, as a share of the largest in its tensor: half of a code.
_ROUNDING = {"fp32": 0.0, "bf16": 2**-8, "int8": 0.5 / 127, "int4": 0.5 / 7}
# What the nodes' float32 may cost, as such a share.
_PRECISION = 1e-4
# A sum of under this share of its terms is rounding noise in float32.
_CANCELLED = 1e-7


class Arithmetic:
    """Checks the rounds of one fragment.

    Args:
        held: By version, the replicas that any node held. There is at least one.
    """

    def __init__(
        self, job: Job, store: WatchedStore, lives: Sequence[Life], held: Mapping[int, Replica]
    ) -> None:
        self._algorithm, self._store, self._held = job.algorithm, store, held
        self._layout = next(iter(held.values())).layout
        self._coordinates = {
            (life.machine.name, life.incarnation): life.number % job.width for life in lives
        }
        self._tensors = {piece.region.name: piece for piece in self._layout.pieces}
        self._counters = self._tensors[f"tensor{self._layout.index:04d}"].span
        ordered = (record.steering.settings for record in store.log if record.steering)
        self._codecs = {job.algorithm.codec, *(one["codec"] for one in ordered if "codec" in one)}
        self._deltas = {
            (delta.learner, delta.incarnation, delta.sequence): delta.stem
            for delta in map(keys.DeltaKey.parse, store.parts)
            if delta and delta.fragment == self._layout.index
        }

    def findings(self, records: Sequence[RoundRecord]) -> Iterator[str]:
        """The violations of the first round that has any."""
        start = np.full(self._layout.size, bowl.start().flat[0], np.float64)
        start[self._counters] = 0.5
        states = [(start, np.zeros_like(start))]
        for record in records:
            weights, momentum = states[-1 if record.reset_to is None else record.reset_to]
            found: list[str] = []
            if record.update:
                update = self._decode(record.update.stem, record.update.codec)
                # A closer merges its own delta from memory, and may then cut the upload short.
                if all(map(self._was_stored, record.participants)):
                    deltas = [self._delta(entry, weights) for entry in record.participants]
                    found += self._check_deltas(record, deltas)
                    found += self._check_merge(record, deltas, weights, momentum, update)
                weights, momentum = _outer_step(record.update, weights, momentum, update)
            if replica := self._held.get(record.version):
                # A learner's anchor has let go of the momentum.
                held = replica.weights, replica.state[0] if replica.state else momentum
                if not (_close(held[0], weights) and _close(held[1], momentum)):
                    found.append("is not the outer step on its update")
                weights, momentum = (array.astype(np.float64) for array in held)
            states.append((weights, momentum))
            if found:
                yield from (f"wrong arithmetic: round {record.round} {what}" for what in found)
                return

    def _check_deltas(self, record: RoundRecord, deltas: Sequence[Values]) -> Iterator[str]:
        """A counter is the only value in its group that moves, so a scaled codec keeps it whole."""
        if self._algorithm.alignment != "carry" or not self._codecs <= {"fp32", "int8", "int4"}:
            return
        for entry, delta in zip(record.participants, deltas, strict=True):
            counted = np.zeros_like(delta[self._counters])
            counted[self._coordinates[entry.learner, entry.incarnation]] = -entry.steps
            if not np.allclose(delta[self._counters], counted, atol=0.02):
                yield f"lists {entry.steps} steps of {entry.learner}, which its delta lacks"

    def _check_merge(
        self,
        record: RoundRecord,
        deltas: Sequence[Values],
        weights: Values,
        momentum: Values,
        update: Values,
    ) -> Iterator[str]:
        assert record.update is not None
        merge = self._algorithm.merger.name
        if merge not in ("mean", "spectral", "boosted"):
            return
        shares = np.array([entry.weight for entry in record.participants])
        shares /= shares.sum()
        scales = np.array([entry.scale for entry in record.participants])
        merged = (shares * scales) @ np.stack(deltas)
        # Flattening leaves exact zeros alone. Where deltas cancel, rounding decides if it is one.
        residue = _CANCELLED * (shares * scales) @ np.abs(deltas)
        merged = np.where(np.abs(merged) < residue, residue * (update != 0), merged)
        learners = 1 / (shares @ shares)
        parting = all(entry.parting for entry in record.participants)
        for index, piece in enumerate(self._layout.pieces):
            mean, before = (one[piece.span].reshape(piece.shape) for one in (merged, momentum))
            if merge == "spectral" and not parting:
                mean[:] = spectra.spectral(mean, before, learners)
            elif record.boost and record.update.step and record.update.step.momentum:
                steps = statistics.median_low(
                    e.steps for e in record.participants if e.weight and e.steps
                )
                mean[:] = spectra.boosted(mean, before, learners, record.boost.levels[index], steps)
        if not np.isclose(record.update.norm, np.linalg.norm(merged), _PRECISION, _PRECISION):
            yield "states a norm that the merge of its deltas does not have"
        # Without a step, the update holds the new weights.
        expected = merged if record.update.step else weights - merged
        if (rounding := _ROUNDING.get(record.update.codec)) is not None:
            for name, piece in self._tensors.items():
                if not _close(update[piece.span], expected[piece.span], rounding):
                    yield f"has an update of {name} that is not the merge of its deltas"

    def _was_stored(self, entry: Participant) -> bool:
        stem = self._deltas.get((entry.learner, entry.incarnation, entry.sequence))
        return stem is not None and keys.part(stem, 0) in self._store.parts

    def _delta(self, entry: Participant, weights: Values) -> Values:
        stem = self._deltas[entry.learner, entry.incarnation, entry.sequence]
        key = keys.part(stem, 0)
        header = parse(key, unpack(key, self._store.parts[key]).note, DeltaHeader)
        values = self._decode(stem, header.codec)
        return weights - values if header.absolute else values

    def _decode(self, stem: str, codec: str) -> Values:
        parts = [unpack(key, self._store.parts[key]) for key in self._layout.keys(stem)]
        blocks = Payload(self._layout, codec, parts, stem).blocks(NumpyBackend())
        return np.concatenate([block for _, _, block in blocks], dtype=np.float64)


def _outer_step(
    stated: Update, weights: Values, momentum: Values, update: Values
) -> tuple[Values, Values]:
    """The weights and the momentum after a step of Nesterov's."""
    if (step := stated.step) is None:
        return update, momentum
    if step.momentum:
        momentum = step.momentum * momentum + update
    return weights - step.lr * (update + step.momentum * momentum), momentum


def _close(found: NDArray[np.floating], expected: Values, rounding: float = 0.0) -> bool:
    largest = np.abs(expected).max()
    return bool(np.abs(found - expected).max() <= (rounding + _PRECISION) * largest + 1e-6)
