"""Which deltas a round may merge: each once, and none far out of scale."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from gradientmail.protocol.keys import DeltaKey
from gradientmail.protocol.records import Spent

_OUT_OF_SCALE = 1000.0
_SCALE_MEMORY = 0.9


def settled(delta: DeltaKey, round: int, spent: Mapping[tuple[str, int], Spent]) -> bool:
    """Whether the rounds before ``round`` have listed this delta, or let it expire."""
    mark = spent.get((delta.learner, delta.incarnation))
    return delta.until < round or (mark is not None and delta.sequence <= mark.sequence)


def by_process(spent: Iterable[Spent]) -> dict[tuple[str, int], Spent]:
    """The marks in a record, by id and incarnation."""
    return {(mark.learner, mark.incarnation): mark for mark in spent}


def spend(before: Iterable[Spent], listed: Iterable[DeltaKey], round: int) -> tuple[Spent, ...]:
    """The marks for the record of ``round``. One goes once all that it covers has expired."""
    marks = by_process(before)
    for delta in sorted(listed):
        earlier = marks.get((delta.learner, delta.incarnation))
        marks[delta.learner, delta.incarnation] = Spent(
            learner=delta.learner,
            incarnation=delta.incarnation,
            sequence=delta.sequence,
            until=max(delta.until, earlier.until if earlier else 0),
        )
    return tuple(mark for _, mark in sorted(marks.items()) if mark.until > round)


def suspects(rates: Sequence[float], scale: float) -> dict[int, float]:
    """The deltas whose norm per step dwarfs both the others' and the fragment's recent ``scale``.

    Returns:
        By position in ``rates``, how many times too large each is.
    """
    found = {}
    ordered = sorted(rate for rate in rates if rate)
    for position, rate in enumerate(rates):
        # For a rate above it, this is the lower median of the others.
        others = ordered[(len(ordered) - 2) // 2] if len(ordered) > 1 else 0.0
        if (reference := max(scale, others)) and rate > _OUT_OF_SCALE * reference:
            found[position] = rate / reference
    return found


def next_scale(scale: float, accepted: Sequence[float]) -> float:
    """The scale after a round. It fades slowly, so a quiet spell does not condemn a newcomer."""
    return max(scale * _SCALE_MEMORY, statistics.median_high(accepted)) if accepted else scale
