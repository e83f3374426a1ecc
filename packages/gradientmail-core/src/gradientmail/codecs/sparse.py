"""Codecs that keep a few values of each chunk. The Array API cannot scatter, so the host does."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradientmail.backends import Array, Backend
from gradientmail.codecs.base import Codec, Fields, expect, expect_finite, spans
from gradientmail.codecs.floats import Fp32
from gradientmail.serialization import Floats

CHUNK = 4096
KEPT = 64


class TopK(Codec):
    """SparseLoCo: the 64 largest of every 4,096 values, as 12-bit offsets and 2-bit codes.

    A code is a sign and a choice between the chunk's two magnitudes, its ``levels``.
    """

    name = "topk"
    bits = (KEPT * 14 + 64) / CHUNK
    feedback = 0.95
    update_codec = "sparse"
    parting_codec = "int8"

    def encode(self, backend: Backend, values: Floats) -> Fields:
        offsets, codes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        levels = [np.empty(0, np.float32)]
        for rows in _chunks(values, backend.block):
            columns = _largest(backend, rows)
            kept = np.take_along_axis(rows, columns, axis=1)
            high, pair = _two_levels(backend, kept)
            offsets.append(columns.reshape(-1))
            codes.append((high + 2 * (kept < 0)).reshape(-1))
            levels.append(pair.reshape(-1))
        return {
            "offsets": _pack_bits(np.concatenate(offsets), 12),
            "codes": _pack_bits(np.concatenate(codes), 2),
            "levels": np.concatenate(levels),
        }

    def decode(self, backend: Backend, fields: Fields, size: int) -> Iterator[Array]:
        counts = np.minimum(size - np.arange(0, size, CHUNK), KEPT)
        total = int(counts.sum())
        expect(
            fields,
            offsets=("U8", (total * 12 + 7) // 8),
            codes=("U8", (total * 2 + 7) // 8),
            levels=("F32", 2 * counts.size),
        )
        expect_finite(fields["levels"], "levels")
        codes = _unpack_bits(fields["codes"], 2, total)
        magnitudes = fields["levels"][2 * np.repeat(np.arange(counts.size), counts) + codes % 2]
        values = np.where(codes < 2, magnitudes, -magnitudes)
        return _scatter(backend, counts, _unpack_bits(fields["offsets"], 12, total), values, size)


class Sparse(Codec):
    """Lossless: the values that are not zero, or all of them where that is smaller.

    It carries the union of top-k deltas, which loses over half its energy if cut to k again.
    """

    name = "sparse"
    bits = 3

    def encode(self, backend: Backend, values: Floats) -> Fields:
        positions = np.flatnonzero(values != 0)
        if 3 * positions.size >= 2 * values.size:
            return Fp32().encode(backend, values)
        counts = np.bincount(positions // CHUNK, minlength=-(-values.size // CHUNK))
        return {
            "counts": counts.astype(np.uint16),
            "offsets": (positions % CHUNK).astype(np.uint16),
            "values": values[positions],
        }

    def decode(self, backend: Backend, fields: Fields, size: int) -> Iterator[Array]:
        if "counts" in fields:
            total = fields["offsets"].size if "offsets" in fields else 0
            chunks = -(-size // CHUNK)
            expect(fields, counts=("U16", chunks), offsets=("U16", total), values=("F32", total))
            if fields["counts"].sum() != total:
                raise ValueError("has counts that do not add up to its offsets")
            decoded = _scatter(backend, fields["counts"], fields["offsets"], fields["values"], size)
        else:
            decoded = Fp32().decode(backend, fields, size)
        expect_finite(fields["values"], "values")
        return decoded


def _chunks(values: Floats, block: int) -> Iterator[Floats]:
    """Matrices with one chunk a row. The remainder is a shorter row of its own."""
    whole = values.size - values.size % CHUNK
    yield from (values[span].reshape(-1, CHUNK) for span in spans(whole, block))
    if whole < values.size:
        yield values[whole:].reshape(1, -1)


def _largest(backend: Backend, rows: Floats) -> NDArray[np.intp]:
    """The columns of each row's largest magnitudes, in order. Ties go to the earliest."""
    xp, count = backend.xp, min(KEPT, rows.shape[1])
    magnitudes = xp.abs(backend.from_numpy(rows))
    rank = rows.shape[1] - count
    threshold = xp.sort(magnitudes, axis=1, stable=False)[:, rank : rank + 1]
    chosen = backend.to_numpy(magnitudes >= threshold)
    if np.count_nonzero(chosen) > count * len(rows):
        above = backend.to_numpy(magnitudes > threshold)
        tied = chosen & ~above
        chosen = above | tied & (tied.cumsum(axis=1) <= count - above.sum(axis=1, keepdims=True))
    return np.flatnonzero(chosen).reshape(-1, count) % np.intp(rows.shape[1])


def _two_levels(backend: Backend, kept: Floats) -> tuple[NDArray[np.bool_], Floats]:
    """Split each row's magnitudes at their mean: which are above, and the mean of each side."""
    xp = backend.xp
    magnitudes = xp.abs(backend.from_numpy(kept))
    high = magnitudes > xp.mean(magnitudes, axis=1, keepdims=True)
    levels = []
    for side in (xp.astype(~high, xp.float32), xp.astype(high, xp.float32)):
        levels.append(xp.sum(magnitudes * side, axis=1) / xp.clip(xp.sum(side, axis=1), min=1.0))
    return backend.to_numpy(high), backend.to_numpy(xp.stack(levels, axis=1))


def _scatter(
    backend: Backend, counts: NDArray[Any], offsets: NDArray[Any], values: Floats, size: int
) -> Iterator[Array]:
    positions = np.repeat(np.arange(0, size, CHUNK), counts) + offsets
    if positions.size and (offsets.max() >= CHUNK or positions.max() >= size):
        raise ValueError("has indices that are out of range")
    if (np.diff(positions) <= 0).any():
        raise ValueError("has indices that are repeated or out of order")
    for span in spans(size, backend.block):
        first, last = np.searchsorted(positions, (span.start, span.stop))
        block = np.zeros(span.stop - span.start, np.float32)
        block[positions[first:last] - span.start] = values[first:last]
        yield backend.from_numpy(block)


def _pack_bits(numbers: NDArray[Any], width: int) -> NDArray[np.uint8]:
    bits = (numbers[:, None] >> np.arange(width)) & 1
    return np.packbits(bits.astype(np.uint8), bitorder="little")


def _unpack_bits(packed: NDArray[Any], width: int, count: int) -> NDArray[np.int64]:
    bits = np.unpackbits(packed, count=count * width, bitorder="little").reshape(count, width)
    numbers: NDArray[np.int64] = bits @ (1 << np.arange(width))
    return numbers
