"""Writing a file so that it appears whole, and is still there after a power cut."""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gradientmail.mailbox.base import Data

# Removing a live draft only makes its writer try again, so this needs no exact clock.
_ABANDONED_AFTER = 3600.0
_PLACINGS = 8


@contextlib.contextmanager
def draft(folder: Path, data: Data, sweep: bool) -> Iterator[Path]:
    """A synced file in ``folder`` that holds ``data`` while the block runs.

    ``sweep`` first removes the drafts that killed processes left behind.
    """
    _make_folder(folder)
    path = folder / secrets.token_hex(12)
    try:
        with path.open("xb") as file:
            if sweep:
                # The new file's time is the file server's, like those it is compared with.
                _remove_older(folder, os.fstat(file.fileno()).st_mtime - _ABANDONED_AFTER)
            file.write(data)
            file.flush()
            # Tags rest on this time. The kernel's own is too coarse, and inodes are reused.
            with contextlib.suppress(OSError):
                os.utime(path, ns=(time.time_ns(),) * 2)
            os.fsync(file.fileno())
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def move_in(source: Path, path: Path, place: Callable[[Path, Path], None]) -> None:
    """Give ``source`` its name with ``place``, a link or a rename, and make that durable."""
    for attempts_left in reversed(range(_PLACINGS)):
        try:
            _make_folder(path.parent)
            place(source, path)
            break
        except FileNotFoundError:  # A delete has just removed the folder, which was empty.
            if not attempts_left:
                raise
    _sync_folder(path.parent)


def _make_folder(folder: Path) -> None:
    if folder.is_dir():
        return
    if folder.parent != folder:
        _make_folder(folder.parent)
    try:
        folder.mkdir()
    except FileExistsError:
        # Callers read FileExistsError as "the key exists", so it must not escape.
        if folder.is_file() or (folder.is_symlink() and not folder.is_dir()):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
    _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except (PermissionError, FileNotFoundError):  # Windows opens no folder; or it is gone again.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # SMB and FUSE cannot sync one.
            raise
    finally:
        os.close(descriptor)


def _remove_older(folder: Path, moment: float) -> None:
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < moment:
                path.unlink()
