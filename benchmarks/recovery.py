"""How long a run on MinIO goes without a commit after a fault, with default settings."""

import itertools
import os
import signal
import tempfile
import time
from pathlib import Path

from support import Minio
from support.learner import STEP_SECONDS
from support.processes import Cluster

KILLS = {"the closer": "log/", "a learner": "deltas/"}
# The steps of a cycle whose eight rounds are five seconds apart. Leases then rest.
_FIVE_SECONDS = round(8 * 5 / STEP_SECONDS)


def measure() -> dict[str, object]:
    """The seconds for each fault, with three nodes."""
    with tempfile.TemporaryDirectory() as folder, Minio(Path(folder)) as minio:
        os.environ.update(minio.environment)
        figures = {
            f"kill -9 of {victim}, quorum {quorum}": kill(minio.new_url(), quorum, moment)
            for quorum, (victim, moment) in itertools.product((1, 3), KILLS.items())
        }
        for victim, moment in KILLS.items():
            name = f"kill -9 of {victim}, quorum 3, a round every 5 s"
            figures[name] = kill(minio.new_url(), 3, moment, _FIVE_SECONDS, rounds=8)
        return figures | {"SIGTERM, quorum 3": terminate(minio.new_url())}


def kill(
    url: str, quorum: int, moment: str, sync_every: int = 50, rounds: int = 40
) -> dict[str, float]:
    """A node dies as it is about to write an object under ``moment``."""
    with Cluster(url) as cluster:
        settings = {"quorum_size": quorum, "sync_every": sync_every}
        victim, *_ = cluster.start("abc", settings=settings)
        cluster.await_rounds("abc")
        victim.tell(f"harm {moment} killed")
        victim.exit_status()
        return {"longest_gap": _longest_gap(cluster, rounds)}


def terminate(url: str) -> dict[str, float]:
    """A node flushes its work and exits."""
    with Cluster(url) as cluster:
        victim, *_ = cluster.start("abc", settings={"quorum_size": 3})
        cluster.await_rounds("abc")
        began = time.monotonic()
        victim.process.send_signal(signal.SIGTERM)
        victim.exit_status()
        return {"exit": time.monotonic() - began, "longest_gap": _longest_gap(cluster)}


def _longest_gap(cluster: Cluster, rounds: int = 40) -> float:
    cluster.await_rounds("bc", count=rounds)
    # The nodes share this machine's wall clock.
    return max(after.time - before.time for before, after in itertools.pairwise(cluster.log))
