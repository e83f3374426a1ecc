"""Time inside ``step()`` and peak memory, for large models: real processes, through a folder."""

import logging
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import gradientmail as gm
from benchmarks.costs import SIZES, copy_seconds
from benchmarks.models import even_model

FRAGMENTS, SYNC_EVERY, CYCLES = 8, 40, 4
CASES = [("int8", 2), ("fp32", 2), ("int8", 8), ("fp32", 8)]


def measure() -> dict[str, object]:
    """Each case at 100M parameters, and the two-node cases at 10M as well."""
    return {
        f"{codec}, {nodes} nodes, {name}": run(codec, nodes, size)
        for codec, nodes in CASES
        for name, size in SIZES.items()
        if nodes == 2 or name == "100M"
    }


def run(codec: str, nodes: int, size: int) -> dict[str, float]:
    """The worst node's memory over its whole life, and the median node's time in ``step()``."""
    spawn, copy = multiprocessing.get_context("spawn"), copy_seconds(size)
    # All nodes share this machine's cores, so a cycle gets longer with their number and size.
    step_seconds = max(nodes * size * 2.5e-8, 2) / SYNC_EVERY
    with tempfile.TemporaryDirectory() as folder, spawn.Pool(nodes, maxtasksperchild=1) as pool:
        algorithm = gm.DiLoCo(sync_every=SYNC_EVERY, fragments=FRAGMENTS, codec=codec)
        url = Path(folder) / "run"
        jobs = [(url, algorithm, index, nodes, size, step_seconds) for index in range(nodes)]
        training, peaks, seconds, running, processor = zip(
            *pool.starmap(_node, jobs, chunksize=1), strict=True
        )
    return {
        "bytes_per_parameter": max(peaks) / size,
        "bytes_per_parameter_before_closing": max(training) / size,
        "step_copies": statistics.median(seconds) / copy,
        "step_processor_copies": statistics.median(running) / copy,
        "step_nanoseconds": statistics.median(seconds) / size * 1e9,
        "processor_nanoseconds": statistics.median(processor) / size * 1e9,
    }


def _node(url, algorithm, index, nodes, size, step_seconds) -> tuple[float, ...]:
    logging.disable(logging.WARNING)
    # A first, tiny run loads the code and the plugins, which do not grow with the model.
    with gm.Session(even_model(1000), mailbox=url.with_name(f"warm-up-{index}")) as session:
        session.step()
    model, inside = even_model(size), []
    before = _peak_bytes()
    while index and not (url / "manifest.json").exists():
        time.sleep(0.1)
    with gm.Session(model, mailbox=url, algorithm=algorithm, learner_id=f"node-{index}") as session:
        session.wait_for(learners=nodes)
        layers, began = list(model.values()), time.process_time()
        while (rounds := session.progress.rounds) < CYCLES * FRAGMENTS:
            time.sleep(step_seconds)
            layers[len(inside) % len(layers)] += 1e-3
            entered = np.array([time.perf_counter(), time.thread_time()])
            session.step()
            inside.append(
                (rounds // FRAGMENTS, np.array([time.perf_counter(), time.thread_time()]) - entered)
            )
        processor, training = (time.process_time() - began) / CYCLES, _peak_bytes() - before
    cycles = [sum(s for cycle, s in inside if cycle == wanted) for wanted in range(1, CYCLES)]
    return training, _peak_bytes() - before, *np.mean(cycles, axis=0), processor


def _peak_bytes() -> int:
    """The high-water mark of this process. That of ``getrusage`` is inherited from the parent."""
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
