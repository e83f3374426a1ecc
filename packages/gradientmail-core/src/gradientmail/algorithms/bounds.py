"""How much longer a delta is than the others, and what a bound on that leaves of it."""

from collections.abc import Iterator, Sequence

# With fewer deltas in a round, its own cannot say which of them is the odd one.
_MAJORITY = 3


def shortenings(
    norms: Sequence[float], steps: Sequence[int], bound: float, usual_norms: Sequence[float]
) -> list[float]:
    """The factor that brings each delta within ``bound`` times the others, or 1.

    Args:
        usual_norms: For each delta, the norm that earlier rounds lead one to expect, or 0.
    """
    found = excesses(norms, steps)
    if (moving := sum(norm > 0 for norm in norms)) < _MAJORITY:
        for position, (norm, usual) in enumerate(zip(norms, usual_norms, strict=True)):
            over_usual = norm / usual if usual else 1.0
            found[position] = min(found[position], over_usual) if moving > 1 else over_usual
    return [bound / excess if excess > bound else 1.0 for excess in found]


def excesses(norms: Sequence[float], steps: Sequence[int]) -> list[float]:
    """How many times longer than the others each delta is. 1 where there is nothing to go by.

    More steps make a longer delta, though seldom in proportion. So a delta counts as longer only
    by as much as it is both in all and per step.
    """
    rates = [norm / max(count, 1) for norm, count in zip(norms, steps, strict=True)]
    return list(map(min, _over_the_others(norms), _over_the_others(rates)))


def _over_the_others(values: Sequence[float]) -> Iterator[float]:
    ordered = sorted(value for value in values if value)
    # For a value above it, this is the upper median of the others.
    usual = ordered[(len(ordered) - 1) // 2] if ordered else 0.0
    return (max(value / usual, 1.0) if usual else 1.0 for value in values)
