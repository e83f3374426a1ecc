"""How the learners on one machine divide its GPUs and its cores."""

import itertools
import os
import subprocess

from gradientmail.cli.launching.output import note
from gradientmail.kernels.threads import usable_cores

GPUS = "CUDA_VISIBLE_DEVICES"
_THREADS = "OMP_NUM_THREADS"


def shares(learners: int) -> list[dict[str, str]]:
    """For each learner, the variables that confine it to its share."""
    common = {}
    if learners > 1 and not os.environ.get(_THREADS):
        common[_THREADS] = str(max(usable_cores() // learners, 1))
    if GPUS in os.environ:
        gpus = _listed(os.environ[GPUS])
    elif gpus := _installed():
        # nvidia-smi numbers the GPUs by their bus, and CUDA by default by their speed.
        common["CUDA_DEVICE_ORDER"] = os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if not gpus:
        return [common] * learners
    return [common | {GPUS: ",".join(share)} for share in _divide(gpus, learners)]


def _divide(gpus: list[str], learners: int) -> list[list[str]]:
    if len(gpus) < learners:
        return [[gpus[index % len(gpus)]] for index in range(learners)]
    # Neighbours stay together, as they tend to have the fastest links.
    each, spare = divmod(len(gpus), learners)
    starts = [index * each + min(index, spare) for index in range(learners + 1)]
    return [gpus[start:end] for start, end in itertools.pairwise(starts)]


def _listed(value: str) -> list[str]:
    """CUDA reads the list only as far as an entry such as -1, which hides the rest."""
    entries = (entry.strip() for entry in value.split(","))
    return list(itertools.takewhile(lambda entry: entry and not entry.startswith("-"), entries))


def _installed() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, check=True, timeout=60)
    except FileNotFoundError:
        return []
    except (OSError, subprocess.SubprocessError):
        note(f"nvidia-smi failed, so no GPUs are shared out. To name them, set {GPUS}.")
        return []
    return [line.decode() for line in answer.stdout.splitlines() if line.isdigit()]
