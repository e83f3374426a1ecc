"""How a fragment's values are arranged: in one flat array in memory, and in parts when stored."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from gradientmail.protocol import keys
from gradientmail.protocol.manifest import Manifest
from gradientmail.protocol.memory import Pool
from gradientmail.serialization import DTYPES, FLOAT_DTYPES, Floats, ParameterSpec, Region


@dataclass(frozen=True)
class Piece:
    """A trainable region, and its ``span`` of the flat array."""

    region: Region
    shape: tuple[int, ...]
    span: slice
    embedding: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Segment:
    """The stretch of a piece that is encoded as one, and its place in a payload."""

    piece: int
    part: int
    label: str
    span: slice
    exact: bool

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)


class Layout:
    """One fragment: its trainable pieces end to end, and its buffers, which ride in part 0."""

    def __init__(self, manifest: Manifest, index: int, specs: Mapping[str, ParameterSpec]) -> None:
        self.index = index
        self.size = 0
        self.pieces: list[Piece] = []
        self.buffers: dict[str, ParameterSpec] = {}
        self._manifest, self.pool = manifest, Pool.shared()
        for region in manifest.regions[index]:
            spec = specs[region.name]
            if spec.role == "buffer":
                narrow = spec.dtype in FLOAT_DTYPES and spec.dtype != "F64"
                dtype = "F32" if narrow else spec.dtype
                self.buffers[spec.name] = ParameterSpec(spec.name, dtype, spec.shape, "buffer")
                continue
            shape = spec.shape
            if region.rows is not None:
                shape = (region.rows[1] - region.rows[0], *shape[1:])
            span = slice(self.size, self.size + math.prod(shape))
            self.pieces.append(Piece(region, shape, span, spec.embedding))
            self.size = span.stop

    @functools.cached_property
    def parts(self) -> list[list[Segment]]:
        """The segments of each part. A piece is cut only if it is larger than a part."""
        limit, parts, room = self._manifest.part_size, [list[Segment]()], self._manifest.part_size
        for index, piece in enumerate(self.pieces):
            for start in range(piece.span.start, piece.span.stop, limit):
                span = slice(start, min(start + limit, piece.span.stop))
                if span.stop - start > room:
                    parts.append([])
                    room = limit
                room -= span.stop - start
                exact = piece.size <= self._manifest.exact_size
                parts[-1].append(Segment(index, len(parts) - 1, str(len(parts[-1])), span, exact))
        return parts

    @functools.cached_property
    def buffer_bytes(self) -> int:
        """The stored size of all buffers."""
        return sum(spec.size * DTYPES[spec.dtype].itemsize for spec in self.buffers.values())

    def part_limit(self, index: int, arrays: int = 1) -> int:
        """Bytes that no honest part exceeds, if it holds ``arrays`` values an element."""
        values = sum(segment.size for segment in self.parts[index])
        entries = len(self.parts[index]) + len(self.pieces) + len(self.buffers)
        return (1 << 16) + 2048 * entries * arrays + 8 * values * arrays + self.buffer_bytes

    def keys(self, stem: str) -> list[str]:
        """Where the parts of a payload of this fragment are stored."""
        return [keys.part(stem, index) for index in range(len(self.parts))]

    def empty(self) -> Floats:
        """A flat array with arbitrary contents."""
        return self.pool.empty(self.size)

    def views(self, flat: Floats) -> dict[Region, Floats]:
        """Each region's stretch of a flat array."""
        return {piece.region: flat[piece.span] for piece in self.pieces}


def layouts(manifest: Manifest) -> list[Layout]:
    """The layout of every fragment."""
    specs = {spec.name: spec for spec in manifest.tensors}
    return [Layout(manifest, index, specs) for index in range(len(manifest.regions))]
