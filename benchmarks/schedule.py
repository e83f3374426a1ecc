"""Do commits keep their schedule over home links? Real sessions, one process each, on MinIO."""

import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import gradientmail as gm
from benchmarks.links import Links, Wire
from support import Minio
from support.runs import committed_steps, records, wait_until

PARAMETERS = 1_000_000
ALGORITHM = gm.DiLoCo(sync_every=80, fragments=8, codec="int8")
STEP_SECONDS, ROUND_TRIP = 0.05, 0.03
# A whole keyframe period, so that every fragment's keyframe falls into the measurement.
WARM_UP, CYCLES = 2, 17
IDLE_SECONDS = 32
CASES = [(4, None), (16, None), (4, "compute"), (4, "link"), (16, "compute"), (16, "link")]


@dataclass(frozen=True)
class Sample:
    """The rounds so far, a full-speed node's steps, and each node's uploaded bytes and requests."""

    rounds: int
    steps: int
    traffic: list[tuple[int, int]]


def hardware(slow: str | None) -> tuple[float, float, float]:
    """Seconds a step, and bytes a second up and down: one and four fp32 models an interval."""
    uplink = 4 * PARAMETERS / (ALGORITHM.sync_every * STEP_SECONDS) / (4 if slow == "link" else 1)
    return STEP_SECONDS * (4 if slow == "compute" else 1), uplink, 4 * uplink


def figures(
    first: Sample, last: Sample, log: list[gm.RoundRecord], algorithm: gm.DiLoCo = ALGORITHM
) -> dict[str, float]:
    """What happened between two samples."""
    rounds = last.rounds - first.rounds
    cycles, window = rounds / algorithm.fragments, log[first.rounds : last.rounds]
    uploads, requests = (np.array(last.traffic) - np.array(first.traffic)).T
    listed = [[entry.learner for entry in record.participants] for record in window]
    return {
        "interval_ratio": (last.steps - first.steps) / cycles / algorithm.sync_every,
        "busiest_upload": float(uploads.max() / PARAMETERS / cycles),
        "busiest_requests": float(requests.max() / rounds),
        "first_node_rounds": statistics.fmean("node-0" in names for names in listed),
        "participation": statistics.fmean(map(len, listed)) / len(uploads),
        "closing_seconds": statistics.median(record.seconds for record in window),
    }


def measure() -> dict[str, object]:
    """Every case."""
    with tempfile.TemporaryDirectory() as folder, Minio(Path(folder)) as minio:
        os.environ.update(minio.environment)
        return {
            f"{nodes} nodes" + (f", one with a slow {slow}" if slow else ""): run(
                minio, nodes, slow
            )
            for nodes, slow in CASES
        }


def run(minio: Minio, nodes: int, slow: str | None) -> dict[str, float]:
    """One run. Only the case without a slow node also measures an idle spell."""
    spawn, url, links = multiprocessing.get_context("spawn"), minio.new_url(), Links(minio.port)
    gm.Session(_model(), mailbox=url, algorithm=ALGORITHM, learner_id="founder").close()
    # Shared without locks: whether to wait (0), train (1) or leave (2), and each node's counts.
    order, steps, rounds = (
        spawn.RawValue("i"),
        spawn.RawArray("i", nodes),
        spawn.RawArray("i", nodes),
    )
    uplinks, processes = [], []
    for index in range(nodes):
        step, up, down = hardware(slow if index == 0 else None)
        uplinks.append(Wire(up, ROUND_TRIP / 2))
        port = links.add(uplinks[-1], Wire(down, ROUND_TRIP / 2))
        rounds[index] = -1
        arguments = (url, port, index, step, order, steps, rounds)
        processes.append(spawn.Process(target=_node, args=arguments, daemon=True))
        processes[-1].start()

    def sample_at(cycles: int) -> Sample:
        wait_until(lambda: rounds[-1] >= cycles * ALGORITHM.fragments, timeout=900, pause=0.02)
        return Sample(rounds[-1], steps[-1], [(wire.carried, wire.requests) for wire in uplinks])

    wait_until(lambda: min(rounds) == 0, timeout=300, pause=0.1)
    order.value = 1
    first, last = sample_at(WARM_UP), sample_at(WARM_UP + CYCLES)
    idle = {}
    if slow is None and nodes == 4:
        order.value = 0
        time.sleep(IDLE_SECONDS / 2)
        before = sample_at(0)
        time.sleep(IDLE_SECONDS)
        requests = np.array(sample_at(0).traffic) - np.array(before.traffic)
        idle = {"idle_requests_per_second": float(requests[:, 1].max() / IDLE_SECONDS)}
    order.value = 2
    for process in processes:
        process.join()
        assert process.exitcode == 0
    log = records(url)
    kept = min(committed_steps(log, "node-0", fragment) for fragment in range(ALGORITHM.fragments))
    return figures(first, last, log) | idle | {"first_node_work_committed": kept / steps[0]}


def _model() -> dict[str, np.ndarray]:
    return {f"layer{index}": np.zeros(PARAMETERS // 16, np.float32) for index in range(16)}


def _node(url: str, port: int, index: int, step_seconds: float, order, steps, rounds) -> None:
    logging.disable(logging.WARNING)
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
    model = _model()
    work = np.random.default_rng(index).standard_normal(PARAMETERS // 16, np.float32) * 1e-3
    layers = list(model.values())
    with gm.Session(model, mailbox=url, learner_id=f"node-{index}") as session:
        rounds[index] = 0
        while order.value < 2:
            time.sleep(step_seconds)
            if order.value == 1:
                layers[steps[index] % len(layers)] += work
                session.step()
                steps[index] += 1
                rounds[index] = session.progress.rounds
