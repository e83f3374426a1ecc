"""One segment of a delta or an update, as it is stored."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from gradientmail.backends import Array, Backend
from gradientmail.codecs import Codec, Fields
from gradientmail.errors import CorruptObjectError


@dataclass(frozen=True)
class Encoded:
    """The ``fields`` of so many values, from the object ``key``. They are not checked yet."""

    key: str
    codec: Codec
    fields: Fields
    size: int

    def blocks(self, backend: Backend) -> Iterator[Array]:
        """The values, in blocks of the backend's size."""
        # A plugin's codec may know only of the default size, which divides every other.
        gathered: list[Array] = []
        with self.checking():
            for block in self.codec.decode(backend, self.fields, self.size):
                gathered.append(block)
                if sum(one.shape[0] for one in gathered) >= backend.block:
                    yield _joined(backend, gathered)
                    gathered = []
        if gathered:
            yield _joined(backend, gathered)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Blames the object for what a codec finds wrong with the fields."""
        try:
            yield
        except ValueError as error:
            raise CorruptObjectError(self.key, str(error)) from None


def _joined(backend: Backend, blocks: list[Array]) -> Array:
    return blocks[0] if len(blocks) == 1 else backend.xp.concat(blocks)
