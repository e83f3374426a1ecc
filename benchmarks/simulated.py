"""The home-link run under the simulator, which reaches sizes that one machine cannot host."""

import asyncio
import logging

import gradientmail as gm
from benchmarks import schedule
from gradientmail.testing import Faults
from gradientmail.testing.simulation.learners import Job, Life, Machine
from gradientmail.testing.simulation.loop import SimulatedLoop
from gradientmail.testing.simulation.store import WatchedStore

CYCLES = 6


def measure() -> dict[str, object]:
    """The figures of ``schedule`` for growing runs. Arithmetic takes next to no time here."""
    logging.disable(logging.WARNING)
    return {f"{nodes} nodes": simulate(nodes) for nodes in (16, 64, 256)}


def simulate(nodes: int, slow: str | None = None) -> dict[str, float]:
    """One run, of which the first node may be ``slow`` in its compute or its link."""
    return SimulatedLoop(0).run(_run(nodes, slow))


async def _run(nodes: int, slow: str | None) -> dict[str, float]:
    store, algorithm = WatchedStore(), schedule.ALGORITHM
    job = Job(
        algorithm=algorithm, width=schedule.PARAMETERS // algorithm.fragments, part_size=1 << 20
    )
    lives = []
    for index in range(nodes):
        step, uplink, downlink = schedule.hardware(slow if index == 0 else None)
        link = Faults(latency=schedule.ROUND_TRIP, jitter=0.005, uplink=uplink, downlink=downlink)
        options = gm.Options(connect_timeout=600)
        machine = Machine(name=f"node-{index}", step_seconds=step, link=link, options=options)
        lives.append(life := Life(index, job, machine, store, seed=index))
        life.hung = True
        while index == 0 and life.node is None:
            await asyncio.sleep(0.1)
    while not all(life.node for life in lives):
        await asyncio.sleep(0.1)
    for life in lives:
        life.hung = False
    samples = []
    for cycles in (schedule.WARM_UP, schedule.WARM_UP + CYCLES):
        while len(store.log) < cycles * algorithm.fragments:
            await asyncio.sleep(0.01)
        traffic = [(life.link.uploaded, life.link.requests.total()) for life in lives]
        samples.append(schedule.Sample(len(store.log), lives[-1].steps, traffic))
    return schedule.figures(*samples, store.log)
