"""Codecs that store each value as a float."""

from collections.abc import Iterator

import numpy as np

from gradientmail.backends import Array, Backend
from gradientmail.codecs.base import Codec, Fields, blocks, expect, spans
from gradientmail.serialization import DTYPES, Floats


class Fp32(Codec):
    """Lossless, and without a copy."""

    name = "fp32"
    bits = 32

    def encode(self, backend: Backend, values: Floats) -> Fields:
        return {"values": values}

    def decode(self, backend: Backend, fields: Fields, size: int) -> Iterator[Array]:
        expect(fields, values=("F32", size))
        return blocks(backend, fields["values"])


class Bf16(Codec):
    """Rounds to the nearest bfloat16. The Array API has no such dtype, so the host casts."""

    name = "bf16"
    bits = 16

    def encode(self, backend: Backend, values: Floats) -> Fields:
        return {"values": values.astype(DTYPES["BF16"])}

    def decode(self, backend: Backend, fields: Fields, size: int) -> Iterator[Array]:
        expect(fields, values=("BF16", size))
        values = fields["values"]
        return (
            backend.from_numpy(values[span].astype(np.float32))
            for span in spans(size, backend.block)
        )
