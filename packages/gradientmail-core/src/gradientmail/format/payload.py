"""A fragment's worth of encoded values: the content of a delta or of an update."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gradientmail.backends import Array, Backend, NumpyBackend
from gradientmail.codecs import Codec, Fields, codec_named
from gradientmail.format import keys
from gradientmail.format.buffers import BufferReader, Buffers, with_buffers
from gradientmail.format.layout import Layout, Segment
from gradientmail.format.sealing import Part
from gradientmail.kernels import Encoded, kernels_for
from gradientmail.kernels.threads import spread, threads_for
from gradientmail.serialization import Floats


@dataclass(frozen=True)
class PartReader:
    """Decodes the segments of one part, which is stored at ``key``."""

    key: str
    codec: str
    part: Part

    def encoded(self, segment: Segment) -> Encoded:
        """One of this part's segments."""
        fields = self._fields.get(segment.label, {})
        return Encoded(self.key, _codec_for(segment, self.codec), fields, segment.size)

    @functools.cached_property
    def _fields(self) -> Mapping[str, Fields]:
        grouped: dict[str, dict[str, NDArray[Any]]] = {}
        for name, array in self.part.arrays.items():
            label, _, field = name.partition("/")
            grouped.setdefault(label, {})[field] = array
        return grouped


@dataclass(frozen=True)
class Payload:
    """Every part of a delta or an update. Buffers that it leaves out did not change."""

    layout: Layout
    codec: str
    parts: Sequence[Part]
    stem: str = ""

    @classmethod
    def encode(
        cls, backend: Backend, layout: Layout, codec: str, values: Floats, buffers: Buffers
    ) -> Self:
        """Encode a flat array. The result may be a view of it."""
        kernels = kernels_for(backend)
        arena = layout.pool.arena(_room_for(layout, codec))
        parts: list[dict[str, NDArray[Any]]] = [{} for _ in layout.parts]
        fresh: dict[int, Fields] = {}

        def encode(segment: Segment) -> None:
            fresh[id(segment)] = kernels.encode(_codec_for(segment, codec), values[segment.span])

        def keep(segment: Segment) -> None:
            for field, array in fresh.pop(id(segment)).items():
                if segment.exact:
                    # As a view, a small tensor would keep all of ``values`` in memory.
                    kept = array.copy()
                elif np.may_share_memory(array, values):
                    kept = array
                else:
                    kept = arena.keep(array)
                parts[segment.part][f"{segment.label}/{field}"] = kept

        spread(encode, layout.segments, threads_for(backend, layout.size), then=keep)
        return cls(layout, codec, with_buffers(layout, list(map(Part, parts)), buffers))

    @property
    def size(self) -> int:
        """The encoded bytes, without headers."""
        return sum(part.size for part in self.parts)

    def reader(self, index: int) -> PartReader:
        """The reader of one part."""
        return PartReader(keys.part(self.stem, index), self.codec, self.parts[index])

    def encoded(self, segment: Segment) -> Encoded:
        """One segment."""
        return self._readers[segment.part].encoded(segment)

    def blocks(self, backend: Backend) -> Iterator[tuple[Segment, slice, Array]]:
        """Every decoded block, with its segment and its span of the flat array."""
        for segment in self.layout.segments:
            start = segment.span.start
            for block in self.encoded(segment).blocks(backend):
                yield segment, slice(start, start + block.shape[0]), block
                start += block.shape[0]

    def buffers(self) -> Buffers:
        """Copies of the buffers that it holds."""
        reader = BufferReader(self.layout, self.stem, self.parts[0])
        for index in reader.parts:
            reader.add(index, self.parts[index])
        return reader.buffers

    def norms(self, backend: Backend) -> tuple[float, ...]:
        """The norm of each piece, as decoded."""
        kernels = kernels_for(backend)
        return piece_norms(self.layout, backend, lambda one: kernels.norm(self.encoded(one)))

    @functools.cached_property
    def _readers(self) -> list[PartReader]:
        return [self.reader(index) for index in range(len(self.parts))]


def norms_of(layout: Layout, values: Floats) -> tuple[float, ...]:
    """The norm of each piece of a flat array, computed on the host."""
    host = NumpyBackend()
    return Payload.encode(host, layout, "fp32", values, {}).norms(host)


def piece_norms(
    layout: Layout, backend: Backend, norm_of: Callable[[Segment], float]
) -> tuple[float, ...]:
    """The norm of each piece, from a pass over its segments that gives theirs."""
    found = spread(norm_of, layout.segments, threads_for(backend, layout.size))
    norms = [0.0] * len(layout.pieces)
    for segment, norm in zip(layout.segments, found, strict=True):
        norms[segment.piece] = math.hypot(norms[segment.piece], norm)
    return tuple(norms)


def _codec_for(segment: Segment, codec: str) -> Codec:
    return codec_named("fp32" if segment.exact else codec)


def _room_for(layout: Layout, codec: str) -> int:
    """About the bytes that encoding makes. Values in fp32 are views, and need none."""
    bits = codec_named(codec).bits
    return 0 if bits >= 32 else math.ceil(layout.size * bits / 8) + 1024 * len(layout.segments)
