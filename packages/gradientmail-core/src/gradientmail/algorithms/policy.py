"""What a round makes of its deltas: their weights, the outer step, and the update's codec.

A delta corrects the errors that the model had when the work was done. If other commits have
corrected them since, it corrects them twice, and a run of such deltas diverges. So rounds keep
account of **pull**: a whole round has a pull of 1, which its deltas share by their weights.

- A delta's **age** is the pull that was committed since its work was done. Below 1 it is fresh.
- A stale delta pulls ``1 / (1 + age)**2`` of its share, and the fresh ones take up the rest.
- Fresh work that reaches several rounds shares one pull of 1, so it averages instead of summing.
- Each part of such a pull, and a round of parting deltas alone, takes a plain step of that size.
  It neither uses the outer optimizer's state nor changes it. Only for a missing minority is no
  part set aside, or a large fleet would seldom have a whole round.
"""

import dataclasses
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Self

import msgspec

from gradientmail.algorithms.bounds import shortenings
from gradientmail.algorithms.diloco import DiLoCo
from gradientmail.algorithms.outer import OuterStep
from gradientmail.codecs import codec_named

# Pulls that should add up to 1 may fall short of it by rounding.
STALE = 1 - 1e-6
# A round is still whole after so much of its pull went to others, as to one leaver among many.
_NEGLIGIBLE = 0.1
# Work of less than this share of another's steps has corrected little of what the other does.
SLIVER = 0.25


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a closer knows of a delta before it reads the values.

    Attributes:
        age: The pull that was committed since the work was done.
        rivals: The learners whose deltas that pull came from.
        parting: Whether its learner is leaving.
        absolute: Whether its learner sent the weights themselves.
    """

    learner: str
    steps: int
    samples: int
    codec: str
    norm: float = 0.0
    age: float = 0.0
    rivals: Set[str] = frozenset()
    parting: bool = False
    absolute: bool = False

    @property
    def stale(self) -> bool:
        return self.age >= STALE

    @property
    def worth(self) -> float:
        """The part of its share that the delta keeps."""
        return 1 / (1 + self.age) ** 2 if self.stale else 1.0


@dataclass(frozen=True, kw_only=True)
class RoundPlan:
    """How to turn some deltas into the next version.

    Attributes:
        weights: Each delta's weight in the merge. At least one is positive.
        scales: What each delta is multiplied by before the merge.
        pull: How much of a whole round this is.
        whole: Whether the step is the outer optimizer's, and not a plain one.
        step: The outer step on the merged delta. None commits the only delta's own weights.
        codec: The codec of the update.
    """

    weights: tuple[float, ...]
    scales: tuple[float, ...]
    pull: float
    whole: bool
    step: OuterStep | None
    codec: str

    def with_momentum(self, share: float) -> Self:
        """The same plan, with this share of its step's momentum."""
        if self.step is None:
            return self
        step = msgspec.structs.replace(self.step, momentum=share * self.step.momentum)
        return dataclasses.replace(self, step=step)


def plan_round(
    deltas: Sequence[Work],
    settings: DiLoCo,
    expected: Set[str] = frozenset(),
    usual_rate: float = 0.0,
    recent: Set[str] = frozenset(),
) -> RoundPlan:
    """The plan for a round of one or more deltas.

    Args:
        expected: The learners that have work of this time, in this round or still to come.
        usual_rate: The norm per step of the fragment's recent deltas, or 0.
        recent: The learners in the fragment's round before.
    """
    scales = _bounded(deltas, settings, expected | recent, usual_rate)
    weights = _weights(deltas, settings)
    if settings.merger.weighted:
        weights = [weight * scale for weight, scale in zip(weights, scales, strict=True)]
    stale = _stale_pulls(deltas, weights, expected)
    fresh = [
        delta for delta, weight in zip(deltas, weights, strict=True) if weight and not delta.stale
    ]
    pull = sum(stale)
    whole = False
    if fresh:
        pull += _fresh_pull(deltas, weights, expected, pull)
        spent = min(delta.age for delta in fresh)
        whole = pull > 0.5 and spent <= _NEGLIGIBLE and not all(delta.parting for delta in deltas)
    if whole:
        pull = 1.0
    if any(stale) and settings.merger.weighted and settings.merger.dilutes:
        weights = _discounted(weights, stale, pull)
    elif any(stale):
        # A small weight would not hold them back, so the stale deltas themselves are shortened.
        most = max(delta.worth for delta, weight in zip(deltas, weights, strict=True) if weight)
        scales = [scale * delta.worth / most for delta, scale in zip(deltas, scales, strict=True)]
    return RoundPlan(
        weights=tuple(weights),
        scales=tuple(scales),
        pull=pull if any(delta.steps or delta.parting for delta in deltas) else 0.0,
        whole=whole,
        step=_step(deltas, settings, pull, whole, scales),
        codec=_codec(deltas),
    )


