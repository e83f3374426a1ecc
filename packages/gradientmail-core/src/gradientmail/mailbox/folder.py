"""A mailbox in a local or shared folder."""

import contextlib
import errno
import itertools
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit
from urllib.request import url2pathname

from gradientmail.errors import ConfigurationError, MailboxError, MailboxUnavailableError
from gradientmail.mailbox.base import BlockingMailbox, Data, Entry, check_size

# What a network file system reports while its server is away.
_PASSING = {errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN, errno.EHOSTDOWN, errno.ENOTCONN}


class FolderMailbox(BlockingMailbox):
    """Holds a run as files under ``path``, which is made at the first write.

    An object is written to a hidden file and synced, then linked or renamed into place, so it
    appears whole or not at all. The file system must support hard links.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = Path(path).expanduser().absolute()

    @classmethod
    def from_url(cls, url: str) -> Self:
        """The mailbox at a ``file://`` URL or a plain path."""
        if not url.startswith("file:/"):
            return cls(url)
        parts = urlsplit(url.replace("#", "%23").replace("?", "%3F"))
        if parts.netloc not in ("", "localhost", "~", ".", ".."):
            raise ConfigurationError(
                f"{url!r} names the host {parts.netloc!r}. Write 'file:///absolute/path', with"
                " three slashes, or a plain path."
            )
        return cls(parts.netloc.removeprefix("localhost") + url2pathname(parts.path))

    @property
    def url(self) -> str:
        return str(self._root)

    def get_sync(self, key: str, limit: int | None = None) -> bytes | None:
        with (
            self._translated("read", key),
            contextlib.suppress(FileNotFoundError),
            (self._root / key).open("rb") as file,
        ):
            check_size(key, os.fstat(file.fileno()).st_size, limit)
            return file.read()
        return None

    def put_sync(self, key: str, data: Data) -> None:
        with self._translated("write", key):
            self._write(key, data, os.replace)

    def create_sync(self, key: str, data: Data) -> bool:
        with self._translated("create", key):
            try:
                self._write(key, data, os.link)
            except FileExistsError:
                return False
        return True

    def delete_sync(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._translated("delete", key):
                (self._root / key).unlink(missing_ok=True)

    def list_sync(self, prefix: str = "", limit: int | None = None) -> Sequence[Entry]:
        with self._translated("list", prefix):
            return tuple(itertools.islice(self._walk(prefix), limit))

    def _write(self, key: str, data: Data, place: Callable[[Path, Path], None]) -> None:
        path = self._root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            place(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(path.parent)

    def _walk(self, prefix: str) -> Iterator[Entry]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root / prefix) as children:
            for child in children:
                if child.name.startswith("."):
                    continue
                if child.is_dir():
                    yield from self._walk(f"{prefix}{child.name}/")
                    continue
                with contextlib.suppress(FileNotFoundError):
                    stat = child.stat()
                    yield Entry(
                        prefix + child.name, stat.st_size, f"{stat.st_ino}-{stat.st_mtime_ns}"
                    )

    @contextlib.contextmanager
    def _translated(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = MailboxUnavailableError if error.errno in _PASSING else MailboxError
            raise kind(f"Cannot {verb} {key!r} in {self._root}: {error.strerror}.") from error


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
