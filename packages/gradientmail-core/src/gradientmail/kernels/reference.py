"""The kernels against the Array API. Each works through its segment in the backend's blocks."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from gradientmail.algorithms import Merge, MergeInputs
from gradientmail.algorithms.outer import OuterOptimizer
from gradientmail.backends import Backend, NumpyBackend
from gradientmail.codecs import Codec, Fields
from gradientmail.codecs.base import norm, spans
from gradientmail.kernels.encoded import Encoded
from gradientmail.serialization import DTYPES, Floats


class Kernels:
    """Every array is flat, in float32 and on the host. Any thread may call these."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def subtract(self, left: Floats, right: Floats, dtype: str, out: Floats) -> float:
        """``out = left - right``, each as a tensor of ``dtype`` holds it. Returns the norm.

        Without that rounding, a model's own would be sent as work.
        """
        square = 0.0
        for span in spans(out.size):
            block = np.subtract(_held(left[span], dtype), _held(right[span], dtype), out[span])
            square += float(np.vecdot(block, block))
        return math.sqrt(square)

    def shift(self, new: Floats, old: Floats, dtype: str, own: Encoded, out: Floats) -> None:
        """``out = new - old + own``, with the first two rounded as in ``subtract``."""
        for span, block in zip(spans(out.size), own.blocks(NumpyBackend()), strict=True):
            np.subtract(_held(new[span], dtype), _held(old[span], dtype), out[span])
            out[span] += block

    def encode(self, codec: Codec, values: Floats) -> Fields:
        """See ``Codec.encode``."""
        return codec.encode(self.backend, values)

    def norm(self, encoded: Encoded) -> float:
        """The norm of the decoded values."""
        return norm(self.backend, encoded.blocks(self.backend))

    def combine(
        self,
        merge: Merge,
        deltas: Sequence[Encoded],
        scales: Sequence[float],
        inputs: MergeInputs,
        out: Floats,
    ) -> tuple[list[float], list[Floats]]:
        """Write the merge's first draft of the scaled deltas to ``out``.

        Returns:
            Each delta's squared norm before scaling, and the merge's further drafts.
        """
        backend = self.backend
        squares = [0.0] * len(deltas)
        drafts = [out]
        streams = [delta.blocks(backend) for delta in deltas]
        for span in spans(out.size, backend.block):
            scaled = []
            for position, stream in enumerate(streams):
                block = next(stream)
                squares[position] += backend.xp.vecdot(block, block)
                scaled.append(block if scales[position] == 1 else block * scales[position])
            results = merge.combine(backend.xp, scaled, inputs)
            drafts += [np.empty_like(out) for _ in results[len(drafts) :]]
            for draft, result in zip(drafts, results, strict=True):
                draft[span] = backend.to_numpy(result)
        return list(map(float, squares)), drafts[1:]

    def replay(
        self,
        update: Encoded,
        optimizer: OuterOptimizer | None,
        before: Sequence[Floats],
        after: Sequence[Floats],
    ) -> None:
        """The outer step, from the weights and state ``before`` to those ``after``.

        State that ``before`` lacks is zero. Without an optimizer, the update holds the weights.
        """
        backend = self.backend
        blocks = update.blocks(backend)
        for span, block in zip(spans(update.size, backend.block), blocks, strict=True):
            results = [block]
            if optimizer:
                weights, *state = (backend.from_numpy(array[span]) for array in before)
                state += [backend.xp.zeros_like(weights) for _ in after[len(before) :]]
                weights, new_state = optimizer.step(backend.xp, weights, state, block)
                results = [weights, *new_state]
            for target, result in zip(after, results, strict=True):
                target[span] = backend.to_numpy(result)


@functools.singledispatch
def kernels_for(backend: Backend) -> Kernels:
    """The fastest kernels that a backend has."""
    return Kernels(backend)


def _held(values: Floats, dtype: str) -> Floats:
    return values.astype(DTYPES[dtype]).astype(np.float32) if dtype in ("BF16", "F16") else values
