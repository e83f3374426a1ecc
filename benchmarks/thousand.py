"""The part ``simulated`` with 1,024 nodes. It takes over an hour, so it measures one cycle."""

from benchmarks.simulated import chosen_for, simulate

NODES = 1024


def measure() -> dict[str, float]:
    """The second cycle, and then a takeover."""
    return simulate(NODES, algorithm=chosen_for(NODES), warm_up=1, cycles=1)
