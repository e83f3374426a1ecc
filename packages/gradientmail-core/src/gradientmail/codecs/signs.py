"""Codecs of one and two bits, whose levels suit normally distributed values.

They have no code for zero and round coarsely. What they get wrong stays in the learner's weights,
and goes out with its next delta.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from gradientmail.backends import Array, Backend, Namespace
from gradientmail.codecs.base import Codec, Fields, expect, expect_finite, spans
from gradientmail.serialization import Floats

GROUP = 256
# A smaller scale is stored as zero, so that no decoded value is subnormal.
_SMALLEST_SCALE = 2.0**-100


class _Levels(Codec):
    """``value = level[code] * scale``, with one scale for each group.

    A group is cut into ``8 / width`` runs. Each byte holds one code of each run, the first lowest.
    """

    width: ClassVar[int]
    # A learner's last delta has no next one to make up for its rounding.
    parting_codec = "int4"

    @abstractmethod
    def _quantize(self, xp: Namespace, rows: Array, counts: Array) -> tuple[Array, Array]:
        """The codes, in float32, and each row's scale. A row has ``counts`` values, then zeros."""

    @abstractmethod
    def _levels(self, xp: Namespace, codes: Array) -> Array:
        """What float32 codes stand for at a scale of 1, in a new array."""

    def encode(self, backend: Backend, values: Floats) -> Fields:
        xp = backend.xp
        groups = _groups(values.size)
        row_bytes = GROUP * self.width // 8
        packed = np.empty((groups, row_bytes), np.uint8)
        scales = np.empty((groups, 1), np.float32)
        for span in spans(values.size, backend.block):
            block = values[span]
            counts = np.full((_groups(block.size), 1), GROUP, np.float32)
            if padding := -block.size % GROUP:
                block = np.concatenate([block, np.zeros(padding, np.float32)])
                counts[-1] -= padding
            rows = backend.from_numpy(block.reshape(-1, GROUP))
            codes, scale = self._quantize(xp, rows, backend.from_numpy(counts))
            total = codes[:, :row_bytes]
            for run in range(1, 8 // self.width):
                run_codes = codes[:, run * row_bytes : (run + 1) * row_bytes]
                total = total + run_codes * float(1 << run * self.width)
            packed[_rows(span)] = backend.to_numpy(xp.astype(total, xp.uint8))
            scales[_rows(span)] = backend.to_numpy(scale)
        scales[scales < _SMALLEST_SCALE] = 0
        return {"codes": packed.reshape(-1), "scales": scales.reshape(-1)}

    def decode(self, backend: Backend, fields: Fields, size: int) -> Iterator[Array]:
        xp = backend.xp
        groups = _groups(size)
        row_bytes = GROUP * self.width // 8
        expect(fields, codes=("U8", groups * row_bytes), scales=("F32", groups))
        expect_finite(fields["scales"], "scales")
        packed = fields["codes"].reshape(groups, row_bytes)
        scales = fields["scales"].reshape(groups, 1)
        mask = (1 << self.width) - 1
        for span in spans(size, backend.block):
            block = backend.from_numpy(packed[_rows(span)])
            runs = [(block >> shift) & mask for shift in range(0, 8, self.width)]
            rows = self._levels(xp, xp.astype(xp.concat(runs, axis=1), xp.float32))
            rows *= backend.from_numpy(scales[_rows(span)])
            yield xp.reshape(rows, (-1,))[: span.stop - span.start]


class Int1(_Levels):
    """The sign, times the group's mean magnitude."""

    name = "int1"
    bits = 1.125
    width = 1

    def _quantize(self, xp: Namespace, rows: Array, counts: Array) -> tuple[Array, Array]:
        scale = xp.sum(xp.abs(rows), axis=1, keepdims=True) / counts
        return xp.astype(rows > 0, xp.float32), scale

    def _levels(self, xp: Namespace, codes: Array) -> Array:
        return codes * 2.0 - 1.0


class Int2(_Levels):
    """Four evenly spaced levels, at ±0.5 and ±1.5 times the scale that fits the group best."""

    name = "int2"
    bits = 2.125
    width = 2

    def _quantize(self, xp: Namespace, rows: Array, counts: Array) -> tuple[Array, Array]:
        magnitudes = xp.abs(rows)
        # For normal values, the best step between levels is about their root mean square.
        threshold = xp.sum(magnitudes, axis=1, keepdims=True) / counts * 1.25
        sizes = xp.astype(magnitudes > threshold, xp.float32) + 0.5
        # The least-squares scale for these codes. Each value of padding has the size 0.5.
        squares = xp.sum(sizes * sizes, axis=1, keepdims=True) - (GROUP - counts) * 0.25
        scale = xp.sum(magnitudes * sizes, axis=1, keepdims=True) / squares
        return xp.where(rows > 0, 1.5 + sizes, 1.5 - sizes), scale

    def _levels(self, xp: Namespace, codes: Array) -> Array:
        return codes - 1.5


def _groups(size: int) -> int:
    return -(-size // GROUP)


def _rows(span: slice) -> slice:
    return slice(span.start // GROUP, _groups(span.stop))
