"""A mailbox inside one process."""

import itertools
import threading
from collections.abc import Sequence

from gradientmail.mailbox.base import Data, Entry, Mailbox, check_size


class MemoryMailbox(Mailbox):
    """Holds a run in memory, for sessions on threads of one process and for tests."""

    def __init__(self, name: str = "") -> None:
        self._name = name
        self._lock = threading.Lock()
        self._writes = itertools.count()
        # Grouped by folder, so that a listing does not walk the whole log.
        self._folders: dict[str, dict[str, tuple[bytes, Entry]]] = {}

    @property
    def url(self) -> str:
        return f"memory://{self._name}"

    async def get(self, key: str, limit: int | None = None) -> bytes | None:
        with self._lock:
            stored = self._folders.get(_folder_of(key), {}).get(key)
        if stored is None:
            return None
        check_size(key, len(stored[0]), limit)
        return stored[0]

    async def put(self, key: str, data: Data) -> None:
        stored = self._freeze(key, data)
        with self._lock:
            self._folder(key)[key] = stored

    async def create(self, key: str, data: Data) -> bool:
        stored = self._freeze(key, data)
        with self._lock:
            return self._folder(key).setdefault(key, stored) is stored

    async def delete(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                folder = self._folder(key)
                folder.pop(key, None)
                if not folder:
                    del self._folders[_folder_of(key)]

    async def list(self, prefix: str = "", limit: int | None = None) -> Sequence[Entry]:
        with self._lock:
            entries = (
                entry
                for name, folder in self._folders.items()
                if name.startswith(prefix)
                for _, entry in folder.values()
            )
            return tuple(itertools.islice(entries, limit))

    def _folder(self, key: str) -> dict[str, tuple[bytes, Entry]]:
        return self._folders.setdefault(_folder_of(key), {})

    def _freeze(self, key: str, data: Data) -> tuple[bytes, Entry]:
        frozen = bytes(data)
        return frozen, Entry(key, len(frozen), str(next(self._writes)))


def _folder_of(key: str) -> str:
    return key[: key.rfind("/") + 1]
