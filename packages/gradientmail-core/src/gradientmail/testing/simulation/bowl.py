"""A noisy quadratic with steep and flat directions, which every simulated learner descends."""

import numpy as np

from gradientmail.serialization import Floats

# A matrix, with more values than a codec leaves exact.
_SHAPE = (15, 20)
SIZE = _SHAPE[0] * _SHAPE[1]
# The share of its error that one step removes, for each direction. The bottom is at zero.
_RATES = np.geomspace(0.003, 0.6, SIZE).astype(np.float32).reshape(_SHAPE)
_NOISE = 0.02

# The error starts at 1. A version's is at most RISE times the least before it, plus SLACK.
RISE = 1.5
SLACK = 0.15
# The last version's is at most BEHIND times that of the busiest learner alone.
BEHIND = 3.0


def start() -> Floats:
    """The weights that a run begins with."""
    return np.ones(_SHAPE, np.float32)


def descend(weights: Floats, random: np.random.Generator) -> None:
    """One step of gradient descent, in place."""
    weights -= _RATES * (weights + _NOISE * random.standard_normal(_SHAPE, np.float32))


def error(weights: Floats) -> float:
    """The root mean square of the distances from the bottom."""
    return float(np.sqrt(np.mean(np.square(weights, dtype=np.float64))))


def error_alone(steps: int) -> float:
    """The expected error of one learner after so many steps without a session."""
    kept = (1 - _RATES.astype(np.float64)) ** (2 * steps)
    noise = _NOISE**2 * _RATES / (2 - _RATES)
    return float(np.sqrt(np.mean(kept + (1 - kept) * noise)))
