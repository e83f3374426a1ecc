"""What a round makes of its deltas: their weights, the outer step, and the update's codec."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradientmail.algorithms.diloco import DiLoCo
from gradientmail.algorithms.outer import OuterStep
from gradientmail.codecs import codec_named


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a closer knows of a delta before it reads the values.

    Attributes:
        parting: Whether its learner is leaving.
        cohort: How many learners were training while this work was done.
        absolute: Whether its learner sent the weights themselves.
    """

    steps: int
    samples: int
    codec: str
    parting: bool = False
    cohort: int = 1
    absolute: bool = False


@dataclass(frozen=True)
class RoundPlan:
    """How to turn some deltas into the next version.

    Attributes:
        weights: Each delta's weight in the merge. At least one is positive.
        step: The outer step on the merged delta. None commits the only delta's own weights.
        codec: The codec of the update.
    """

    weights: tuple[float, ...]
    step: OuterStep | None
    codec: str


def plan_round(deltas: Sequence[Work], settings: DiLoCo) -> RoundPlan:
    """The plan for a round of one or more deltas."""
    return RoundPlan(_weights(deltas, settings), _step(deltas, settings), _codec(deltas))


def _weights(deltas: Sequence[Work], settings: DiLoCo) -> tuple[float, ...]:
    weights = tuple(
        settings.weight(delta.steps, delta.samples) if delta.steps else 0.0 for delta in deltas
    )
    if not any(weights):
        return (1.0,) * len(deltas)
    return weights


def _step(deltas: Sequence[Work], settings: DiLoCo) -> OuterStep | None:
    if len(deltas) == 1 and deltas[0].absolute:
        return None
    if all(delta.parting for delta in deltas):
        # Parting deltas come one by one. At full weight they would sum instead of averaging.
        share = len(deltas) / max(delta.cohort for delta in deltas)
        return OuterStep(optimizer="nesterov", lr=min(share, 1.0), momentum=0.0)
    return OuterStep(
        optimizer=settings.outer_optimizer, lr=settings.outer_lr, momentum=settings.momentum
    )


def _codec(deltas: Sequence[Work]) -> str:
    """The update is as exact as the most exact of the deltas."""
    densest = max((codec_named(delta.codec) for delta in deltas), key=lambda codec: codec.bits)
    return densest.update_codec or densest.name
