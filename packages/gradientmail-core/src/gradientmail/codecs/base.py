"""The interface of a codec, and the cache-sized blocks that every kernel works in."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradientmail.backends import Array, Backend
from gradientmail.serialization import Floats, dtype_name

Fields: TypeAlias = Mapping[str, NDArray[Any]]

BLOCK = Backend.block


class Codec(ABC):
    """Encodes a flat float32 array as named flat arrays, its fields.

    Every node replays decoded updates, so ``decode`` must give the same bytes on every backend:
    casts and single IEEE operations, no reductions.

    Attributes:
        name: The name that the codec is registered under.
        bits: The rough cost of one value, for planning.
        feedback: If not zero, what the codec drops is kept outside the weights, and is added to
            the next delta after being multiplied by this factor.
        update_codec: The codec for a merge of such deltas, if not this one.
        parting_codec: The codec for a learner's last deltas, if not this one.
    """

    name: ClassVar[str]
    bits: ClassVar[float]
    feedback: ClassVar[float] = 0.0
    update_codec: ClassVar[str | None] = None
    parting_codec: ClassVar[str | None] = None

    @abstractmethod
    def encode(self, backend: Backend, values: Floats) -> Fields:
        """The fields for ``values``, which are finite. A field may be a view of them."""

    @abstractmethod
    def decode(self, backend: Backend, fields: Fields, size: int) -> Iterator[Array]:
        """The ``size`` values, in blocks and a remainder. Callers never write them.

        A block has ``BLOCK`` values, or else ``backend.block``.

        Raises:
            ValueError: The fields are malformed.
        """


def spans(size: int, block: int = BLOCK) -> Iterator[slice]:
    """The blocks of an array of ``size`` values."""
    return (slice(start, min(start + block, size)) for start in range(0, size, block))


def blocks(backend: Backend, values: NDArray[Any]) -> Iterator[Array]:
    """A flat array, block by block, on the backend."""
    return (backend.from_numpy(values[span]) for span in spans(values.size, backend.block))


def norm(backend: Backend, pieces: Iterable[Array]) -> float:
    """The Euclidean norm of some blocks. It is not finite if any value is not."""
    return math.sqrt(sum(float(backend.xp.vecdot(block, block)) for block in pieces))


def expect(fields: Fields, **expected: tuple[str, int]) -> None:
    """Raise ``ValueError`` unless the fields have exactly these names, dtypes and lengths."""
    found = {name: (dtype_name(array.dtype), array.size) for name, array in fields.items()}
    if found != expected or any(array.ndim != 1 for array in fields.values()):
        raise ValueError(f"holds the fields {found}, not {expected}")


def expect_finite(values: NDArray[Any], what: str) -> None:
    """Raise ``ValueError`` if any of ``values`` is NaN or infinite."""
    if not np.isfinite(values).all():
        raise ValueError(f"has {what} that are not finite")