def _bounded(
    deltas: Sequence[Work], settings: DiLoCo, around: Set[str], usual_rate: float
) -> list[float]:
    """What ``outlier_bound`` leaves of each delta. A learner on its own is no outlier."""
    learners = set(around).union(*({delta.learner, *delta.rivals} for delta in deltas))
    if settings.outlier_bound is None or len(learners) == 1:
        return [1.0] * len(deltas)
    norms = [delta.norm if delta.steps else 0.0 for delta in deltas]
    steps = [delta.steps for delta in deltas]
    # A few steps go further per step than many do, so a short delta is held to a whole cycle's.
    usual = [usual_rate * max(count, settings.sync_every) for count in steps]
    return shortenings(norms, steps, settings.outlier_bound, usual)


def _weights(deltas: Sequence[Work], settings: DiLoCo) -> list[float]:
    """The weights by the run's rule. A stale delta gets none for the steps that its delay added."""
    usual = max([settings.sync_every, *(delta.steps for delta in deltas if not delta.stale)])
    weights = []
    for delta in deltas:
        if not delta.steps:
            weights.append(0.0)
        elif delta.steps <= usual:
            weights.append(settings.weight(delta.steps, delta.samples))
        else:
            weights.append(settings.weight(usual, round(delta.samples * usual / delta.steps)))
    if not any(weights):
        return [1.0] * len(deltas)
    # A parting delta without steps holds a codec's residual, which is about a cycle's work.
    return [
        max(weights) if delta.parting and not delta.steps else weight
        for delta, weight in zip(deltas, weights, strict=True)
    ]


def _stale_pulls(
    deltas: Sequence[Work], weights: Sequence[float], expected: Set[str]
) -> list[float]:
    """Each stale delta's pull, and zero for the others."""
    names = {delta.learner for delta in deltas}
    present = sum(weight > 0 for weight in weights)
    total = sum(weights)
    pulls = []
    for delta, weight in zip(deltas, weights, strict=True):
        if delta.stale:
            absent = len((expected | delta.rivals) - names)
            pulls.append(weight / total * present / (present + absent) * delta.worth)
        else:
            pulls.append(0.0)
    return pulls


def _fresh_pull(
    deltas: Sequence[Work], weights: Sequence[float], expected: Set[str], stale_pull: float
) -> float:
    """What is left of a pull of 1, less the shares of the learners that are still to come."""
    counted = [delta for delta, weight in zip(deltas, weights, strict=True) if weight]
    freshest = min(counted, key=lambda delta: delta.age)
    awaited = len(expected - freshest.rivals - {delta.learner for delta in deltas})
    present = sum(not delta.stale for delta in counted)
    return (1 - freshest.age) * (1 - stale_pull) * present / (present + awaited)


def _discounted(weights: Sequence[float], stale: Sequence[float], pull: float) -> list[float]:
    """Weights that give the stale deltas their pulls. The fresh ones keep theirs."""
    fresh = sum(weight for weight, own in zip(weights, stale, strict=True) if not own)
    per_pull = fresh / (pull - sum(stale)) if fresh else sum(weights)
    return [own * per_pull or weight for weight, own in zip(weights, stale, strict=True)]


def _step(
    deltas: Sequence[Work], settings: DiLoCo, pull: float, whole: bool, scales: Sequence[float]
) -> OuterStep | None:
    if len(deltas) == 1 and deltas[0].absolute and pull == scales[0] == 1:
        return None
    if whole:
        return OuterStep(
            optimizer=settings.outer_optimizer, lr=settings.outer_lr, momentum=settings.momentum
        )
    if not all(delta.parting for delta in deltas):
        pull *= min(settings.outer_lr, 1.0)
    return OuterStep(optimizer="nesterov", lr=pull, momentum=0.0)


def _codec(deltas: Sequence[Work]) -> str:
    """The update is as exact as the most exact of the deltas."""
    densest = max((codec_named(delta.codec) for delta in deltas), key=lambda codec: codec.bits)
    return densest.update_codec or densest.name
