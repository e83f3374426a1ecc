"""What a node's requests cost at S3's prices, and how long a kill holds a run up, simulated."""

import itertools
import logging

from gradientmail.testing.simulation.loop import SimulatedLoop
from support.bills import longest_gap_after_a_kill, monthly_dollars

GAPS = (5, 60)
VICTIMS = ("closer", "learner")
SEEDS = 8


def measure() -> dict[str, object]:
    """For a model whose fragments are one part each, by the seconds between rounds."""
    logging.disable(logging.WARNING)
    return {f"a round every {gap} s": at_pace(gap) for gap in GAPS}


def at_pace(gap: int) -> dict[str, object]:
    """The mean over the nodes of a run, and the worst of several kills among three."""
    dollars = {
        f"{nodes} nodes": SimulatedLoop(0).run(monthly_dollars(nodes, gap, rounds=192))
        for nodes in (1, 2, 3, 4, 8)
    }
    gaps = {
        f"{victim}, quorum {quorum}": max(
            SimulatedLoop(seed).run(longest_gap_after_a_kill(gap, victim, quorum, seed))
            for seed in range(SEEDS)
        )
        for quorum, victim in itertools.product((1, 3), VICTIMS)
    }
    return {"dollars_per_month": dollars, "longest_gap_after_a_kill": gaps}
