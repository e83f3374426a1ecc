"""How much sooner a node's background is done with two cores than with one.

A lone learner waits for each round, so nothing overlaps with anything else: it encodes its delta,
closes the round and prepares the correction. The time is that of a cycle, less the processor time
of the training thread. The mailbox is in memory.
"""

import logging
import multiprocessing
import os
import time

import gradientmail as gm
from benchmarks.models import even_model
from gradientmail.mailbox.memory import MemoryMailbox

PARAMETERS, FRAGMENTS, CYCLES, TURNS = 200_000_000, 8, 4, 3


def measure() -> dict[str, object]:
    """Each backend, on one core and on two in turns. Linux only."""
    cores = sorted(os.sched_getaffinity(0))
    figures: dict[str, object] = {}
    for backend in ("numpy", "numba"):
        turns = [[_on(cores[:count], backend) for count in (1, 2)] for _ in range(TURNS)]
        one, two = map(min, zip(*turns, strict=True))
        figures[backend] = {
            "one_core_nanoseconds": one / PARAMETERS * 1e9,
            "two_cores_nanoseconds": two / PARAMETERS * 1e9,
            "ratio": one / two,
        }
    return figures


def _on(cores: list[int], backend: str) -> float:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(_quickest_cycle, (backend,))
    finally:
        os.sched_setaffinity(0, before)


def _quickest_cycle(backend: str) -> float:
    logging.disable(logging.WARNING)
    model = even_model(PARAMETERS)
    algorithm = gm.DiLoCo(sync_every=FRAGMENTS, fragments=FRAGMENTS, codec="int8", overlap_steps=0)
    seconds = []
    with gm.Session(
        model, mailbox=MemoryMailbox(), algorithm=algorithm, backend=backend, poll_interval=0.005
    ) as session:
        for _ in range(1 + CYCLES):
            for layer in model.values():
                layer += 1e-3
            began = time.perf_counter() - time.thread_time()
            for _ in range(FRAGMENTS):
                session.step()
            seconds.append(time.perf_counter() - time.thread_time() - began)
    return min(seconds[1:])
