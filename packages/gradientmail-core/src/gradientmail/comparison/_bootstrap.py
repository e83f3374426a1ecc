"""The cluster bootstrap of a mean."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
FEWEST_CLUSTERS = 10
FEWEST_EFFECTIVE_CLUSTERS = 5

_DRAWS_AT_ONCE = 1 << 18


def why_no_interval(sizes: NDArray[np.float64]) -> str | None:
    """Why clusters of these sizes cannot give an interval, or None if they can."""
    if len(sizes) < FEWEST_CLUSTERS:
        return f"too few clusters: {len(sizes)}, and an interval needs {FEWEST_CLUSTERS}"
    if (effective := _effective_count(sizes)) < FEWEST_EFFECTIVE_CLUSTERS:
        return (
            f"too few clusters: the largest hold so much that all count as {effective:.1f} equal"
            f" ones, and an interval needs {FEWEST_EFFECTIVE_CLUSTERS}"
        )
    return None


def interval(
    sums: NDArray[np.float64], sizes: NDArray[np.float64], seed: int, resamples: int
) -> tuple[float, float]:
    """An interval for the mean over examples, from each cluster's sum and size.

    Plain percentiles are too narrow for few clusters, so they are moved out by as much as
    Student's t exceeds the normal distribution (the expanded percentile interval).
    """
    count, means = len(sums), np.empty(resamples)
    # NumPy promises the same stream in every release for raw bits, and not for Generator.
    bits = np.random.PCG64(seed)
    for block in np.array_split(means, min(resamples, resamples * count // _DRAWS_AT_ONCE + 1)):
        drawn = ((bits.random_raw((len(block), count)) >> 32) * count >> 32).astype(np.intp)
        block[:] = sums[drawn].sum(axis=1) / sizes[drawn].sum(axis=1)
    effective = _effective_count(sizes)
    tail = NormalDist().cdf(-math.sqrt(effective / (effective - 1)) * _student(effective - 1))
    # Rounded, so that the last bit of one machine's erf cannot move the result.
    low, high = np.quantile(means, [round(tail, 8), 1 - round(tail, 8)])
    return float(low), float(high)


def _effective_count(sizes: NDArray[np.float64]) -> float:
    """How many equal clusters would average as well as these."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def _student(freedom: float) -> float:
    """The two-sided critical value of t, by its series in 1 / freedom: within 0.001 from 4 up."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return math.fsum(term / freedom**power for power, term in enumerate(terms))
