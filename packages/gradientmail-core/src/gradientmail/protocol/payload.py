"""A fragment's worth of encoded values: the content of a delta or of an update."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gradientmail.backends import Array, Backend
from gradientmail.codecs import Codec, Fields, codec_named
from gradientmail.codecs.base import norm
from gradientmail.errors import CorruptObjectError
from gradientmail.protocol import keys
from gradientmail.protocol.buffers import BufferReader, Buffers, with_buffers
from gradientmail.protocol.layout import Layout, Segment
from gradientmail.protocol.memory import off_heap
from gradientmail.protocol.sealing import Part
from gradientmail.serialization import Floats


@dataclass(frozen=True)
class PartReader:
    """Decodes the segments of one part, which is stored at ``key``."""

    key: str
    codec: str
    part: Part

    def blocks(self, backend: Backend, segment: Segment) -> Iterator[Array]:
        """A segment's values, block by block."""
        fields = self._fields.get(segment.label, {})
        try:
            yield from _codec_for(segment, self.codec).decode(backend, fields, segment.size)
        except ValueError as error:
            raise CorruptObjectError(self.key, str(error)) from None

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
        parts = [
            {
                f"{segment.label}/{field}": array
                if np.may_share_memory(array, values)
                else off_heap(array)
                for segment in segments
                for field, array in _codec_for(segment, codec)
                .encode(backend, values[segment.span])
                .items()
            }
            for segments in layout.parts
        ]
        return cls(layout, codec, with_buffers(layout, list(map(Part, parts)), buffers))

    @property
    def size(self) -> int:
        """The encoded bytes, without headers."""
        return sum(part.size for part in self.parts)

    def reader(self, index: int) -> PartReader:
        """The reader of one part."""
        return PartReader(keys.part(self.stem, index), self.codec, self.parts[index])

    def blocks(self, backend: Backend) -> Iterator[tuple[Segment, slice, Array]]:
        """Every decoded block, with its segment and its span of the flat array."""
        for index, segments in enumerate(self.layout.parts):
            reader = self.reader(index)
            for segment in segments:
                start = segment.span.start
                for block in reader.blocks(backend, segment):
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
        norms = [0.0] * len(self.layout.pieces)
        for segment, _, block in self.blocks(backend):
            norms[segment.piece] = math.hypot(norms[segment.piece], norm(backend, [block]))
        return tuple(norms)


def _codec_for(segment: Segment, codec: str) -> Codec:
    return codec_named("fp32" if segment.exact else codec)
