"""Codecs that store small integers, with one scale for each group of values."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gradientmail.backends import Array, Backend, Namespace
from gradientmail.codecs.base import Codec, Fields, expect, expect_finite, spans
from gradientmail.serialization import DTYPES, Floats

# The smallest number that is not subnormal.
SMALLEST_SCALE = 2.0**-126


class _Scaled(Codec):
    """``value = code * scale``, where the largest magnitude in a group gets the code ``peak``."""

    group: ClassVar[int]
    peak: ClassVar[int]
    dtype: ClassVar[str]
    group_bytes: ClassVar[int]

    @abstractmethod
    def _pack(self, xp: Namespace, codes: Array) -> Array:
        """Rows of whole numbers in float32, as rows of bytes."""

    @abstractmethod
    def _unpack(self, xp: Namespace, packed: Array) -> Array:
        """The inverse of ``_pack``, in a new array."""

    def encode(self, backend: Backend, values: Floats) -> Fields:
        xp, groups = backend.xp, self._groups(values.size)
        packed = np.empty((groups, self.group_bytes), DTYPES[self.dtype])
        scales = np.empty((groups, 1), np.float32)
        for span in spans(values.size, backend.block):
            block = values[span]
            if padding := -block.size % self.group:
                block = np.concatenate([block, np.zeros(padding, np.float32)])
            rows = backend.from_numpy(block.reshape(-1, self.group))
            scale = xp.max(xp.abs(rows), axis=1, keepdims=True) / self.peak
            scale = xp.maximum(scale, xp.zeros_like(scale) + SMALLEST_SCALE)
            packed[self._rows(span)] = backend.to_numpy(self._pack(xp, xp.round(rows / scale)))
            scales[self._rows(span)] = backend.to_numpy(scale)
        return {"codes": packed.reshape(-1), "scales": scales.reshape(-1)}

    def decode(self, backend: Backend, fields: Fields, size: int) -> Iterator[Array]:
        xp = backend.xp
        packed, scales = self.rows(fields, size)
        for span in spans(size, backend.block):
            rows = self._unpack(xp, backend.from_numpy(packed[self._rows(span)]))
            rows *= backend.from_numpy(scales[self._rows(span)])
            yield xp.reshape(rows, (-1,))[: span.stop - span.start]

    def rows(self, fields: Fields, size: int) -> tuple[NDArray[Any], Floats]:
        """The codes and the scales, checked, with one row for each group."""
        groups = self._groups(size)
        expect(fields, codes=(self.dtype, groups * self.group_bytes), scales=("F32", groups))
        expect_finite(fields["scales"], "scales")
        packed = fields["codes"].reshape(groups, self.group_bytes)
        return packed, fields["scales"].reshape(groups, 1)

    def _groups(self, size: int) -> int:
        return -(-size // self.group)

    def _rows(self, span: slice) -> slice:
        return slice(span.start // self.group, self._groups(span.stop))


class Int8(_Scaled):
    """One signed byte a value."""

    name = "int8"
    bits = 8.0625
    group, peak, dtype, group_bytes = 512, 127, "I8", 512

    def _pack(self, xp: Namespace, codes: Array) -> Array:
        return xp.astype(codes, xp.int8)

    def _unpack(self, xp: Namespace, packed: Array) -> Array:
        return xp.astype(packed, xp.float32)


class Int4(_Scaled):
    """Codes plus 8: a group's first half in the low nibbles, its second half in the high ones."""

    name = "int4"
    bits = 4.125
    group, peak, dtype, group_bytes = 256, 7, "U8", 128

    def _pack(self, xp: Namespace, codes: Array) -> Array:
        low, high = codes[:, : self.group_bytes], codes[:, self.group_bytes :]
        return xp.astype(high * 16.0 + low + (8.0 * 16 + 8), xp.uint8)

    def _unpack(self, xp: Namespace, packed: Array) -> Array:
        codes = xp.astype(xp.concat([packed & 15, packed >> 4], axis=1), xp.float32)
        codes -= 8.0
        return codes
