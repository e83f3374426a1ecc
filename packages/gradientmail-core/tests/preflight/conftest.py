import numpy as np
import pytest

import gradientmail as gm
from gradientmail.preflight import Preflight
from support.runs import POLL


class Network:
    """Two layers with gradients worked out by hand, and the ways to get them wrong."""

    def __init__(self, seed=0, width=8, slope=0.0, transposed=False, dtype=np.float32):
        random = np.random.default_rng(seed)
        self.slope, self.transposed = slope, transposed
        self.arrays = {
            "hidden": (random.normal(size=(width, width)) / width**0.5).astype(dtype),
            "head": (random.normal(size=width) / width**0.5).astype(dtype),
        }
        data = np.random.default_rng(99)
        self.batch = {"x": data.normal(size=(16, width)), "y": data.normal(size=16)}

    def evaluate(self, adapter, batch):
        hidden, head = (self.arrays[name].astype(np.float64) for name in ("hidden", "head"))
        before = batch["x"] @ (hidden.T if self.transposed else hidden)
        gate = np.where(before > 0, 1.0, self.slope)
        miss = (before * gate) @ head - batch["y"]
        inner = batch["x"].T @ (np.outer(miss, head) * gate) / len(miss)
        gradients = {
            "hidden": inner.T if self.transposed else inner,
            "head": (before * gate).T @ miss / len(miss),
        }
        return np.mean(miss**2) / 2, gradients

    def preflight(self, **arguments):
        return Preflight(self.evaluate, **{"batch": self.batch, **arguments})

    def join(self, mailbox, **arguments):
        defaults = {
            "preflight": self.preflight(),
            "algorithm": gm.DiLoCo(sync_every=1, fragments=1),
            "poll_interval": POLL,
        }
        return gm.Session(self.arrays, mailbox=mailbox, **{**defaults, **arguments})


@pytest.fixture
def network():
    return Network
