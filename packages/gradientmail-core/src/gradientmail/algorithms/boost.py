"""The boosted merge: the mean, taken further for as long as the run's own rounds bear that out.

The mean of ``n`` learners' deltas goes only as far as one of them did, while one machine with all
their steps would have gone up to ``n`` times as far. Flattening, a gain and outer momentum make up
for that, and each of them overshoots on some problems. So every tensor has a **level**:

- At 0 the tensor takes the plain mean. Up to 1, flattening and momentum are blended in. Above 1 the
  level is a gain, of at most ``sqrt(n)``.
- It rises while the learners go on in the direction of the last commits, and is halved when they
  turn back. That shows in the cosine of the mean with the outer momentum.
- In a swing the levels would soon rise again. A fast one shows when the whole fragment turns back.
  A slow one keeps the cosine positive, and shows when the deltas double. Either gives the
  fragment's levels a **ceiling** of half their mean, which then lifts slowly.

A lone learner has nothing to make up for, so the run takes exactly its steps.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeAlias

import numpy as np
from msgspec import Meta, Struct

from gradientmail.adapters.momentum import USUAL_MEMORY
from gradientmail.algorithms.merges import MergeInputs
from gradientmail.algorithms.spectral import Spectral, as_matrices, cosine, fleet_size, trust
from gradientmail.backends import Backend
from gradientmail.serialization import Floats

_Amount: TypeAlias = Annotated[float, Meta(ge=0)]

_FIRST_LEVEL = 0.5
# A job of fewer cycles than this has none to spare, and begins at a level of 1 if its learners'
# momentum has been shortened. They then turn back on an overshoot at once.
_FEW_CYCLES = 60
# Cosines with the momentum. Below the first, the learners are undoing the last commits. Only
# above the second does a level rise to 1, or stay there.
_UNDONE = -0.2
_CONFIRMED = 0.05
# The cosine above which a gain rises. An inner optimizer's momentum alone makes it positive, the
# more so the further it reaches back and the fewer steps a delta has. For a mean that is flat
# already, as Muon's is, it takes more.
_PERSISTENT = 0.3
_INNER_MEMORY = 0.6
_PERSISTENT_IF_FLAT = 0.9
# What a vector or a table needs on top, because no flattening tames its steep directions.
_UNFLATTENED = 0.2
# Between these cosines of a mean with its flattened self, it goes from steep to flat already.
_STEEP = 0.78
_FLAT = 0.88
# From this ratio of its sides on, a matrix is nearly flat under any optimizer, as a LoRA factor is.
_THIN = 12
# A flattened mean of n learners is less noisy than one delta, and bears a longer step. As with a
# larger batch, that starts at n times and levels off at this.
_MOST_FLATTENED_GAIN = 5
# Deltas of so many steps may have gone most of the way already, so a boost must grow slowly enough
# for an overshoot to show while it is small. In every so many steps, a level rises by at most one
# round's worth, and the boosted mean's length by at most this factor.
_LONG_DELTA = 16
_SPEED_UP = 2.0
# The most that a level times the least changed tensor's relative change may be. A boost is linear,
# and misleads if tensors that multiply each other all change by much, as LoRA's factors can.
_MOST_CHANGE = 0.2
# Deltas that have grown by this factor lower the ceiling by it.
_GROWTH = 2.0
# Without a gain only flattening can be the cause, and a first ceiling takes this factor.
_GROWTH_WITHOUT_GAIN = 4.0
# That holds once they have fallen to this share of their peak.
_SETTLED = 0.8
_LOWEST_CEILING = 0.25
_CEILING_LIFTS = 1.02
# Over a budget's last cycles the boost fades, as the learners could not undo an overshoot.
_FADING_CYCLES = 4
# The least share of the outer momentum. With none, a step would keep its state and not replace it.
_TRACE = 2.0**-20


@dataclass(frozen=True)
class Boosted(Spectral):
    """See the module. This gives the mean, which the closer then hands to a ``Booster``."""

    name = "boosted"
    outer_momentum = 0.2

    def finish(self, backend: Backend, drafts: Sequence[Floats], inputs: MergeInputs) -> Floats:
        return drafts[0]


class Boost(Struct, frozen=True, kw_only=True):
    """What a fragment's rounds have shown so far. Each of its records repeats this.

    Attributes:
        levels: One for each trainable region. There are none before the first boosted round.
        ceiling: None while nothing holds the levels down.
        peak: The greatest norm per step that the deltas have had.
        calm: The least since they last doubled.
    """

    levels: tuple[_Amount, ...] = ()
    ceiling: _Amount | None = None
    peak: _Amount = 0.0
    calm: _Amount = 0.0


class Booster:
    """Boosts one round of a fragment. Several threads may each ``apply`` it to other tensors.

    Args:
        shares: The weight of each delta. They add up to one.
        steps: The steps in a typical one of them.
        rate: Its norm per step.
        cycles_left: Until the run's budget is spent.
        memory: The steps that a typical learner's momentum averages.
        change: The least ratio, among the tensors that changed, of a delta's norm to the weights'.
    """

    def __init__(
        self,
        merge: Boosted,
        before: Boost,
        tensors: int,
        shares: Sequence[float],
        steps: int,
        rate: float,
        cycles_left: float,
        memory: float = USUAL_MEMORY,
        change: float = 0.0,
    ) -> None:
        self._merge = merge
        self._learners = fleet_size(shares)
        # A second learner with a sliver of the weight earns a sliver of the boost.
        self._strength = _clip(cycles_left / _FADING_CYCLES) * _clip(self._learners - 1)
        self._flattened_gain = self._learners / (1 + (self._learners - 1) / _MOST_FLATTENED_GAIN)
        self._persistent = (_PERSISTENT + _INNER_MEMORY / steps) * _clip(memory / USUAL_MEMORY)
        self._haste = _LONG_DELTA / steps
        self._levels = list(before.levels)
        self._is_first = len(self._levels) != tensors
        if self._is_first:
            is_bold = cycles_left < _FEW_CYCLES and memory < USUAL_MEMORY
            self._levels = [1.0 if is_bold else _FIRST_LEVEL] * tensors
        self._momentum_shares: dict[int, float] = {}
        self._agreements: dict[int, float] = {}
        self._ceiling = before.ceiling or math.inf
        self._highest = math.sqrt(self._learners)
        if change:
            self._highest = min(self._highest, _MOST_CHANGE / change)
        if steps >= _LONG_DELTA and rate < before.calm and self._flattened_gain > 1:
            # If the deltas go on shrinking like this, all later ones add up to so many of these.
            later = rate / (before.calm - rate)
            self._highest = min(self._highest, later / (self._flattened_gain - 1))
        self._peak = max(before.peak, rate)
        self._calm = min(before.calm or rate, rate)
        level = statistics.fmean(self._levels or [0.0])
        self._lowered_ceiling = max(level / _GROWTH, _LOWEST_CEILING)
        if not before.ceiling and self._calm > _SETTLED * before.peak:
            # Deltas that have only ever grown are those of a warm-up.
            self._calm = rate
            return
        growth = _GROWTH if level > 1 or before.ceiling else _GROWTH_WITHOUT_GAIN
        if rate > growth * self._calm:
            self._calm = rate
            self._ceiling = self._lowered_ceiling

    def apply(self, backend: Backend, tensor: int, mean: Floats, inputs: MergeInputs) -> None:
        """Boost the mean of one of the fragment's tensors, in place."""
        if not mean.any():
            return
        agreement = least = cosine(mean, inputs.momentum)
        self._agreements[tensor] = agreement
        flattened = self._merge.flattened(backend, mean, inputs)
        steepness = 1.0
        persistent = self._persistent + _UNFLATTENED
        if flattened is not None:
            steepness = _steepness(mean, flattened, inputs.shape)
            persistent = _PERSISTENT_IF_FLAT + steepness * (self._persistent - _PERSISTENT_IF_FLAT)
            # Flattening may have filled weak directions with noise, which the learners then undo.
            least = min(agreement, cosine(flattened, inputs.momentum))
        before = self._levels[tensor]
        level = before if self._is_first else _next_level(before, agreement, least, persistent)
        if level > before:
            level = before + _clip(self._haste) * (level - before)
        level = round(min(level, self._highest, self._ceiling), 3)
        self._levels[tensor] = level
        blend = 0.0 if least < _UNDONE else min(level, 1.0) * self._strength
        gain = max(level, 1.0)
        self._momentum_shares[tensor] = blend * steepness
        flattened_share = 0.0 if flattened is None else steepness
        plain = gain * (1 - flattened_share)
        flat = gain * flattened_share * self._flattened_gain ** trust(agreement)
        if (further := blend * (plain + flat - 1)) > 0:
            # A first step, or one after a pause, counts from where a long delta has no boost.
            last_step = max(_over(inputs.momentum, mean), 1 / _SPEED_UP)
            blend *= _clip((_SPEED_UP**self._haste * last_step - 1) / further)
        mean *= np.float32(1 - blend + blend * plain)
        if flattened is not None:
            flattened *= np.float32(blend * flat)
            mean += flattened

    @property
    def momentum_share(self) -> float:
        """How much of the run's outer momentum this round's step takes."""
        return max(round(statistics.fmean(self._momentum_shares.values() or [0.0]), 3), _TRACE)

    @property
    def after(self) -> Boost:
        """For this round's record."""
        turned_back = statistics.fmean(self._agreements.values() or [0.0]) < _UNDONE
        ceiling = (self._lowered_ceiling if turned_back else self._ceiling) * _CEILING_LIFTS
        lifted = ceiling > _GROWTH * math.sqrt(self._learners)
        return Boost(
            levels=tuple(self._levels),
            ceiling=None if lifted else round(ceiling, 3),
            peak=self._peak,
            calm=self._calm,
        )


def _steepness(mean: Floats, flattened: Floats, shape: Sequence[int]) -> float:
    """1, falling to 0 for a matrix that the inner optimizer has flattened already."""
    shorter, longer = sorted(as_matrices(shape)[1:])
    if longer >= _THIN * shorter:
        return 1.0
    return _clip((_FLAT - cosine(mean, flattened)) / (_FLAT - _STEEP))


def _next_level(level: float, agreement: float, least: float, persistent: float) -> float:
    """``agreement`` is the mean's cosine with the momentum. ``least`` covers the flattened too."""
    if least < _UNDONE:
        return level / 2
    if level < 1 or least < _CONFIRMED:
        return _clip(min(level, 1.0) + least - _CONFIRMED)
    return max(level * math.exp(agreement - persistent), 1.0)


def _over(momentum: Floats | None, mean: Floats) -> float:
    """The ratio of their norms."""
    if momentum is None or not (length := float(np.linalg.norm(mean))):
        return 0.0
    return float(np.linalg.norm(momentum)) / length


def _clip(share: float) -> float:
    return min(max(share, 0.0), 1.0)
