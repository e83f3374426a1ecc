"""Whether a round is boosted, and what its ``Booster`` needs to know of the deltas and the run."""

import math
import statistics
from collections.abc import Sequence

from gradientmail.adapters.momentum import USUAL_MEMORY
from gradientmail.algorithms.boost import Boost, Boosted, Booster
from gradientmail.algorithms.policy import RoundPlan
from gradientmail.concurrency.tasks import on_worker
from gradientmail.format.payload import norms_of
from gradientmail.format.records import RoundRecord
from gradientmail.format.replica import Replica
from gradientmail.format.state import RunState
from gradientmail.node.rounds.merging import Contribution
from gradientmail.settings import share_of


async def with_boost(
    plan: RoundPlan,
    deltas: Sequence[Contribution],
    replica: Replica,
    state: RunState,
    record: RoundRecord,
) -> tuple[RoundPlan, Booster | None]:
    """Under the boosted merge, a round is either boosted or takes the mean without momentum."""
    merge = state.algorithm.merger
    if not isinstance(merge, Boosted):
        return plan, None
    weighted = zip(deltas, plan.weights, strict=True)
    counted = [delta for delta, weight in weighted if weight and delta.header.steps]
    # The boost checks itself against the momentum, so it needs some.
    if not (plan.whole and len(counted) > 1 and state.algorithm.momentum):
        return plan.with_momentum(0.0), None
    total = sum(plan.weights)
    return plan, Booster(
        merge,
        record.boost or Boost(),
        tensors=len(replica.layout.pieces),
        shares=[weight / total for weight in plan.weights],
        steps=statistics.median_low(delta.header.steps for delta in counted),
        rate=statistics.median_low(delta.rate for delta in counted),
        cycles_left=_cycles_left(deltas, state, record),
        memory=statistics.median_high(delta.header.memory or USUAL_MEMORY for delta in counted),
        change=await on_worker(_least_change, counted, replica),
    )


def _cycles_left(deltas: Sequence[Contribution], state: RunState, record: RoundRecord) -> float:
    """After this round, if the later ones hold as much work."""
    if not (budget := state.budget):
        return math.inf
    steps = sum(delta.header.steps for delta in deltas)
    samples = sum(delta.header.samples for delta in deltas)
    if not (share := share_of(budget, steps, samples)):
        return math.inf
    return (1 - share_of(budget, record.steps, record.samples)) / share - 1


def _least_change(deltas: Sequence[Contribution], replica: Replica) -> float:
    """See ``Booster``. Tensors that are still all zero do not count."""
    sizes = norms_of(replica.layout, replica.weights)
    by_tensor = zip(*(delta.header.norms for delta in deltas), strict=True)
    moves = map(statistics.fmean, by_tensor)
    changes = [move / size for move, size in zip(moves, sizes, strict=True) if move and size]
    return min(changes, default=0.0)
