"""Would zstd pay on top of a codec? Measured on the deltas of real training."""

import numpy as np
import torch
import zstandard

from benchmarks.costs import best
from benchmarks.quality.model import Copies
from benchmarks.quality.text import Text
from benchmarks.quality.trial import CADENCE, Trial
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
    model, snapshots = Copies(1, seed=0), []
    for step, _ in enumerate(Trial(2 * STEPS, "alone").train(model, Text(), seed=0)):
        if step in (STEPS - CADENCE["sync_every"], STEPS):
            snapshots.append(
                [weight.detach().numpy().flatten() for weight in model.weights.values()]
            )
    return [before - after for before, after in zip(*snapshots, strict=True)]
