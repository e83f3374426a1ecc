"""Would zstd pay on top of a codec? Measured on the deltas of real training."""

import numpy as np
import torch
import zstandard

from benchmarks.costs import best
from benchmarks.quality.gpt_task import Gpt
from benchmarks.quality.trial import SYNC_EVERY
from gradientmail.backends import NumpyBackend
from gradientmail.codecs import codec_named

STEPS, LEVEL = 600, 3


def measure() -> dict[str, object]:
    """For each codec: the share of its bytes that zstd saves, and the time it takes."""
    deltas, compressor, figures = _deltas(), zstandard.ZstdCompressor(LEVEL), {}
    size = sum(delta.size for delta in deltas)
    for name in ("fp32", "bf16", "int8", "int4", "topk"):
        encoded = [codec_named(name).encode(NumpyBackend(), delta) for delta in deltas]
        # Like fields side by side, which is the order that compresses best.
        raw = b"".join(fields[field].tobytes() for field in encoded[0] for fields in encoded)
        figures[name] = {
            "saved": 1 - len(compressor.compress(raw)) / len(raw),
            "nanoseconds": best(lambda raw=raw: compressor.compress(raw)) / size * 1e9,
        }
    return figures


def _deltas() -> list[np.ndarray]:
    """What one interval did to each tensor, half way through a run."""
    torch.set_num_threads(1)
    (module,), training = Gpt().start(seed=0, steps=2 * STEPS, learners=1, apart=False)
    snapshots = []
    for step, _ in enumerate(training):
        if step in (STEPS - SYNC_EVERY, STEPS):
            snapshots.append([weight.detach().numpy().flatten() for weight in module.parameters()])
    return [before - after for before, after in zip(*snapshots, strict=True)]
